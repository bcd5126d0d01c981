"""Matching of people who got different ids when two copies of a gallery migrated separately.

That happens if a person had another row id in one of the copies, or had already been erased there.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.person_ids import is_migrated_id
from rangegate.gallery.repositories.models import Person, Tombstone
from rangegate.gallery.repositories.people_lookup import PeopleLookup

EntriesById = Mapping[str, Person | Tombstone]  # by person id


def load_entries(people: PeopleLookup) -> EntriesById:
    """Return every enrolled and erased person."""
    entries: list[Person | Tombstone] = [*people.list_tombstones(), *people.list_people()]
    return {entry.id: entry for entry in entries}


def match_migrated_ids(
    source: EntriesById, target: EntriesById, keys: Sequence[MasterKey]
) -> dict[str, str]:
    """Map ids in `source` to ids in `target`. The tombstones' digests are under one of `keys`."""
    source_only = _select_unmatched(source, target)
    target_only = _select_unmatched(target, source)
    ids_by_origin = {_get_origin(entry): entry.id for entry in target_only}
    aliases = {
        entry.id: ids_by_origin[origin]
        for entry in source_only
        if (origin := _get_origin(entry)) in ids_by_origin
    }
    matched_ids = {*aliases, *aliases.values()}
    source_only = [entry for entry in source_only if entry.id not in matched_ids]
    target_only = [entry for entry in target_only if entry.id not in matched_ids]
    aliases |= _match_tombstones(source_only, target_only, keys)
    erased_in_source = _match_tombstones(target_only, source_only, keys)
    return aliases | {source_id: target_id for target_id, source_id in erased_in_source.items()}


def _select_unmatched(entries: EntriesById, other_entries: EntriesById) -> list[Person | Tombstone]:
    return [
        entry
        for entry in entries.values()
        if is_migrated_id(entry.id) and entry.id not in other_entries
    ]


def _get_origin(entry: Person | Tombstone) -> tuple[str, str | bytes]:
    """Return what is equal in every copy of `entry`, and differs between people."""
    if isinstance(entry, Person):
        return entry.enrolled, entry.names[0]
    return entry.changed, entry.name_digest or entry.id


def _match_tombstones(
    entries: list[Person | Tombstone],
    other_entries: list[Person | Tombstone],
    keys: Sequence[MasterKey],
) -> dict[str, str]:
    """Map each person in `entries` to the tombstone that released a name while they held it.

    Names were unique before the migration, so that tombstone is theirs.
    """
    name_releases: dict[bytes | None, list[tuple[str, str]]] = defaultdict(list)
    for entry in other_entries:
        if isinstance(entry, Tombstone):
            for digest, until in (entry.name_digest, entry.changed), *entry.digests.former_names:
                name_releases[digest].append((until, entry.id))
    if not name_releases:
        return {}
    matches = {}
    for person in entries:
        if isinstance(person, Person):
            rename_times = [former.until for former in person.former_names]
            periods = zip(
                person.names, [person.enrolled, *rename_times], [*rename_times, None], strict=True
            )
            candidates = [
                (until, tombstone_id)
                for name, start, end in periods
                for key in keys
                for until, tombstone_id in name_releases.get(key.digest_name(name), [])
                if start < until and (end is None or until <= end)
            ]
            if candidates:
                matches[person.id] = min(candidates)[1]
    return matches
