"""Merges the groups of one copy of a gallery into another, and then updates their members."""

from collections.abc import Collection

from rangegate.gallery.access.rules import list_widened_rules
from rangegate.gallery.merge.people import GalleryCopy, open_groups
from rangegate.gallery.repositories.groups import Group, GroupRepository
from rangegate.gallery.repositories.history import parse_detail


def merge_groups(source: GalleryCopy, target: GalleryCopy) -> list[str]:
    """Copy from `source` each group, or group removal, that is newer than the one in `target`.

    Returns the names of the conflicting groups: those whose later version was made without
    knowledge of the earlier one.
    """
    source_groups = open_groups(source)
    target_groups = open_groups(target)
    groups_by_name = target_groups.get_groups_by_name()
    removal_times = target_groups.get_removal_times()
    conflicts = []
    for name_key, group in source_groups.get_groups_by_name().items():
        if (existing := groups_by_name.get(name_key)) is None:
            if name_key not in removal_times or group.changed > removal_times[name_key]:
                target_groups.upsert_group(group)
        elif group.changed > existing.changed:
            if not _has_version_in_history(source, existing):
                conflicts.append(existing.name)
            target_groups.upsert_group(group._replace(name=existing.name))
        elif group.changed < existing.changed and not _has_version_in_history(target, group):
            conflicts.append(existing.name)
    _merge_removals(source_groups, target_groups)
    return conflicts


def update_members(target: GalleryCopy, conflicts: Collection[str]) -> list[str]:
    """Apply each group's merged rules to its members, and return notes for the operator.

    A member is disabled if a group in `conflicts` would widen their access.
    """
    groups = open_groups(target).get_groups_by_name()
    notes = [
        f"group {name} was changed both before and after a restore; check its doors and hours"
        for name in conflicts
    ]
    for person in target.people.list_people():
        group = groups.get((person.rules.group or "").casefold())
        if group is None or person.is_tampered:
            continue
        rules = group.apply_to_rules(person.rules)
        if group.name in conflicts and rules.enabled and list_widened_rules(person.rules, rules):
            rules = rules._replace(enabled=False)
            notes.append(
                f"{person.label} is disabled, because group {group.name} now allows them more;"
                " check their rules, then run `rules --enable`"
            )
        if rules != person.rules:
            target.people.set_rules({person: rules})
    return notes


def _merge_removals(source_groups: GroupRepository, target_groups: GroupRepository) -> None:
    groups_by_name = target_groups.get_groups_by_name()
    removal_times = target_groups.get_removal_times()
    for name_key, removed_at in source_groups.get_removal_times().items():
        if existing := groups_by_name.get(name_key):
            if removed_at > existing.changed:
                target_groups.delete_group(existing.name, removed_at)
        elif name_key not in removal_times:
            target_groups.delete_group(name_key, removed_at)


def _has_version_in_history(copy: GalleryCopy, version: Group) -> bool:
    """Return whether the audit log of `copy` includes that `version` of a group."""
    if version.changed <= copy.audit.get_expiry_horizon():
        return True
    # Store format 3 recorded no change time, and its migration takes that of the record.
    return any(
        parse_detail(record.detail).get("changed", record.time) == version.changed
        for record in copy.audit.iter_records(kind="group")
    )
