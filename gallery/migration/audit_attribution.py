"""Migration to person ids: attribution of older audit records to people.

Before store format 4 a name was unique at any moment. The rename and removal history therefore
gives each name a sequence of holders, and a record belongs to the holder at its time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from itertools import pairwise, takewhile
from typing import NamedTuple

from rangegate.common.timestamps import format_timestamp
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.person_ids import derive_person_id
from rangegate.gallery.repositories.database import SqlDatabase
from rangegate.gallery.repositories.history import parse_detail
from rangegate.gallery.repositories.models import Person, Tombstone

BATCH_SIZE = 10_000
_CLOCK_SKEW_S = 900  # between a door's record of a removal and the server's time for it
_RECORD_COLUMNS = "mac, id, time, kind, person, CASE WHEN kind != 'decision' THEN detail END"

Attributions = list[tuple[bytes, int, str | None]]  # a record's mac and id, and a person id


class NamedRecord(NamedTuple):
    """An audit record that has a name."""

    mac: bytes
    id: int
    time: str
    kind: str
    name: str
    detail: str | None  # None for a decision

    @property
    def changed_at(self) -> str | None:
        """The change time of the version that this record created, if it states one."""
        return parse_detail(self.detail).get("changed") if self.detail else None


@dataclass(frozen=True)
class NameHolder:
    person_id: str
    since: str | None  # unknown for an erased person
    until: str | None  # None if they still have the name


@dataclass(frozen=True)
class AuditChain:
    """The named records of one hash chain: those of `table` for which the SQL `condition` holds."""

    database: SqlDatabase
    table: str = "audit"
    condition: str = "TRUE"
    values: Sequence[object] = ()

    def list_records(self, kind: str) -> list[NamedRecord]:
        """Return the records of that `kind` that have no person id yet."""
        return self._select_records("person_id IS NULL AND kind = ? ORDER BY id", kind)

    def find_join_id(self) -> int | None:
        """Return the id of the record by which a single checkpoint became a site's door."""
        rows = self.database.run(
            f"SELECT id, kind FROM {self.table} WHERE {self.condition}"
            " AND kind IN ('join', 'sync') ORDER BY id LIMIT 1",
            *self.values,
        )
        return next((record_id for record_id, kind in rows if kind == "join"), None)

    def iter_unattributed_batches(self) -> Iterator[list[NamedRecord]]:
        last_id = -(2**63)
        page_clause = "person_id IS NULL AND id > ? ORDER BY id LIMIT ?"
        while batch := self._select_records(page_clause, last_id, BATCH_SIZE):
            yield batch
            last_id = batch[-1].id

    def _select_records(self, condition: str, *values: object) -> list[NamedRecord]:
        rows = self.database.run(
            f"SELECT {_RECORD_COLUMNS} FROM {self.table}"
            f" WHERE person IS NOT NULL AND {self.condition} AND {condition}",
            *self.values,
            *values,
        )
        return [NamedRecord(*row) for row in rows]


class LocallyErasedPerson(NamedTuple):
    """A person whom a checkpoint erased before it joined a site."""

    records: list[NamedRecord]  # oldest first. The last one is the removal.

    @property
    def id(self) -> str:
        return derive_person_id(self.records[-1].mac.hex())

    @property
    def attributions(self) -> Attributions:
        person_id = self.id
        return [(record.mac, record.id, person_id) for record in self.records]


def list_erased_before_join(chain: AuditChain) -> list[LocallyErasedPerson]:
    """Return the people whom `chain` records as erased before its checkpoint joined a site.

    Names are resolved within `chain` only, since the site may have had other people with them.
    """
    if (join_id := chain.find_join_id()) is None:
        return []
    records_by_name: dict[str, list[NamedRecord]] = defaultdict(list)
    erased = []
    records = (record for batch in chain.iter_unattributed_batches() for record in batch)
    for record in takewhile(lambda record: record.id < join_id, records):
        if record.kind == "rename":
            former_name = parse_detail(record.detail or "").get("former_name", "")
            records_by_name[record.name] = records_by_name.pop(former_name, [])
        records_by_name[record.name].append(record)
        if record.kind == "remove":
            erased.append(LocallyErasedPerson(records_by_name.pop(record.name)))
    return erased


class NameHistory:
    """The holders of each name over time. `key` computed the digests of `tombstones`."""

    def __init__(
        self, people: Iterable[Person], tombstones: Iterable[Tombstone], key: MasterKey
    ) -> None:
        self._digest_name = cache(key.digest_name)
        self._holders: dict[bytes | None, list[NameHolder]] = defaultdict(list)
        for person in people:
            since = person.enrolled
            for name, until in person.former_names:
                self.add_holder(self._digest_name(name), NameHolder(person.id, since, until))
                since = until
            self.add_holder(self._digest_name(person.name), NameHolder(person.id, since, None))
        for tombstone in tombstones:
            last_name = tombstone.name_digest, tombstone.changed
            for digest, until in *tombstone.digests.former_names, last_name:
                self.add_holder(digest, NameHolder(tombstone.id, None, until))

    def add_holder(self, name_digest: bytes | None, holder: NameHolder) -> None:
        holders = self._holders[name_digest]
        holders.append(holder)
        holders.sort(key=lambda holder: (holder.until is None, holder.until or holder.since))

    def list_holders(self, name: str) -> list[NameHolder]:
        return self._holders.get(self._digest_name(name), [])

    def match_removals(self, removals: Sequence[NamedRecord]) -> dict[NameHolder, NamedRecord]:
        """Pair erased holders with the `removals` that one audit chain has recorded."""
        matches: dict[NameHolder, NamedRecord] = {}
        unmatched_removals = []
        for record in removals:
            holders = [holder for holder in self.list_holders(record.name) if holder.until]
            if exact_matches := [holder for holder in holders if holder.until == record.changed_at]:
                matches[exact_matches[0]] = record
            else:
                unmatched_removals.append((record, holders))
        for record, holders in unmatched_removals:  # from store format 2, or a door's own expiry
            latest_removal_time = format_timestamp(
                datetime.fromisoformat(record.time), _CLOCK_SKEW_S
            )
            for holder in holders:
                if (
                    holder.since is None
                    and holder not in matches
                    and (holder.until or "") <= latest_removal_time
                ):
                    matches[holder] = record
                    break
        return matches

    def find_holder(
        self, record: NamedRecord, removals: Mapping[NameHolder, NamedRecord]
    ) -> NameHolder | None:
        """Return the holder of the record's name at its time.

        Where the same chain recorded a removal, the order of the records decides. That holds
        under a wrong clock, and at a door that learned of the removal late.
        """
        holders = self.list_holders(record.name)
        for holder, successor in pairwise(holders):
            time = record.changed_at or record.time
            if removal := removals.get(holder):
                is_before_end = record.id <= removal.id
            elif successor.since:
                is_before_end = time < successor.since
            else:
                is_before_end = time <= (holder.until or "")
            if is_before_end:
                return holder
        return holders[-1] if holders else None


def iter_attributions(
    chain: AuditChain, history: NameHistory, *, is_complete: bool = True
) -> Iterator[Attributions]:
    """Yield batches of attributions for the unattributed records of `chain`.

    A door's `history` lacks erased people until it has synced. Without `is_complete`, a record
    from before its holder took the name therefore gets no person id.
    """
    removals = history.match_removals(chain.list_records("remove"))

    def find_person_id(record: NamedRecord) -> str | None:
        holder = history.find_holder(record, removals)
        if holder and (is_complete or (record.changed_at or record.time) >= (holder.since or "")):
            return holder.person_id
        return None

    for batch in chain.iter_unattributed_batches():
        yield [(record.mac, record.id, find_person_id(record)) for record in batch]
