"""Console operators: their roles, passwords and API tokens."""

import hashlib
import os
import secrets
import unicodedata
from typing import NamedTuple

from cryptography.exceptions import InvalidKey
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

from rangegate.gallery.access.permissions import ROLES, Role
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import NotFoundError, RefusedError, ValidationError
from rangegate.gallery.names import list_name_spellings, validate_name
from rangegate.gallery.repositories.audit import AuditLog
from rangegate.gallery.repositories.database import SqlDatabase
from rangegate.gallery.repositories.row_authentication import OPERATORS_TABLE

MIN_PASSWORD_LENGTH = 10
MAX_PASSWORD_LENGTH = 1024


class Operator(NamedTuple):
    name: str
    role: Role
    door: str | None  # set only for the role `display`
    password_hash: str | None
    token_digest: bytes | None

    def __repr__(self) -> str:
        return f"Operator({self.name!r}, {self.role!r})"

    def verify_password(self, password: str) -> bool:
        """Verify `password`. It is hashed in every case, so that timing reveals no names."""
        if self.password_hash is None:
            _hash_password(password)
            return False
        try:
            Argon2id.verify_phc_encoded(_encode_password(password), self.password_hash)
        except InvalidKey:
            return False
        return True


class OperatorRepository:
    def __init__(
        self, database: SqlDatabase, key: MasterKey, audit: AuditLog, acting_operator: str
    ) -> None:
        self._database, self._key, self._audit = database, key, audit
        self._acting_operator = acting_operator

    def list_operators(self) -> list[Operator]:
        return self._select_operators("ORDER BY name")

    def find_by_name(self, name: str) -> Operator | None:
        for spelling in list_name_spellings(name):
            for operator in self._select_operators("WHERE name = ?", spelling):
                return operator
        return None

    def find_by_token(self, token: str) -> Operator | None:
        return next(
            iter(self._select_operators("WHERE token_digest = ?", _digest_token(token))), None
        )

    def add_operator(
        self, name: str, role: Role, password: str | None = None, door: str | None = None
    ) -> str | None:
        """Add an operator. Without a `password`, return a new token; only its digest is stored."""
        if role not in ROLES:
            raise ValidationError(f"the role must be one of {', '.join(ROLES)}")
        if (role == "display") != (door is not None) or (door and password is not None):
            raise ValidationError("a display, and only a display, has a door; it takes no password")
        name = validate_name(name)
        if password is None:
            token = f"rg_{secrets.token_urlsafe(32)}"
            operator = Operator(
                name, role, door, password_hash=None, token_digest=_digest_token(token)
            )
        else:
            token = None
            password_hash = _hash_new_password(password)
            operator = Operator(name, role, door, password_hash, token_digest=None)
        with self._database.transaction():
            if not self._database.run(
                "INSERT INTO operators VALUES (?, ?, ?, ?, ?, ?)"
                " ON CONFLICT DO NOTHING RETURNING name",
                *operator,
                self._compute_mac(operator),
            ):
                raise RefusedError(f"{operator.name} is an operator already; revoke them first")
            self._record_change("operator_add", operator.name, role=role, door=door)
        return token

    def set_password(self, name: str, password: str) -> None:
        """Replace the password of the operator `name`, which invalidates their sessions."""
        password_hash = _hash_new_password(password)  # slow, so before the lock is taken
        with self._database.transaction():
            if (operator := self.find_by_name(name)) is None or operator.password_hash is None:
                raise NotFoundError(f"{name} is not an operator with a password")
            self._database.run(
                "UPDATE operators SET password_hash = ?, mac = ? WHERE name = ?",
                password_hash,
                self._compute_mac(operator._replace(password_hash=password_hash)),
                operator.name,
            )
            self._record_change("operator_password", operator.name)

    def revoke_operator(self, name: str) -> None:
        with self._database.transaction():
            for spelling in list_name_spellings(name):
                if self._database.run("DELETE FROM operators WHERE name = ? RETURNING 1", spelling):
                    self._record_change("operator_revoke", spelling)
                    return
        raise NotFoundError(f"{name} is not an operator")

    def _record_change(self, kind: str, name: str, **detail: object) -> None:
        self._audit.record_change(kind, None, operator=name, by=self._acting_operator, **detail)

    def _select_operators(self, condition: str, *values: object) -> list[Operator]:
        return [
            Operator(*row)
            for row in OPERATORS_TABLE.select_verified_rows(
                self._database, self._key, condition, *values
            )
        ]

    def _compute_mac(self, operator: Operator) -> bytes:
        return self._key.compute_row_mac(OPERATORS_TABLE.table, operator)


def _hash_new_password(password: str) -> str:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise ValidationError(
            f"a password must have from {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH:,} characters"
        )
    return _hash_password(password)


def _hash_password(password: str) -> str:
    # RFC 9106's parameters for memory-constrained machines: 64 MiB, in three passes.
    argon2 = Argon2id(salt=os.urandom(16), length=32, iterations=3, lanes=4, memory_cost=64 << 10)
    return argon2.derive_phc_encoded(_encode_password(password))


def _encode_password(password: str) -> bytes:
    """Encode `password` in NFKC, so that composed and decomposed accents are equal."""
    return unicodedata.normalize("NFKC", password).encode(errors="surrogatepass")


def _digest_token(token: str) -> bytes:
    """Return the SHA-256 of `token`. With 256 random bits, it needs no slow hash."""
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()
