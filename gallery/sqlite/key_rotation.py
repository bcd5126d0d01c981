"""Rotation of a checkpoint's master key.

The database and the key file cannot be updated atomically together. During the rotation the file
therefore holds both keys, and a reader selects one by fingerprint. A crash at any point loses no
data.
"""

from pathlib import Path

from rangegate.common.files import replace_private_file
from rangegate.common.privileges import run_as_owner
from rangegate.gallery.crypto.keys import KeyRotationResult, MasterKey
from rangegate.gallery.repositories.key_rotation import reencrypt_tables
from rangegate.gallery.repositories.row_authentication import CLIENTS_TABLE, SITE_CALIBRATION_TABLE
from rangegate.gallery.sqlite.store import Store


def rotate_key(store: Store, operator: str) -> KeyRotationResult:
    """Re-encrypt `store` under a new master key. `store` must be reopened afterwards."""
    key_path = store.key_file.resolve()
    old_key = store.key
    new_key = MasterKey(MasterKey.generate_secret(), is_local=True)
    retired_path = get_retired_key_path(key_path, old_key.fingerprint)
    with store.acquire_instance_lock():
        with store.database.transaction():
            store.audit.check_key()  # another rotation may have finished since the store was opened
            with run_as_owner(key_path.parent):
                replace_private_file(retired_path, old_key.secret)
                replace_private_file(key_path, old_key.secret + new_key.secret)
            new_key = reencrypt_tables(
                store.database,
                old_key,
                new_key,
                operator,
                is_replica=bool(store.replica.get_server_url()),
            )
            store.recordings.rewrap_keys(new_key)
            for table in CLIENTS_TABLE, SITE_CALIBRATION_TABLE:
                table.rotate_macs(store.database, old_key, new_key)
        with run_as_owner(key_path.parent):
            replace_private_file(key_path, new_key.secret)
    store.database.truncate_wal()
    return KeyRotationResult(new_key, retired_path)


def get_retired_key_path(path: Path, fingerprint: str) -> Path:
    """Return the path, next to the key file `path`, of the retired key with `fingerprint`.

    Earlier backups need that key, so it is retained until the operator deletes it.
    """
    return path.with_name(f"{path.name}.retired-{fingerprint}")
