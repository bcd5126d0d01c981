"""The server's registry of doors: their database roles, sync states and audit records."""

import secrets
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from psycopg import sql

from rangegate.common.privileges import get_os_user
from rangegate.common.sleep import sleep
from rangegate.common.timestamps import SECONDS_PER_DAY, get_current_timestamp
from rangegate.gallery.backend import DoorState, SyncState
from rangegate.gallery.errors import RefusedError, StoreError
from rangegate.gallery.postgres.connection import PostgresConnection, ServerUnreachableError
from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.postgres.revocation import list_incomplete_revocations, revoke_door
from rangegate.gallery.repositories.audit import (
    REPLICATED_COLUMNS,
    AuditLog,
    AuditRecord,
    anonymise_detail,
)
from rangegate.gallery.repositories.clock import MIN_PLAUSIBLE_TIME
from rangegate.gallery.repositories.database import SqlDatabase
from rangegate.gallery.repositories.history import (
    HistoryQuery,
    HistoryRepository,
    RecordOutcome,
    SqlCondition,
)
from rangegate.gallery.sqlite.database import STORE_FORMAT

REPORT_INTERVAL_S = 1.0  # how often a connected door reports, if nothing has changed
OFFLINE_TIMEOUT_S = 4.0
ROLE_RETENTION_DAYS = 90
# Time allowed for connected doors to apply a change. Behind a pooler they poll once per second.
SYNC_TIMEOUT_S = 2.0

_GRANT_PRIVILEGES = f"""
    GRANT USAGE ON SCHEMA rangegate TO {{role}};
    GRANT SELECT ON meta, people, person_keys, templates, signatures TO {{role}};
    GRANT SELECT (mac) ON audit TO {{role}};
    GRANT INSERT ({", ".join(REPLICATED_COLUMNS)}) ON door_audit TO {{role}}
"""
_DROP_ROLE = "REVOKE ALL ON SCHEMA rangegate FROM {role}; DROP ROLE {role}"
_SELECT_STATES = f"""
    SELECT name, CASE
        WHEN diverged THEN 'diverged'
        WHEN heard IS NULL OR heard < now() - interval '{OFFLINE_TIMEOUT_S} s' THEN 'offline'
        WHEN doors.revision < meta.revision THEN 'syncing'
        ELSE 'in step' END,
        NOT diverged AND doors.revision IS NOT DISTINCT FROM meta.revision, problem, problem_codes
    FROM doors, meta WHERE removed IS NULL ORDER BY name
"""
# A door of format 3 registers a public key. One of format 2 only pushes audit records.
_SELECT_OUTDATED_DOORS = f"""
    SELECT name, format FROM (
        SELECT name, CASE
            WHEN store_format IS NOT NULL THEN store_format
            WHEN public_key IS NOT NULL THEN 3
            WHEN EXISTS (SELECT FROM door_audit WHERE role = doors.role) THEN 2 END AS format
        FROM doors WHERE removed IS NULL
    ) AS door WHERE format < {STORE_FORMAT} ORDER BY name
"""
# A record's timestamp is trusted only if no preceding record in its chain has a later one.
_DELETE_EXPIRED_RECORDS = """
    WITH dated AS (
        SELECT mac, time >= greatest(audit_expired, ?, max(time) FILTER (WHERE time <= ?)
            OVER (PARTITION BY role, epoch ORDER BY id)) AND time <= ? AS sound
        FROM door_audit JOIN doors USING (role)
    ), gone AS (
        DELETE FROM door_audit USING dated WHERE door_audit.mac = dated.mac
            AND CASE WHEN sound THEN time < ? ELSE received < ?::text::timestamptz END
        RETURNING role, time, sound
    ), noted AS (
        UPDATE doors SET audit_expired = newest
        FROM (SELECT role, max(time) AS newest FROM gone WHERE sound GROUP BY role) AS expired
        WHERE doors.role = expired.role
    )
    SELECT count(*) FROM gone
"""

SaveCredential = Callable[[Credential], None]

_LAG_REASONS: dict[SyncState, str] = {
    "syncing": "it is still syncing",
    "offline": "it is offline or has not been upgraded, and takes it when it next syncs",
    "diverged": "it holds changes that the server has lost; run `rangegate server resync` there",
}


class DoorSummary(NamedTuple):
    name: str
    state: SyncState
    up_to_date: bool  # it has applied every change to people
    records: int
    latest: str | None


class DoorAuditLog(AuditLog):
    """The server's copy of a door's log. Record ids restart in each epoch.

    A door begins a new epoch when it is replaced or restored.
    """

    def iter_records(self, **filters: str | None) -> Iterator[AuditRecord]:
        select_epochs = (
            f"SELECT epoch FROM {self._table} GROUP BY epoch ORDER BY min(received), min(time)"
        )
        for (epoch,) in self._database.run(select_epochs):
            if filters.get("epoch") in (None, epoch):
                yield from super().iter_records(**filters | {"epoch": epoch})


class SiteHistoryRepository(HistoryRepository):
    """History of the doors' decisions and the administrators' changes."""

    def _list_tables(self, result: RecordOutcome, query: HistoryQuery) -> list[str]:
        """Return the tables to search for `query`.

        A door's change records are nearly all syncs, so they are included only for a query by door
        or by person.
        """
        if result != "change" or query.door:
            return ["door_audit"]
        return ["audit", "door_audit"] if query.person else ["audit"]

    def _build_door_filter(self, door: str) -> SqlCondition:
        roles = _list_door_roles(self._database, door)
        if not roles:
            return "FALSE", []
        placeholders = ", ".join(["?::name"] * len(roles))
        return f"role IN ({placeholders})", list(roles)


class DoorRepository:
    def __init__(self, database: PostgresConnection, audit: AuditLog) -> None:
        self._database = database
        self._audit = audit

    def list_doors(self) -> list[DoorSummary]:
        rows = self._database.run(
            "SELECT name, count(mac), max(time) FROM doors LEFT JOIN door_audit USING (role)"
            " GROUP BY name"
        )
        audit_totals = {name: (count, latest_time) for name, count, latest_time in rows}
        return [
            DoorSummary(door.name, door.state, door.is_up_to_date, *audit_totals[door.name])
            for door in self.list_states()
        ]

    def list_states(self) -> list[DoorState]:
        return [DoorState(*row) for row in self._database.run(_SELECT_STATES)]

    def get_outdated_formats(self) -> dict[str, int]:
        """Return, by name, the store format of each door that runs an older release."""
        return dict(self._database.run(_SELECT_OUTDATED_DOORS))

    def list_active_roles(self) -> list[str]:
        rows = self._database.run("SELECT role FROM doors WHERE removed IS NULL ORDER BY role")
        return [role for (role,) in rows]

    def list_stolen_roles(self) -> list[str]:
        return [role for (role,) in self._database.run("SELECT role FROM doors WHERE is_stolen")]

    def wait_for_sync(self) -> dict[str, str]:
        """Wait up to SYNC_TIMEOUT_S for syncing doors; return a reason for each lagging door."""
        deadline = time.monotonic() + SYNC_TIMEOUT_S
        while True:
            lagging_states = {
                door.name: door.state for door in self.list_states() if not door.is_up_to_date
            }
            if "syncing" not in lagging_states.values() or time.monotonic() > deadline:
                return {name: _LAG_REASONS[state] for name, state in lagging_states.items()}
            sleep(0.02)

    def add_door(self, name: str, save_credential: SaveCredential) -> None:
        """Create the door `name` and its role. Roll back if `save_credential` fails."""
        role = f"rangegate_door_{secrets.token_hex(6)}"
        password = secrets.token_urlsafe(32)
        # Hashed here, so that the password is in no statement that the server might log.
        verifier = self._database.raw_connection.pgconn.encrypt_password(
            password.encode(), role.encode(), b"scram-sha-256"
        )
        with self._database.transaction():
            if self._find_active_role(name):
                raise RefusedError(f"{name} is a door already; remove it first")
            self._database.run("INSERT INTO doors (role, name) VALUES (?, ?)", role, name)
            self._database.run_for_role(
                role,
                "CREATE ROLE {role} LOGIN PASSWORD {0};" + _GRANT_PRIVILEGES,
                verifier.decode(),
            )
            self._audit.record_change("door_add", None, door=name, by=get_os_user())
            save_credential(
                Credential(
                    user=role, password=password, site_key=self._database.key.secret, door=name
                )
            )

    def remove_door(self, name: str, *, is_stolen: bool = False) -> None:
        """Revoke the read access of the door `name`.

        Its role is retained for a time, so that the door can learn of its removal. A door that has
        already been removed can still be reported with `is_stolen`.
        """
        with self._database.transaction():
            rows = self._database.run(
                "SELECT role FROM doors WHERE name = ? AND (removed IS NULL OR ?)"
                " ORDER BY removed DESC NULLS FIRST LIMIT 1",
                name,
                is_stolen,
            )
            if not rows:
                raise RefusedError(f"there is no door {name}")
            self._revoke_role(rows[0][0], name, is_stolen=is_stolen)

    def reapply_revocations(self, stolen_roles: Collection[str]) -> None:
        """Revoke again each door that the restore of an older dump has reinstated."""
        if list_incomplete_revocations(self._database, stolen_roles):  # usually takes no lock
            with self._database.transaction():
                for revocation in list_incomplete_revocations(self._database, stolen_roles):
                    self._revoke_role(*revocation, restored=True)

    def revoke_all_except(self, roles: Collection[str]) -> None:
        """Remove each door that is not in `roles`, inside a transaction."""
        for role, name in self._database.run("SELECT role, name FROM doors WHERE removed IS NULL"):
            if role not in roles:
                self._revoke_role(role, name, is_stolen=False, restored=True)

    def replace_door(self, name: str, save_credential: SaveCredential) -> None:
        """Issue a new credential for the door `name`, which retains its rules and history."""
        with self._database.transaction():
            self.remove_door(name)
            self.add_door(name, save_credential)

    def drop_removed_roles(self) -> list[str]:
        """Drop each removed door's role once it has erased its replica, or after the retention.

        The retention is ROLE_RETENTION_DAYS. Returns the roles that could not be dropped.
        """
        undropped_roles = []
        for (role,) in self._database.run(
            "SELECT role::text FROM doors JOIN pg_roles ON rolname = role"
            " WHERE erased OR removed < ?",
            get_current_timestamp(-ROLE_RETENTION_DAYS * SECONDS_PER_DAY),
        ):
            try:
                self._database.run_for_role(role, _DROP_ROLE)
            except ServerUnreachableError:
                raise
            except StoreError:  # PostgreSQL 16+ requires a privilege that pg_upgrade omits
                undropped_roles.append(role)
        return undropped_roles

    def reset_sync_status(self, name: str) -> None:
        self._database.run(
            "UPDATE doors SET revision = NULL, diverged = false, heard = NULL, store_format = ?"
            " WHERE name = ?",
            STORE_FORMAT,
            name,
        )

    def open_audit_log(self, name: str) -> AuditLog:
        """Open the log of the door `name` for reading. Only that door has the key to verify it."""
        roles = _list_door_roles(self._database, name)
        if not roles:
            raise RefusedError(f"there is no door {name}")
        door_records = sql.SQL(
            "(SELECT *, NULL AS salt, NULL AS erasure, NULL AS person_mac FROM door_audit"
            " WHERE role IN ({})) AS own"
        ).format(sql.SQL(", ").join(map(sql.Literal, roles)))
        return DoorAuditLog(
            self._database,
            self._database.key,
            door_records.as_string(self._database.raw_connection),
        )

    def anonymise_records(self, person_ids: Collection[str]) -> int:
        """Anonymise the doors' records about `person_ids` on the server, and return the count."""
        with self._database.ensure_transaction():
            rows = self._database.run(
                "SELECT kind, detail, mac FROM door_audit WHERE person_id = ANY (?::text[])",
                list(person_ids),
            )
            self._database.run_many(
                "UPDATE door_audit SET person = NULL, person_id = NULL, detail = ? WHERE mac = ?",
                [(anonymise_detail(kind, detail), mac) for kind, detail, mac in rows],
            )
        return len(rows)

    def purge_expired_records(self, before: str) -> int:
        """Delete the doors' records that are older than `before`, and return the count."""
        tomorrow = get_current_timestamp(SECONDS_PER_DAY)
        [(deleted_count,)] = self._database.run(
            _DELETE_EXPIRED_RECORDS, MIN_PLAUSIBLE_TIME, tomorrow, tomorrow, before, before
        )
        return int(deleted_count)

    def _find_active_role(self, name: str) -> str | None:
        rows = self._database.run("SELECT role FROM doors WHERE name = ? AND removed IS NULL", name)
        return rows[0][0] if rows else None

    def _revoke_role(self, role: str, name: str, is_stolen: bool, **detail: object) -> None:
        revoke_door(self._database, role, is_stolen=is_stolen)
        detail |= {"door": name, "stolen": is_stolen, "by": get_os_user()}
        self._audit.record_change("door_remove", None, **detail)


def _list_door_roles(database: SqlDatabase, name: str) -> list[str]:
    """Return the current and former database roles of the door `name`."""
    return [role for (role,) in database.run("SELECT role FROM doors WHERE name = ?", name)]
