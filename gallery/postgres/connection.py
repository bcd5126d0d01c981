"""The PostgreSQL implementation of SqlDatabase, on which the shared repositories run."""

import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from importlib.resources import files
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from rangegate.common.errors import ErrorCode, SetupError
from rangegate.common.hosts import is_loopback
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import StoreError
from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.repositories.database import SqlDatabase

SERVER_FORMAT = 3

_DEFAULT_PARAMETERS = {
    "connect_timeout": 3,
    "target_session_attrs": "read-write",  # with several hosts, skip standbys
    # A dead peer is detected within about ten seconds.
    "keepalives_idle": 4,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
}
# Set in each transaction, because a connection pooler does not preserve session state. The timeouts
# prevent a stalled administrator who holds the lock from blocking the others indefinitely.
_TRANSACTION_SETTINGS = f"""
    SET LOCAL search_path = rangegate;
    SET LOCAL rangegate.client_format = {SERVER_FORMAT};
    SET LOCAL lock_timeout = '30s';
    SET LOCAL idle_in_transaction_session_timeout = '60s'
"""
_OPEN_TRANSACTION_STATUSES = (TransactionStatus.INTRANS, TransactionStatus.INERROR)


class ServerUnreachableError(StoreError):
    """The server is down or unreachable, or has refused the connection."""

    code = ErrorCode.SERVER_UNREACHABLE


class WrongSiteKeyError(SetupError):
    """The server's data is under a key that the credential does not hold."""

    code = ErrorCode.WRONG_SITE_KEY


def build_connection_parameters(url: str, credential: Credential) -> dict[str, Any]:
    """Return the libpq parameters for `url` and `credential`.

    A remote server must use TLS with a verified certificate and host name.
    """
    try:
        parameters: dict[str, Any] = conninfo_to_dict(url)
    except psycopg.Error as error:
        raise SetupError(f"server.url: {error}") from error
    if "host" not in parameters:
        raise SetupError("server.url must name a host, or a socket directory")
    hosts = f"{parameters['host']},{parameters.get('hostaddr', 'localhost')}".split(",")
    if not all(map(_is_local_host, hosts)):
        if parameters.setdefault("sslmode", "verify-full") != "verify-full":
            raise SetupError("server.url: a remote server needs sslmode=verify-full")
        parameters.setdefault("sslrootcert", ssl.get_default_verify_paths().cafile or "system")
        parameters["gssencmode"] = "disable"  # it would take precedence over TLS
    login = {"user": credential.user, "password": credential.password}
    return _DEFAULT_PARAMETERS | parameters | login


class PostgresConnection(SqlDatabase):
    """A connection to the site's server. Every database failure raises StoreError."""

    def __init__(self, url: str, credential: Credential) -> None:
        with _translate_errors("cannot reach the server"):
            self.raw_connection = psycopg.connect(
                **build_connection_parameters(url, credential),
                autocommit=True,
                client_encoding="utf8",
                prepare_threshold=None,  # a connection pooler may not keep prepared statements
            )
        self.format_version = 0  # the server's, set by `read_format`
        self.has_retired_key = False  # set by a door that has seen a later site key

    def read_format(self) -> int:
        """Detect the server's format from catalog entries that even a revoked door can read."""
        [(table, *functions)] = self.run(
            "SELECT to_regclass('meta'), to_regproc('about_me'), to_regproc('report_format')"
        )
        if table is None:
            raise SetupError("the server has no gallery for us; see `rangegate server init`")
        self.format_version = 1 + sum(map(bool, functions))  # formats 2 and 3 each added one
        return self.format_version

    def load_site_key(self, credential: Credential, *other_secrets: bytes) -> None:
        """Set `key` to the secret, of `credential` or `other_secrets`, that the server requires."""
        history_column = "inheritance" if self.read_format() > 1 else "NULL"
        # `format` is the minimum that a client must support.
        [(min_format, required_fingerprint, key_history)] = self.run(
            f"SELECT format, key_fingerprint, {history_column} FROM meta"
        )
        if min_format > SERVER_FORMAT:
            raise SetupError(
                f"the server's format is {min_format} and the newest supported is {SERVER_FORMAT};"
                " upgrade"
            )
        secrets = credential.site_key, credential.next_site_key, *other_secrets
        for key in map(MasterKey, filter(None, secrets)):
            if key.fingerprint == required_fingerprint:
                self.key = key.with_key_history(key_history)
                return
        raise WrongSiteKeyError(
            f"the server needs key {required_fingerprint}: the credential is another site's or"
            " out of date, or the server holds a dump from before its key was replaced; in that"
            " case run `rangegate server restore-key`, with"
            f" *.retired-{required_fingerprint} beside the credential"
        )

    def apply_schema(self, from_version: int) -> None:
        for version in range(from_version + 1, SERVER_FORMAT + 1):
            self.run((files(__package__) / f"schema/{version}.sql").read_text())
        self.format_version = SERVER_FORMAT

    def run(self, statement: str, *values: object) -> list[Any]:
        with self.ensure_transaction():
            return self._execute(statement, *values)

    def run_many(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        with self.ensure_transaction(), _translate_errors("lost the server"):
            self.raw_connection.cursor().executemany(statement.replace("?", "%s"), rows)

    def run_for_role(self, role: str, statements: str, *literals: str) -> None:
        """Run `statements` with `role` quoted into {role}, and `literals` into {0} and so on."""
        composed = sql.SQL(statements).format(*literals, role=sql.Identifier(role))
        self.run(composed.as_string(self.raw_connection))

    def run_outside_transaction(self, statement: str) -> None:
        """Run a `statement` such as VACUUM. It must name the schema, as no search path is set."""
        self._execute(statement)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self.raw_connection.info.transaction_status in _OPEN_TRANSACTION_STATUSES:
            context = self.use_savepoint()
        else:
            context = self.ensure_transaction(first_statement="SELECT FROM meta FOR UPDATE")
        with context:
            yield

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self.ensure_transaction(mode="ISOLATION LEVEL REPEATABLE READ READ ONLY"):
            yield

    @contextmanager
    def ensure_transaction(self, mode: str = "", first_statement: str = "") -> Iterator[None]:
        """Join the open transaction, or begin one in `mode` and run `first_statement`."""
        if self.raw_connection.info.transaction_status in _OPEN_TRANSACTION_STATUSES:
            yield
            return
        try:
            self._execute(f"BEGIN {mode}; {_TRANSACTION_SETTINGS}; {first_statement}")
            yield
        except BaseException:
            with suppress(StoreError):
                self._execute("ROLLBACK")
            raise
        with _translate_errors(
            "lost the server during the commit, so check whether it took effect"
        ):
            self.raw_connection.execute("COMMIT")

    def read_server_time(self) -> datetime:
        """Return the current time of the server's clock."""
        [(epoch_seconds,)] = self.run("SELECT extract(epoch FROM clock_timestamp())")
        return datetime.fromtimestamp(float(epoch_seconds), UTC)

    @cached_property
    def is_remote(self) -> bool:
        """Whether the server appears to be another machine, and so has an independent clock."""
        [(has_other_address,)] = self.run("SELECT inet_client_addr() != inet_server_addr()")
        return bool(has_other_address) and not _is_local_host(self.raw_connection.info.host)

    def wait_for_change(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for a notification. LISTEN must have been run."""
        with _translate_errors("lost the server"):
            list(self.raw_connection.notifies(timeout=timeout_s, stop_after=1))

    def close(self) -> None:
        self.raw_connection.close()

    def _execute(self, statement: str, *values: object) -> list[Any]:
        with _translate_errors("lost the server"):
            cursor = self.raw_connection.execute(
                statement.replace("?", "%s"), values or None, binary=bool(values)
            )
            return cursor.fetchall() if cursor.description else []


@contextmanager
def _translate_errors(context: str) -> Iterator[None]:
    """Convert psycopg errors to StoreError, with `context` as the prefix of connection errors."""
    try:
        yield
    except psycopg.Error as error:
        cause = error.diag.message_primary or str(error).partition("\n")[0]
        if isinstance(error, psycopg.OperationalError):
            raise ServerUnreachableError(f"{context}: {cause}") from error
        raise StoreError(f"the server refused: {cause}") from error


def _is_local_host(host: str) -> bool:
    return is_loopback(host) or host.startswith("/")
