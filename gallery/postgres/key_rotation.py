"""Rotation of the site key. Until the server commits, the administrator's credential has both."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rangegate.common.files import replace_private_file
from rangegate.gallery.crypto.keys import KeyRotationResult, MasterKey
from rangegate.gallery.postgres.connection import PostgresConnection
from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.postgres.key_envelopes import wrap_site_key_for_doors
from rangegate.gallery.postgres.server import Server
from rangegate.gallery.repositories.key_rotation import reencrypt_tables
from rangegate.gallery.sqlite.key_rotation import get_retired_key_path


def rotate_site_key(server: Server, credential_file: Path, operator: str) -> KeyRotationResult:
    """Re-encrypt `server` under a new site key. `server` must be reopened afterwards."""
    path = credential_file.resolve()
    old_key = server.key
    new_key = MasterKey(MasterKey.generate_secret())
    retired_path = get_retired_key_path(path, old_key.fingerprint)
    with server.database.transaction():
        server.audit.check_key()
        stolen_roles = sorted({*server.credential.stolen_roles, *server.doors.list_stolen_roles()})
        door_roles = server.doors.list_active_roles()
        old_credential = replace(
            server.credential,
            site_key=old_key.secret,
            next_site_key=None,
            stolen_roles=tuple(stolen_roles),
            door_roles=tuple(door_roles),
        )
        _save_credential(retired_path, old_credential)
        _save_credential(path, replace(old_credential, next_site_key=new_key.secret))
        new_key, unreached_doors = _replace_key(server, new_key, operator, door_roles)
        server.database.run("UPDATE meta SET rotation_pending = false")
    _save_credential(path, replace(old_credential, site_key=new_key.secret))
    return KeyRotationResult(new_key, retired_path, unreached_doors)


def restore_site_key(url: str, credential_file: Path, operator: str) -> list[str] | None:
    """Re-encrypt a server restored from a pre-rotation dump under the current site key.

    This authenticates the dump's rows with the current key, so no command does it implicitly. Only
    the doors that received that key at the rotation receive it again. Returns the names of any
    other doors, or None unless the server is under a retired key whose file is next to
    `credential_file`.
    """
    credential = Credential.read_file(credential_file)
    with closing(PostgresConnection(url, credential)) as database:
        database.read_format()
        [(fingerprint,)] = database.run("SELECT key_fingerprint FROM meta")
    secrets = credential.site_key, credential.next_site_key
    current_fingerprints = [MasterKey(secret).fingerprint for secret in secrets if secret]
    if not fingerprint.isalnum() or fingerprint in current_fingerprints:
        return None
    if not (retired_path := get_retired_key_path(credential_file.resolve(), fingerprint)).exists():
        return None
    old_credential = replace(credential, site_key=Credential.read_file(retired_path).site_key)
    with Server(url, old_credential) as server, server.database.transaction():
        server.audit.check_key()
        if credential.door_roles is not None:  # release 0.3.0 did not record them
            server.doors.revoke_all_except(credential.door_roles)
        _, unreached_doors = _replace_key(
            server, credential.key, operator, credential.door_roles or ()
        )
        # A door that was stolen since the credential was written knows its key too.
        is_exposed = not set(server.doors.list_stolen_roles()) <= set(credential.stolen_roles)
        server.database.run("UPDATE meta SET rotation_pending = ?", is_exposed)
    return unreached_doors


def _replace_key(
    server: Server, new_key: MasterKey, operator: str, door_roles: Collection[str]
) -> tuple[MasterKey, list[str]]:
    """Return `new_key` with its key history, and the doors that cannot receive it."""
    new_key = reencrypt_tables(server.database, server.key, new_key, operator, is_replica=False)
    return new_key, wrap_site_key_for_doors(server.database, server.key, new_key, door_roles)


def _save_credential(path: Path, credential: Credential) -> None:
    replace_private_file(path, msgspec.json.format(msgspec.json.encode(credential)) + b"\n")
