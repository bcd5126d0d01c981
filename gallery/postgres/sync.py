"""The sync protocol between a door and the server: pull people, and push audit records."""

from operator import attrgetter

from rangegate.common.errors import ErrorCode, SetupError
from rangegate.gallery.errors import StoreError
from rangegate.gallery.merge.id_matching import load_entries, match_migrated_ids
from rangegate.gallery.postgres.connection import PostgresConnection
from rangegate.gallery.repositories.audit import REPLICATED_COLUMNS
from rangegate.gallery.repositories.database import quote_columns
from rangegate.gallery.repositories.models import Person, Tombstone
from rangegate.gallery.repositories.people_lookup import PeopleLookup
from rangegate.gallery.repositories.row_authentication import IDENTITIES_TABLE, PEOPLE_TABLE
from rangegate.gallery.sqlite.replica import (
    REPLICATED_PERSON_COLUMNS,
    EncryptedTemplate,
    ServerRow,
    SyncPosition,
)
from rangegate.gallery.sqlite.store import Store

PEOPLE_BATCH_SIZE = 100  # small, so that a decision never waits long for the local lock
AUDIT_BATCH_SIZE = 500
DIVERGED_MESSAGE = (
    "the server has lost changes that this door has seen; run `rangegate server resync` here"
)

_get_replicated_values = attrgetter(*REPLICATED_COLUMNS)
_INSERT_RECORD = (
    f"INSERT INTO door_audit ({', '.join(REPLICATED_COLUMNS)})"
    f" VALUES ({', '.join('?' * len(REPLICATED_COLUMNS))}) ON CONFLICT DO NOTHING"
)


class DivergedError(SetupError):
    """The server has lost changes that this door has seen, as after restoring an older dump."""

    code = ErrorCode.REPLICA_DIVERGED


def pull_changes(server: PostgresConnection, store: Store) -> None:
    """Bring the replica in `store` up to date with `server`, or raise DivergedError."""
    while True:
        position = store.replica.get_sync_position()
        with server.snapshot():
            if has_diverged(server, position):
                raise DivergedError(DIVERGED_MESSAGE)
            if (counters := server.read_counters()).key_fingerprint != server.key.fingerprint:
                raise StoreError("the site's key has been replaced")
            changed_rows = server.run(
                "SELECT revision, id, sealed_key, mac, identity_mac,"
                f" {quote_columns(REPLICATED_PERSON_COLUMNS)}"
                " FROM people LEFT JOIN person_keys ON person = id"
                " WHERE revision > ? OR (id = ANY (?) AND removed IS NULL)"
                " ORDER BY revision LIMIT ?",
                position.revision,
                store.replica.list_prematurely_expired(),
                PEOPLE_BATCH_SIZE,
            )
            person_keys = {
                row_id: server.key.unwrap_person_key(row_id, key)
                for _, row_id, key, *_ in changed_rows
            }
            # A rule change leaves the person key unchanged, and needs no template transfer.
            templates = _fetch_templates(server, store.replica.find_outdated_templates(person_keys))
        rows = []
        for _, row_id, _, mac, identity_mac, *column_values in changed_rows:
            values = dict(zip(REPLICATED_PERSON_COLUMNS, column_values, strict=True), id=row_id)
            signed_rules = [values[column] for column in PEOPLE_TABLE.columns]
            signed_identity = [values[column] for column in IDENTITIES_TABLE.columns]
            rows.append(
                ServerRow(
                    row_id=row_id,
                    values=values,
                    person_key=person_keys[row_id],
                    encrypted_template=templates.get(row_id),
                    has_valid_rules=PEOPLE_TABLE.verify_mac(server.key, signed_rules, mac),
                    has_valid_identity=IDENTITIES_TABLE.verify_mac(
                        server.key, signed_identity, identity_mac
                    ),
                )
            )
        revision = max([position.revision, *(row[0] for row in changed_rows)])
        new_position = SyncPosition(counters.epoch, revision, counters.audit_head)
        if rows or new_position != position:
            store.replica.apply_changes(rows, position, new_position)
        if len(rows) < PEOPLE_BATCH_SIZE:
            store.replica.complete_attribution(server.key)
            return


def pull_restrictions(server: PostgresConnection, store: Store) -> None:
    """For a diverged door, apply the server's later removals and withhold changed people.

    A full sync would reinstate everyone whose removal or suspension the server has lost.
    """
    with server.snapshot():
        remote_entries = load_entries(PeopleLookup(server, server.key))
    local_entries = load_entries(store.people)
    aliases = match_migrated_ids(local_entries, remote_entries, (server.key, store.key))
    tombstones = []
    changed_row_ids = []
    for person_id, local in local_entries.items():
        remote = remote_entries.get(aliases.get(person_id, person_id))
        is_later = remote is not None and remote.changed > local.changed
        if isinstance(remote, Tombstone) and (is_later or remote.retention_ended is None):
            # A stolen door has the retired key, with which it could order history to be erased.
            kind = "removed" if server.has_retired_key else remote.kind
            tombstones.append(remote._replace(id=person_id, kind=kind))
        elif is_later and isinstance(local, Person):
            changed_row_ids.append(local.row_id)
    store.replica.apply_restrictions(tombstones, changed_row_ids)


def push_audit_records(server: PostgresConnection, store: Store) -> bool:
    """Push one batch of records, and return whether more may remain. Duplicates are ignored."""
    records = store.audit.list_records_after(store.replica.get_last_pushed_id(), AUDIT_BATCH_SIZE)
    if records:
        server.run_many(_INSERT_RECORD, [_get_replicated_values(record) for record in records])
        store.replica.set_last_pushed_id(records[-1].id)
    return len(records) == AUDIT_BATCH_SIZE


def reset_push_cursor_if_lost(server: PostgresConnection, store: Store) -> None:
    """Reset the push cursor to 0 if `server` lacks the last pushed record, as after a restore."""
    last_pushed_id = store.replica.get_last_pushed_id()
    if not last_pushed_id:
        return
    for record in store.audit.list_records_after(last_pushed_id - 1, limit=1):
        # A door cannot read the table, but it can test whether an insert conflicts.
        with server.ensure_transaction():
            inserted = server.run(f"{_INSERT_RECORD} RETURNING 1", *_get_replicated_values(record))
            if inserted and record.id == last_pushed_id:
                store.replica.set_last_pushed_id(0)


def has_diverged(server: PostgresConnection, position: SyncPosition) -> bool:
    """Return whether the audit chain of `server` lacks the head recorded in `position`."""
    counters = server.read_counters()
    if server.has_retired_key or position.site_epoch not in ("", counters.epoch):
        return True
    return position.audit_head not in (b"", counters.audit_head) and not server.run(
        "SELECT 1 FROM audit WHERE mac = ? UNION SELECT 1 FROM meta WHERE audit_tail = ?",
        position.audit_head,
        position.audit_head,
    )


def _fetch_templates(
    server: PostgresConnection, row_ids: list[int]
) -> dict[int, EncryptedTemplate]:
    if not row_ids:
        return {}
    rows = server.run(
        "SELECT person, t.sealed, version, s.sealed"
        " FROM templates t LEFT JOIN signatures s USING (person) WHERE person = ANY (?)",
        row_ids,
    )
    return {row_id: EncryptedTemplate(*columns) for row_id, *columns in rows}
