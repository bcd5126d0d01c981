"""Joining a standalone checkpoint to a site, and repairing a restored server from a door."""

from typing import NamedTuple

import msgspec

from rangegate.common.timestamps import format_timestamp
from rangegate.gallery.access.rules import Rules
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.merge.id_matching import EntriesById, load_entries, match_migrated_ids
from rangegate.gallery.merge.people import merge_people, open_groups
from rangegate.gallery.postgres.key_envelopes import save_site_key
from rangegate.gallery.postgres.revocation import exchange_revocations
from rangegate.gallery.postgres.server import Server
from rangegate.gallery.postgres.sync import has_diverged, pull_changes
from rangegate.gallery.repositories.groups import Group
from rangegate.gallery.repositories.history import parse_detail
from rangegate.gallery.repositories.models import Person, Tombstone
from rangegate.gallery.repositories.tombstones import export_tombstone
from rangegate.gallery.sqlite.store import Store


class MoveResult(NamedTuple):
    person_count: int
    notes: list[str]  # about people for whom the server's version took precedence


def move_to_server(store: Store, server: Server, checkpoint: str) -> MoveResult:
    """Move all people in `store` to `server` atomically, with access to `checkpoint` only.

    The server commits before the local rows are deleted, so an interrupted move can be repeated.
    """
    # The local lock is held throughout, to exclude concurrent enrollments and removals.
    with store.acquire_instance_lock(), store.database.transaction():
        if store.replica.get_server_url():
            raise RefusedError("this checkpoint's people are on the server already")
        with server.database.transaction():
            result = _PeopleUpload(store, server, checkpoint).upload_people()
        store.replica.reset_replica(server.url)
    _populate_replica(store, server)
    return result


def resync_door(store: Store, server: Server, checkpoint: str) -> list[str]:
    """Merge changes that `server` has lost from `store`, then rebuild the replica from it.

    Returns notes for the operator.
    """
    notes = []
    with store.acquire_instance_lock():
        store.replica.check_no_local_people()
        position = store.replica.get_sync_position() if store.replica.get_server_url() else None
        with server.database.transaction():
            server.doors.reset_sync_status(checkpoint)
            if position and position.site_epoch == server.database.read_counters().epoch:
                exchange_revocations(server.database, store.replica)
                server.doors.reapply_revocations(server.credential.stolen_roles)
                if has_diverged(server.database, position):
                    result = merge_people(store, server, from_door=True)
                    notes = [
                        f"{person.name} is as this door had them"
                        for person in result.imported_people
                    ]
                    notes += result.notes + _describe_outdated_groups(server)
                    _replace_local_ids(store, result.id_aliases)
        store.replica.reset_replica(server.url)
        _populate_replica(store, server)
    return notes


class _PeopleUpload:
    def __init__(self, store: Store, server: Server, checkpoint: str) -> None:
        self._store = store
        self._server = server
        self._checkpoint = checkpoint
        self._checkpoint_json = msgspec.json.encode([checkpoint]).decode()
        self._groups = open_groups(server)

    def upload_people(self) -> MoveResult:
        self._server.people.check_checkpoints(self._checkpoint_json)
        local_entries = load_entries(self._store.people)
        remote_entries = load_entries(self._server.people)
        aliases = self._match_earlier_moves(local_entries, remote_entries)
        _replace_local_ids(self._store, aliases)
        server_only_ids = remote_entries.keys() - {
            aliases.get(local_id, local_id) for local_id in local_entries
        }
        moved_count = 0
        notes = []
        wrapped_digest_key = self._server.key.wrap_digest_key(self._store.key)
        for person_id, local in local_entries.items():
            remote = remote_entries.get(aliases.get(person_id, person_id))
            if isinstance(remote, Person) and local.changed > remote.changed:
                raise RefusedError(
                    f"{remote.name} was moved, then changed here; repeat that on the server"
                )
            if isinstance(local, Tombstone):
                if remote is None:  # lets the site anonymise them, and prevents adding them again
                    tombstone = export_tombstone(local, wrapped_digest_key)
                    self._server.people.upsert_tombstone(tombstone, "move")
            elif isinstance(remote, Tombstone):
                notes.append(f"{local.name} had been removed from the server, and stays so")
            elif remote and remote.rules != self._restrict_rules(local.rules):
                notes.append(f"{local.name} is on the server already, and keeps the rules there")
            else:
                if remote is None:
                    self._upload_person(local, server_only_ids)
                moved_count += 1
        return MoveResult(moved_count, sorted(notes))

    def _match_earlier_moves(self, local: EntriesById, remote: EntriesById) -> dict[str, str]:
        """Map local ids to the server's, for people who were moved before either had ids."""
        enrollment_times = {
            record.person_id: parse_detail(record.detail).get("enrolled")
            for record in self._server.audit.iter_records(kind="move")
        }

        def was_moved(local_entry: Person | Tombstone, remote_entry: Person | Tombstone) -> bool:
            """Confirm a match. A tombstone matches by name, which is ambiguous across galleries."""
            if isinstance(remote_entry, Tombstone):
                enrolled = local_entry.enrolled if isinstance(local_entry, Person) else ""
                return (
                    remote_entry.kind == "anonymised"
                    or enrollment_times.get(remote_entry.id) == enrolled
                )
            if isinstance(local_entry, Tombstone):
                return (
                    remote_entry.id in enrollment_times
                    and remote_entry.rules.checkpoints == self._checkpoint_json
                )
            return True

        aliases = match_migrated_ids(local, remote, (self._store.key, self._server.key))
        return {
            local_id: remote_id
            for local_id, remote_id in aliases.items()
            if was_moved(local[local_id], remote[remote_id])
        }

    def _upload_person(self, person: Person, server_only_ids: set[str]) -> None:
        people = self._server.people
        staff_number = person.rules.staff_number
        for namesake in people.list_by_name(person.name):
            # Without two staff numbers it may be one person, and a duplicate enrollment would make
            # matches ambiguous.
            if namesake.id in server_only_ids and not (
                staff_number and namesake.rules.staff_number
            ):
                raise RefusedError(
                    f"the server has another {person.name}; remove one of them, or give both a"
                    " staff number (here, without server.url)"
                )
        if person.card is not None and (holder := people.find_by_card(person.card)):
            raise RefusedError(f"{person.name}'s card is {holder.name}'s on the server")
        if staff_number and (holder := people.find_by_staff_number(staff_number)):
            raise RefusedError(f"{person.name}'s staff number is {holder.name}'s on the server")
        if (template := self._store.people.templates.try_read_template(person)) is None:
            raise RefusedError(
                f"{person.name}'s template is damaged; enroll them again with --replace, or remove"
                " them (here, without server.url)"
            )
        people.check_readable(person, has_new_template=True)
        restricted_person = person._replace(rules=self._restrict_rules(person.rules))
        change = people.upsert_person(restricted_person, template, "move")
        if index_features := self._store.people.templates.find_index_features(person):
            people.templates.cache_index_features({change: index_features})

    def _restrict_rules(self, rules: Rules) -> Rules:
        """Limit `rules` to this checkpoint. A site's group of the same name must not widen them."""
        checkpoints = self._checkpoint_json if rules.includes_checkpoint(self._checkpoint) else "[]"
        rules = rules._replace(checkpoints=checkpoints)
        if rules.group is None:
            return rules
        if (group := self._groups.find_group(rules.group)) is None:
            changed = self._server.people.compute_change_time()
            group = Group(rules.group, rules.checkpoints, rules.schedule, changed)
            self._groups.upsert_group(group)
        return rules if group.apply_to_rules(rules) == rules else rules._replace(group=None)


def _describe_outdated_groups(server: Server) -> list[str]:
    """Return a note for each group whose rules differ from those of its members.

    Doors do not replicate groups, so a resync can recover only the members' rules.
    """
    return [
        f"group {group.name} differs from {outdated_count} of its members; set its doors and hours"
        " again, because its next change applies both to them"
        for group, _, outdated_count in open_groups(server).all()
        if outdated_count
    ]


def _replace_local_ids(store: Store, aliases: dict[str, str]) -> None:
    for local_id, server_id in aliases.items():
        store.people.replace_person_id(local_id, server_id)


def _populate_replica(store: Store, server: Server) -> None:
    """Pull the site key and all people from `server` into the emptied replica in `store`."""
    start_time = store.clock.read_time().trusted_time
    save_site_key(store, server.key)
    pull_changes(server.database, store)
    store.replica.mark_synced(format_timestamp(start_time) if start_time else "")
    store.database.truncate_wal()
