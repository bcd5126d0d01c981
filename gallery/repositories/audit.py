"""The audit log: a MAC-chained record of decisions and changes, with expiry and anonymisation."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec

from rangegate.common.timestamps import SECONDS_PER_DAY, get_current_timestamp
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import StoreError
from rangegate.gallery.repositories.clock import MIN_PLAUSIBLE_TIME
from rangegate.gallery.repositories.database import GalleryCounters, SqlDatabase
from rangegate.gallery.repositories.models import Person

AUDIT_PAGE_SIZE = 1000  # records per read, so that no reader blocks a write-ahead log checkpoint

# `scan` is cleared because the name of a replayed file may identify the person.
_ANONYMIZED_DECISION_FIELDS = {"person": None, "card": None, "scan": ""}
_RETAINED_CHANGE_FIELDS = ("revision", "changed", "by")
_decode_detail = msgspec.json.Decoder(dict[str, Any]).decode


class AuditRecord(NamedTuple):
    id: int
    time: str
    kind: str
    epoch: str
    seq: int | None
    person: str | None
    detail: str
    previous: bytes
    mac: bytes
    salt: bytes | None = None  # None on a record without a person, or from before store format 3
    erasure: bytes | None = None  # replaces `salt` on anonymisation: the digest, then a MAC
    person_id: str | None = None
    person_mac: bytes | None = None  # of `mac` and `person_id`, on every record with a `person`


# The columns that a door sends to the server, which cannot verify them.
REPLICATED_COLUMNS = (
    "id",
    "time",
    "kind",
    "epoch",
    "seq",
    "person",
    "detail",
    "previous",
    "mac",
    "person_id",
)
_DIGEST_BYTES = 32
_INSERT_RECORD = (
    f"INSERT INTO audit ({', '.join(AuditRecord._fields[1:])})"
    f" VALUES ({', '.join('?' * len(AuditRecord._fields[1:]))})"
)


class AuditVerificationResult(NamedTuple):
    records: int  # the number of valid records
    head: bytes
    fault: str | None  # the first verification failure


class AuditLog:
    """Call the `record_*` methods inside a transaction. Any `table` but `audit` is read-only."""

    def __init__(self, database: SqlDatabase, key: MasterKey, table: str = "audit") -> None:
        self._table = table
        self._database = database
        self._key = key

    def record_change(self, kind: str, person: Person | None, **detail: object) -> None:
        self._append_record(get_current_timestamp(), kind, None, person, detail)

    def record_decision(self, time: str, seq: int, person: Person | None, event: object) -> None:
        """Append `event`, attributed to `person`. A reject event itself identifies no person."""
        self._append_record(time, "decision", seq, person, event)
        self._database.run("UPDATE meta SET seq = ?", seq)

    def list_published_events(self, epoch: str, after: int, limit: int) -> list[str]:
        """Return up to `limit` published decision events with `seq` above `after`, oldest first."""
        rows = self._database.run(
            "SELECT detail, person_id FROM audit WHERE epoch = ? AND seq > ? ORDER BY seq LIMIT ?",
            epoch,
            after,
            limit,
        )
        return [_add_missing_person_id(detail, person_id) for detail, person_id in rows]

    def iter_records(
        self,
        *,
        person_id: str | None = None,
        kind: str | None = None,
        since: str | None = None,
        until: str | None = None,
        epoch: str | None = None,
    ) -> Iterator[AuditRecord]:
        """Yield the matching records that exist at the time of the call, oldest first."""
        filters = {
            "person_id = ?": person_id,
            "kind = ?": kind,
            "time >= ?": since,
            "time <= ?": until,
            "epoch = ?": epoch,
        }
        active_filters = {
            condition: value for condition, value in filters.items() if value is not None
        }
        where = " AND ".join(["WHERE id BETWEEN ? AND ?", *active_filters])
        if person_id is not None:  # one person has few records, and the index finds them all
            yield from self._select_records(
                f"{where} ORDER BY id", 0, 2**62, *active_filters.values()
            )
            return
        [(max_id,)] = self._database.run(f"SELECT coalesce(max(id), 0) FROM {self._table}")
        page_end_id = 0
        while page_end_id < max_id and (
            page := self._select_records("WHERE id > ? ORDER BY id LIMIT 1", page_end_id)
        ):
            page_end_id = min(page[0].id + AUDIT_PAGE_SIZE - 1, max_id)
            yield from self._select_records(
                f"{where} ORDER BY id", page[0].id, page_end_id, *active_filters.values()
            )

    def verify_chain(self) -> AuditVerificationResult:
        """Verify every MAC and link, from the last expired record to the head."""
        verified_count, last_id, last_record = 0, -(2**63), None
        previous_mac: bytes | None = None
        while True:
            with self._database.snapshot():
                # On the first page, and if a concurrent purge deleted the last verified record.
                if not self._select_records("WHERE id <= ? LIMIT 1", last_id):
                    previous_mac = self._read_chain_tail()
                page = self._select_records(
                    "WHERE id > ? ORDER BY id LIMIT ?", last_id, AUDIT_PAGE_SIZE
                )
                head = self._database.read_counters().audit_head
            for record in page:
                if fault := self._find_fault(record, previous_mac):
                    return AuditVerificationResult(verified_count, head, fault)
                if record.kind == "audit_fault":
                    fault = f"record {record.id} reports a fault in records that have since expired"
                    return AuditVerificationResult(verified_count, head, fault)
                verified_count, last_id, previous_mac, last_record = (
                    verified_count + 1,
                    record.id,
                    record.mac,
                    record,
                )
            if len(page) < AUDIT_PAGE_SIZE:
                # The holder of a retired key could have rewritten the log up to the rotation.
                uses_current_key = not last_record or self._key.verify_audit_mac(
                    _encode_mac_input(last_record), last_record.mac, None
                )
                is_complete = previous_mac == head and uses_current_key
                fault = None if is_complete else "records are missing from the end"
                return AuditVerificationResult(verified_count, head, fault)

    def purge_expired(self, before: str, limit: int) -> int:
        """Erase up to `limit` leading records older than `before`, and return their count."""
        if not self._select_expired(before, limit):  # the usual case takes no lock
            return 0
        with self._database.transaction():
            if expired := self._select_expired(before, limit):
                # Tampering with these records must remain detectable after their deletion.
                previous_macs = [self._read_chain_tail(), *(record.mac for record in expired)]
                faults = map(self._find_fault, expired, previous_macs, strict=False)
                if fault := next(filter(None, faults), None):
                    self.record_change("audit_fault", None, fault=fault)
                self._database.run("DELETE FROM audit WHERE id <= ?", expired[-1].id)
                tail = expired[-1].mac
                expired_times = [record.time for record in expired if record.time < before]
                self._database.run(
                    "UPDATE meta SET audit_tail = ?, audit_tail_mac = ?, audit_expired = ?",
                    tail,
                    self._compute_tail_mac(tail),
                    max([self.get_expiry_horizon(), *expired_times]),
                )
        return len(expired)

    def extend_chain(self, records: Iterable[AuditRecord]) -> bool:
        """Append those `records` of another copy that continue this chain from its head.

        Returns False if this log lacks the last of them, because the two chains have forked.
        """
        head, record = self._database.read_counters().audit_head, None
        for record in records:
            if record.previous == head and not self._find_fault(record, head):
                self._insert_record(record)
                head = record.mac
        if record is None or record.time <= self.get_expiry_horizon():
            return True
        return bool(self._select_records("WHERE mac = ? ORDER BY id DESC LIMIT 1", record.mac))

    def anonymise_person(self, person_id: str) -> None:
        """Remove personal data from the records of `person_id`, except those without a salt."""
        for record in self._select_records("WHERE person_id = ? AND salt IS NOT NULL", person_id):
            if self._is_authentic(record):  # or this would conceal tampering
                erasure_mac = self._key.compute_audit_mac(_encode_erasure(record))
                self._database.run(
                    "UPDATE audit SET person = NULL, person_id = NULL, person_mac = NULL,"
                    " detail = ?, salt = NULL, erasure = ? WHERE id = ?",
                    anonymise_detail(record.kind, record.detail),
                    _digest_personal_data(record) + erasure_mac,
                    record.id,
                )

    def write_person_ids(self, rows: Iterable[tuple[bytes, int, str | None]]) -> None:
        """Attribute stored records. Each of `rows` is a record's mac, its id and a person id."""
        self._database.run_many(
            "UPDATE audit SET person_id = ?, person_mac = ? WHERE id = ? AND person IS NOT NULL",
            [
                (
                    person_id,
                    self._key.compute_audit_mac(_encode_attribution(mac, person_id)),
                    record_id,
                )
                for mac, record_id, person_id in rows
            ],
        )

    def replace_person_id(self, old_id: str, new_id: str) -> None:
        records = filter(self._is_authentic, self.iter_records(person_id=old_id))
        self.write_person_ids((record.mac, record.id, new_id) for record in records)

    def get_expiry_horizon(self) -> str:
        """Return the time of the newest expired record. No valid one that is left is older."""
        return max(
            str(self._database.run("SELECT audit_expired FROM meta")[0][0]), MIN_PLAUSIBLE_TIME
        )

    def check_key(self) -> GalleryCounters:
        """Return the counters. Raise StoreError if the key was rotated since this process began."""
        counters = self._database.read_counters()
        if counters.key_fingerprint != self._key.fingerprint:
            raise StoreError("the key has been replaced; start this program again")
        return counters

    def record_key_rotation(self, previous_log: AuditLog, operator: str) -> None:
        """Append a record under the new key, which authenticates the unchanged earlier records."""
        if tail := previous_log._read_chain_tail():
            self._database.run("UPDATE meta SET audit_tail_mac = ?", self._compute_tail_mac(tail))
        self.record_change("key_rotate", None, by=operator, key=self._key.fingerprint)

    def verify_last_record(self) -> bool:
        """Return whether the latest record that names a person has a valid chain MAC."""
        records = self._select_records("WHERE person IS NOT NULL ORDER BY id DESC LIMIT 1")
        return all(
            self._key.verify_audit_mac(_encode_mac_input(record), record.mac, record.id)
            for record in records
        )

    def count_records(self, person_id: str) -> int:
        statement = f"SELECT count(*) FROM {self._table} WHERE person_id = ?"
        return int(self._database.run(statement, person_id)[0][0])

    def _select_expired(self, before: str, limit: int) -> list[AuditRecord]:
        """Return up to `limit` leading records, through the last one surely older than `before`.

        A wrong clock dates a record in the future, or earlier than its predecessor. Such a record
        is at least as old as its successors, so it expires with the next validly dated one.
        """
        newest_time, last_expired_id = self.get_expiry_horizon(), None
        for record_id, time in self._database.run(
            "SELECT id, time FROM audit WHERE time BETWEEN ? AND ? ORDER BY id LIMIT ?",
            newest_time,
            get_current_timestamp(SECONDS_PER_DAY),
            limit,
        ):
            if time >= before:
                break
            if time >= newest_time:
                newest_time, last_expired_id = time, record_id
        if last_expired_id is None:
            return []
        return self._select_records("WHERE id <= ? ORDER BY id LIMIT ?", last_expired_id, limit)

    def _select_records(self, condition: str, *values: object) -> list[AuditRecord]:
        statement = f"SELECT {', '.join(AuditRecord._fields)} FROM {self._table} {condition}"
        return [AuditRecord(*row) for row in self._database.run(statement, *values)]

    def _find_fault(self, record: AuditRecord, previous_mac: bytes | None) -> str | None:
        if not self._is_authentic(record):
            return f"record {record.id} was altered"
        if record.previous != previous_mac:
            return f"records are missing before record {record.id}"
        return None

    def _is_authentic(self, record: AuditRecord) -> bool:
        verify_mac = partial(self._key.verify_audit_mac, record_id=record.id)
        is_erasure_valid = not record.erasure or verify_mac(
            _encode_erasure(record), record.erasure[_DIGEST_BYTES:]
        )
        if record.person is None:
            is_attributed = record.person_id is None
        else:
            attribution = _encode_attribution(record.mac, record.person_id)
            is_attributed = verify_mac(attribution, record.person_mac or b"")
        return (
            is_erasure_valid and is_attributed and verify_mac(_encode_mac_input(record), record.mac)
        )

    def _read_chain_tail(self) -> bytes | None:
        """Return the MAC that the oldest record must link to, or None if it fails verification."""
        [(tail, mac)] = self._database.run("SELECT audit_tail, audit_tail_mac FROM meta")
        return bytes(tail) if not tail or mac == self._compute_tail_mac(tail) else None

    def _compute_tail_mac(self, tail: bytes) -> bytes:
        return self._key.compute_audit_mac(tail + msgspec.json.encode(["expired"]))

    def _append_record(
        self, time: str, kind: str, seq: int | None, person: Person | None, detail: object
    ) -> None:
        counters = self.check_key()
        record = AuditRecord(
            id=0,
            time=time,
            kind=kind,
            epoch=counters.epoch,
            seq=seq,
            person=person.name if person else None,
            detail=msgspec.json.encode(detail).decode(),
            previous=counters.audit_head,
            mac=b"",
            salt=os.urandom(16) if person else None,
            person_id=person.id if person else None,
        )
        mac = self._key.compute_audit_mac(_encode_mac_input(record))
        person_mac = (
            self._key.compute_audit_mac(_encode_attribution(mac, person.id)) if person else None
        )
        self._insert_record(record._replace(mac=mac, person_mac=person_mac))

    def _insert_record(self, record: AuditRecord) -> None:
        self._database.run(_INSERT_RECORD, *record[1:])
        self._database.run("UPDATE meta SET audit_head = ?", record.mac)


def anonymise_detail(kind: str, detail: str) -> str:
    """Return the JSON `detail` of a record of `kind` without its personal data.

    MACs cover the result, so it must never change for a stored record.
    """
    try:
        fields = _decode_detail(detail)
    except msgspec.DecodeError:  # a tampered record, which `verify_chain` reports
        return "{}"
    if kind == "decision":
        if "person_id" in fields:  # a decision from before store format 4 has none
            fields["person_id"] = None
        return msgspec.json.encode(fields | _ANONYMIZED_DECISION_FIELDS).decode()
    retained = {name: fields[name] for name in _RETAINED_CHANGE_FIELDS if name in fields}
    return msgspec.json.encode(retained).decode()


def _encode_mac_input(record: AuditRecord) -> bytes:
    """Return the bytes that `record.mac` authenticates."""
    header = record.time, record.kind, record.epoch, record.seq
    fields: tuple[object, ...] = (*header, record.person, record.detail)
    if record.erasure:
        fields = (*fields, record.erasure[:_DIGEST_BYTES])
    elif record.salt:
        fields = (
            *header,
            None,
            anonymise_detail(record.kind, record.detail),
            _digest_personal_data(record),
        )
    return record.previous + msgspec.json.encode(fields)


def _encode_attribution(mac: bytes, person_id: str | None) -> bytes:
    return mac + msgspec.json.encode(["person", person_id])


def _add_missing_person_id(event: str, person_id: str | None) -> str:
    """Add `person_id` to an accept `event` that was recorded before store format 4."""
    if person_id is None or '"person_id":' in event or '"decision":"accept"' not in event:
        return event
    return msgspec.json.encode(msgspec.json.decode(event) | {"person_id": person_id}).decode()


def _encode_erasure(record: AuditRecord) -> bytes:
    """Return the MAC input for anonymisation, so that hiding a record's person needs the key."""
    return record.mac + msgspec.json.encode(["erased"])


def _digest_personal_data(record: AuditRecord) -> bytes:
    personal_data = record.salt, record.person, record.detail
    return hashlib.sha256(msgspec.json.encode(personal_data)).digest()
