"""Groups, whose members share doors and a schedule.

Each member's rules hold a copy of the group's. So a door needs no groups, and a person who leaves a
group keeps its restrictions until they are cleared.
"""

from collections import Counter
from datetime import datetime
from functools import partial
from typing import NamedTuple

from rangegate.gallery.access.rule_parser import apply_rule_changes
from rangegate.gallery.access.rules import Rules
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import (
    NotFoundError,
    PreconditionFailedError,
    RefusedError,
    ValidationError,
)
from rangegate.gallery.names import list_name_spellings, validate_name
from rangegate.gallery.repositories.audit import AuditLog
from rangegate.gallery.repositories.database import SqlDatabase, run_in_batches
from rangegate.gallery.repositories.models import EntityTags, check_if_match, compute_etag
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.gallery.repositories.row_authentication import GROUPS_TABLE
from rangegate.gallery.repositories.settings import SettingsRepository


class Group(NamedTuple):
    name: str
    checkpoints: str | None  # this field and `schedule` have the format of `Rules`
    schedule: str | None
    changed: str = ""

    @property
    def etag(self) -> str:
        return compute_etag(*self)

    def apply_to_rules(self, rules: Rules) -> Rules:
        return rules._replace(group=self.name, checkpoints=self.checkpoints, schedule=self.schedule)


class GroupMembership(NamedTuple):
    group: Group
    members: int
    behind: int  # members left outdated by an interrupted `set`; repeating it updates them


class GroupRepository:
    def __init__(
        self,
        database: SqlDatabase,
        key: MasterKey,
        people: PeopleRepository,
        audit: AuditLog,
        operator: str,
    ) -> None:
        self._database, self._people, self._audit = database, people, audit
        self._key, self._operator = key, operator
        self._settings = SettingsRepository(database, key, audit)

    def all(self) -> list[GroupMembership]:
        rule_counts: Counter[tuple[str | None, ...]] = Counter()
        member_counts: Counter[str] = Counter()
        for *rules, count in self._database.run(
            'SELECT "group", checkpoints, schedule, count(*) FROM people'
            ' WHERE "group" IS NOT NULL GROUP BY "group", checkpoints, schedule'
        ):
            rule_counts[tuple(rules)] += count
            member_counts[rules[0]] += count
        memberships = []
        for group in self.get_groups_by_name().values():
            current_count = rule_counts[group.name, group.checkpoints, group.schedule]
            member_count = member_counts[group.name]
            memberships.append(GroupMembership(group, member_count, member_count - current_count))
        return memberships

    def get_groups_by_name(self) -> dict[str, Group]:
        """Return the groups that pass MAC verification, by their unique case-folded name."""
        rows = self._database.run(
            "SELECT name, checkpoints, schedule, changed, mac FROM groups ORDER BY name"
        )
        return {
            values[0].casefold(): Group._make((*values, changed))
            for *values, changed, mac in rows
            if GROUPS_TABLE.verify_mac(self._key, values, mac)
        }

    def find_group(self, name: str) -> Group | None:
        return _find_group(self.get_groups_by_name(), name)

    def get_removal_times(self) -> dict[str, str]:
        """Return when each removed group was removed, under its name in lower case."""
        return dict(self._database.run("SELECT name_key, changed FROM removed_groups"))

    def set(
        self,
        name: str,
        checkpoints: str = "",
        schedule: str = "",
        time_zone: str = "",
        *,
        if_match: EntityTags = None,
        create_only: bool = False,
    ) -> Group:
        """Create or update a group and its members. Values have the syntax of a person's rules.

        Raises PreconditionFailedError if the group's `etag` is not `if_match`, or if it exists
        and `create_only` is set.
        """
        changes = {"checkpoints": checkpoints, "schedule": schedule, "time_zone": time_zone}
        with self._database.transaction():
            existing_group = self.find_group(name)
            check_if_match(
                if_match, existing_group.etag if existing_group else None, f"group {name}"
            )
            if existing_group and create_only:
                raise PreconditionFailedError(f"there is a group {existing_group.name} already")
            name = existing_group.name if existing_group else validate_name(name)
            if name.lower() == "none":
                raise ValidationError("a group cannot be called none")
            if existing_group is None and not checkpoints.strip():
                raise ValidationError("a new group needs its doors: all, none, or their names")
            old_rules = existing_group.apply_to_rules(Rules()) if existing_group else Rules()
            default_zone = self._settings.read_settings().time_zone
            rules = apply_rule_changes(old_rules, changes, datetime.min, default_zone=default_zone)
            self._people.check_checkpoints(rules.checkpoints)
            if existing_group and rules == old_rules:
                group = existing_group
            else:
                previous_change_time = (
                    existing_group.changed
                    if existing_group
                    else self.get_removal_times().get(name.casefold())
                )
                changed = self._people.compute_change_time(previous_change_time or "")
                group = Group(name, rules.checkpoints, rules.schedule, changed)
                self.upsert_group(group)
        members = self._people.list_group_members(group.name)
        outdated_members = (
            member for member in members if member.rules != group.apply_to_rules(member.rules)
        )
        run_in_batches(
            self._database, (partial(self._update_member, member.id) for member in outdated_members)
        )
        return group

    def upsert_group(self, group: Group) -> None:
        """Store `group` as given, without changing its members. Call it inside a transaction."""
        values = group.name, group.checkpoints, group.schedule
        self._database.run("DELETE FROM removed_groups WHERE name_key = ?", group.name.casefold())
        self._database.run("DELETE FROM groups WHERE name = ?", group.name)
        self._database.run(
            "INSERT INTO groups (name, checkpoints, schedule, changed, mac) VALUES (?, ?, ?, ?, ?)",
            *group,
            GROUPS_TABLE.compute_mac(self._key, values),
        )
        self._audit.record_change("group", None, by=self._operator, **group._asdict())

    def remove(self, name: str, *, if_match: EntityTags = None) -> None:
        with self._database.transaction():
            if (group := self.find_group(name)) is None:
                raise NotFoundError(f"there is no group {name}")
            check_if_match(if_match, group.etag, f"group {group.name}")
            if self.has_members(group):
                raise RefusedError(f"group {group.name} has members; move them out first")
            self.delete_group(group.name, self._people.compute_change_time(group.changed))

    def has_members(self, group: Group) -> bool:
        statement = 'SELECT 1 FROM people WHERE "group" = ? LIMIT 1'
        return bool(self._database.run(statement, group.name))

    def delete_group(self, name: str, changed: str) -> None:
        """Replace a group with a tombstone, so that no restore brings it back."""
        self._database.run("DELETE FROM groups WHERE name = ?", name)
        self._database.run("DELETE FROM removed_groups WHERE name_key = ?", name.casefold())
        self._database.run("INSERT INTO removed_groups VALUES (?, ?)", name.casefold(), changed)
        self._audit.record_change("group_remove", None, by=self._operator, name=name)

    def _update_member(self, person_id: str) -> None:
        """Copy the group's rules to `person_id`. Either may have changed since the last batch."""
        person = self._people.find_by_id(person_id)
        if person is None:
            return
        if group := self.get_groups_by_name().get((person.rules.group or "").casefold()):
            self._people.set_rules({person: group.apply_to_rules(person.rules)})


def resolve_group_rules(before: Rules, after: Rules, groups: dict[str, Group]) -> Rules:
    """Return the effective rules for a change from `before` to `after`, given its group."""
    group_limits = after.checkpoints, after.schedule
    is_unchanged = group_limits == (before.checkpoints, before.schedule)
    if after.group is None or (is_unchanged and after.group == before.group):
        return after
    if (group := _find_group(groups, after.group)) is None:
        group_names = ", ".join(group.name for group in groups.values()) or "none yet"
        raise RefusedError(f"there is no group {after.group}; there are: {group_names}")
    if not is_unchanged and group_limits != (group.checkpoints, group.schedule):
        raise RefusedError(
            f"group {group.name} sets its members' doors and schedule; change the group, or set"
            " group to none"
        )
    return group.apply_to_rules(after)


def _find_group(groups: dict[str, Group], name: str) -> Group | None:
    matches = (groups.get(spelling.casefold()) for spelling in list_name_spellings(name))
    return next(filter(None, matches), None)
