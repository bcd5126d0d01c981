"""Distribution of a new site key to the doors, through a server that must not learn it.

Each door registers an X25519 public key. A rotation stores an envelope for each active door, which
only that door's private key can decrypt.
"""

import hmac
from collections.abc import Collection
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from rangegate.common.errors import ErrorCode, SetupError
from rangegate.gallery.crypto.cipher import NONCE_BYTES
from rangegate.gallery.crypto.keys import KEY_BYTES, MasterKey
from rangegate.gallery.postgres.connection import SERVER_FORMAT, PostgresConnection
from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.postgres.revocation import exchange_revocations
from rangegate.gallery.sqlite.database import STORE_FORMAT
from rangegate.gallery.sqlite.store import Store

_NONCE = bytes(NONCE_BYTES)  # a constant nonce is safe: each envelope has a unique key


class DoorRevokedError(SetupError):
    """An administrator has removed this door from the site."""

    code = ErrorCode.DOOR_REVOKED


def authenticate_door(
    server: PostgresConnection, credential: Credential, store: Store | None
) -> None:
    """Load the site key for a door whose `credential` may hold an earlier one.

    Revocations are exchanged first, because a restored server may fail the key check.
    """
    if store and store.replica.is_role_revoked(credential.user):
        raise DoorRevokedError("this door has been removed from the site")
    if (server_format := server.read_format()) < SERVER_FORMAT:
        raise SetupError(
            f"the server's format is {server_format}, expected {SERVER_FORMAT}; to upgrade it, run"
            " `rangegate server doors` with the administrator's credential"
        )
    [(is_revoked, envelope)] = server.run("SELECT * FROM about_me()")
    if is_revoked:
        raise DoorRevokedError("this door has been removed from the site")
    offered_secret = known_secret = None
    if store:
        exchange_revocations(server, store.replica)
        offered_secret = _decrypt_envelope(envelope, store.key)
        known_secret = _decrypt_envelope(store.replica.get_envelope(), store.key)
    server.load_site_key(credential, *filter(None, [offered_secret, known_secret]))
    # Anyone can encrypt an envelope for this door, but only a true successor key inherits part of
    # the credential's key.
    if not server.key.is_successor_of(credential.key):
        raise SetupError("the server's key does not follow from the credential's")
    # A stolen door has the retired keys, so rows authenticated with one cannot be trusted.
    server.has_retired_key = bool(
        known_secret and not server.key.is_successor_of(MasterKey(known_secret))
    )


def save_site_key(store: Store, site_key: MasterKey) -> None:
    """Store `site_key` at the door, so that it detects a server's rollback to an older key."""
    if _decrypt_envelope(store.replica.get_envelope(), store.key) != site_key.secret:
        public_key = _derive_private_key(store.key).public_key().public_bytes_raw()
        store.replica.set_envelope(_encrypt_envelope(site_key, public_key))


def register_public_key(
    server: PostgresConnection, credential: Credential, local_key: MasterKey
) -> None:
    """Register the public key that is derived from `local_key` with `server`.

    It is authenticated with the site key; otherwise the server could substitute its own.
    """
    public_key = _derive_private_key(local_key).public_key().public_bytes_raw()
    mac = server.key.compute_row_mac("doors", (credential.user, public_key))
    server.run("SELECT register(?, ?)::text, report_format(?)::text", public_key, mac, STORE_FORMAT)


def wrap_site_key_for_doors(
    server: PostgresConnection, old_key: MasterKey, new_key: MasterKey, roles: Collection[str]
) -> list[str]:
    """Encrypt `new_key` for each door in `roles` whose public key `old_key` authenticates.

    Returns the names of the other active doors.
    """
    unreached_doors = []
    server.run("UPDATE doors SET envelope = NULL")
    for role, name, public_key, mac in server.run(
        "SELECT role::text, name, public_key, key_mac FROM doors WHERE removed IS NULL"
    ):
        expected_mac = old_key.compute_row_mac("doors", (role, public_key))
        if role not in roles or not hmac.compare_digest(mac or b"", expected_mac):
            unreached_doors.append(name)
            continue
        server.run(
            "UPDATE doors SET envelope = ?, key_mac = ? WHERE role = ?",
            _encrypt_envelope(new_key, public_key),
            new_key.compute_row_mac("doors", (role, public_key)),
            role,
        )
    return sorted(unreached_doors)


def _encrypt_envelope(site_key: MasterKey, public_key: bytes) -> bytes:
    """Return an ephemeral public key, followed by `site_key` encrypted for `public_key`."""
    ephemeral_key = X25519PrivateKey.generate()
    ciphertext = _derive_cipher(ephemeral_key, public_key).encrypt(_NONCE, site_key.secret, None)
    return ephemeral_key.public_key().public_bytes_raw() + ciphertext


def _decrypt_envelope(envelope: bytes | None, local_key: MasterKey) -> bytes | None:
    """Return the site secret in `envelope`, or None if `local_key` cannot decrypt it."""
    if envelope is None:
        return None
    with suppress(InvalidTag, ValueError):
        cipher = _derive_cipher(_derive_private_key(local_key), envelope[:KEY_BYTES])
        return cipher.decrypt(_NONCE, envelope[KEY_BYTES:], None)
    return None


def _derive_private_key(local_key: MasterKey) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(local_key.envelope_secret)


def _derive_cipher(private_key: X25519PrivateKey, public_key: bytes) -> AESGCM:
    shared_secret = private_key.exchange(X25519PublicKey.from_public_bytes(public_key))
    return AESGCM(hmac.digest(shared_secret, b"site key", "sha256"))
