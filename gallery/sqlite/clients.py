"""Clients of the daemon's sockets, and their permissions."""

from typing import NamedTuple

import msgspec

from rangegate.common.privileges import get_os_user
from rangegate.gallery.access.permissions import Permission
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.names import list_name_spellings, validate_name
from rangegate.gallery.repositories.audit import AuditLog
from rangegate.gallery.repositories.row_authentication import CLIENTS_TABLE
from rangegate.gallery.sqlite.database import SqliteDatabase


class Client(NamedTuple):
    name: str
    rights: frozenset[Permission]
    public_key: str | None = None
    uid: int | None = None

    def has_permission(self, permission: Permission) -> bool:
        return permission in self.rights or "administer" in self.rights


class ClientRepository:
    def __init__(self, database: SqliteDatabase, key: MasterKey, audit: AuditLog) -> None:
        self._database = database
        self._key = key
        self._audit = audit

    def list_clients(self) -> list[Client]:
        """Return the clients whose rows pass MAC verification, ordered by name."""
        rows = CLIENTS_TABLE.select_verified_rows(self._database, self._key, "ORDER BY name")
        return [
            Client(
                name=name,
                rights=msgspec.json.decode(permissions_json, type=frozenset[Permission]),
                public_key=public_key,
                uid=uid,
            )
            for name, permissions_json, public_key, uid in rows
        ]

    def add_client(self, client: Client) -> None:
        name = validate_name(client.name)
        permissions = sorted(client.rights)
        with self._database.transaction():
            if not self._database.run(
                "INSERT INTO clients VALUES (?, ?, ?, ?, NULL) ON CONFLICT DO NOTHING RETURNING 1",
                name,
                client.public_key,
                client.uid,
                msgspec.json.encode(permissions).decode(),
            ):
                raise RefusedError("that name or user is a client already; revoke it first")
            CLIENTS_TABLE.write_macs(self._database, self._key, "WHERE name = ?", name)
            self._audit.record_change(
                "client_add", None, client=name, rights=permissions, by=get_os_user()
            )

    def revoke_client(self, name: str) -> None:
        with self._database.transaction():
            for spelling in list_name_spellings(name):
                if self._database.run("DELETE FROM clients WHERE name = ? RETURNING 1", spelling):
                    self._audit.record_change(
                        "client_revoke", None, client=spelling, by=get_os_user()
                    )
                    return
        raise RefusedError(f"{name} is not a client")
