"""MACs on the rows that control access, so that modifying one requires the master key."""

import hmac
from collections.abc import Sequence
from typing import Any, NamedTuple

from rangegate.gallery.access.rules import Rules
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.repositories.database import SqlDatabase, quote_columns


class AuthenticatedTable(NamedTuple):
    """A table whose `mac_column` covers these `columns`. The first is its primary key."""

    table: str
    columns: tuple[str, ...]
    mac_column: str = "mac"

    def compute_mac(self, key: MasterKey, values: Sequence[object]) -> bytes:
        return key.compute_row_mac(self.table, values)

    def verify_mac(self, key: MasterKey, values: Sequence[object], mac: bytes | None) -> bool:
        return hmac.compare_digest(mac or b"", self.compute_mac(key, values))

    def select_verified_rows(
        self, database: SqlDatabase, key: MasterKey, condition: str = "", *values: object
    ) -> list[Any]:
        """Return the rows that match `condition`, omitting those that fail MAC verification."""
        columns = quote_columns(self.columns)
        rows = database.run(
            f"SELECT {columns}, {self.mac_column} FROM {self.table} {condition}", *values
        )
        return [row[:-1] for row in rows if self.verify_mac(key, row[:-1], row[-1])]

    def write_macs(
        self, database: SqlDatabase, key: MasterKey, condition: str = "", *values: object
    ) -> None:
        """Write MACs for the rows that match `condition`. Use it only on rows just written."""
        statement = f"SELECT {quote_columns(self.columns)} FROM {self.table} {condition}"
        self._update_macs(database, key, database.run(statement, *values))

    def rotate_macs(self, database: SqlDatabase, old_key: MasterKey, new_key: MasterKey) -> None:
        self._update_macs(database, new_key, self.select_verified_rows(database, old_key))

    def _update_macs(self, database: SqlDatabase, key: MasterKey, rows: list[Any]) -> None:
        statement = f"UPDATE {self.table} SET {self.mac_column} = ? WHERE {self.columns[0]} = ?"
        database.run_many(statement, [(self.compute_mac(key, row), row[0]) for row in rows])


PEOPLE_TABLE = AuthenticatedTable("people", ("id", "name", "changed", "views", *Rules._fields))
# Separate from PEOPLE_TABLE, so that a site's doors can verify that MAC before they are upgraded.
IDENTITIES_TABLE = AuthenticatedTable("people", ("id", "person_id", "ending"), "identity_mac")
SETTINGS_TABLE = AuthenticatedTable("settings", ("id", "time_zone", "audit_days", "recording_days"))
GROUPS_TABLE = AuthenticatedTable("groups", ("name", "checkpoints", "schedule"))
OPERATORS_TABLE = AuthenticatedTable(
    "operators", ("name", "role", "door", "password_hash", "token_digest")
)
CLIENTS_TABLE = AuthenticatedTable("clients", ("name", "rights", "public_key", "uid"))
SITE_CALIBRATION_TABLE = AuthenticatedTable("adjustment", ("id", "version", "value"))
