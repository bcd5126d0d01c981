"""Authenticates operators. A session is a bearer token that is kept in memory and expires."""

import math
import secrets
import threading
import time
import unicodedata
from contextlib import suppress
from dataclasses import dataclass

from rangegate.gallery.errors import RefusedError, StoreError
from rangegate.gallery.repositories.operators import Operator
from rangegate.web.connection_pool import ConnectionPool

SESSION_TTL_S = 12 * 3600  # a shift
REVALIDATION_INTERVAL_S = 0.5
MAX_ATTEMPTS_BEFORE_BACKOFF = 5  # consecutive wrong passwords; each further one doubles the backoff
MAX_BACKOFF_S = 300.0
FAILURE_TTL_S = 3600.0

_ThrottleKey = tuple[str, str]  # ("name", operator name) or ("address", client address)


class ThrottledError(Exception):
    def __init__(self, wait_s: float) -> None:
        self.retry_after_s = math.ceil(wait_s)
        super().__init__(f"too many attempts; wait {self.retry_after_s} s")


@dataclass(frozen=True)
class _CachedToken:
    operator: Operator  # differs from the stored one after revocation or a password change
    expires_at: float = math.inf


class SessionManager:
    def __init__(self, connection_pool: ConnectionPool) -> None:
        self._connection_pool = connection_pool
        self._tokens: dict[str, _CachedToken] = {}
        # The failure count and the time of the last failure.
        self._failures: dict[_ThrottleKey, tuple[int, float]] = {}
        self._hash_lock = threading.Lock()  # a hash takes 64 MB, and the daemon needs a core
        threading.Thread(target=self._revalidate_forever, daemon=True).start()

    def sign_in(self, name: str, password: str, address: str) -> tuple[str, Operator] | None:
        """Return a new session token and its operator, or None if `name` or `password` is wrong.

        Failures are throttled per `name` and per client `address`.
        """
        throttle_keys = ("name", unicodedata.normalize("NFC", name.strip())), ("address", address)
        if not self._hash_lock.acquire(timeout=2):
            raise ThrottledError(1)
        try:
            if (wait_s := max(map(self._get_remaining_backoff_s, throttle_keys))) > 0:
                raise ThrottledError(wait_s)
            operator = None
            with suppress(RefusedError), self._connection_pool.open_admin_session() as admin:
                operator = admin.operators.find_by_name(name)
            # An unknown name gets a placeholder, so that it takes as long as a wrong password.
            operator = operator or Operator(
                name=name, role="display", door=None, password_hash=None, token_digest=None
            )
            if not operator.verify_password(password):
                self._record_failure(throttle_keys)
                return None
            self._failures.pop(throttle_keys[0], None)
        finally:
            self._hash_lock.release()
        token = f"session_{secrets.token_urlsafe(32)}"
        self._tokens[token] = _CachedToken(operator, time.monotonic() + SESSION_TTL_S)
        return token, operator

    def sign_out(self, token: str) -> None:
        self._tokens.pop(token, None)

    def get_cached_operator(self, token: str) -> Operator | None:
        """Return the operator of `token` as of the last revalidation, without a query.

        This keeps a door's display working while the database server is down.
        """
        cached = self._tokens.get(token)
        return cached.operator if cached and time.monotonic() < cached.expires_at else None

    def authenticate_token(self, token: str) -> Operator | None:
        """Return the operator of `token`, checked against the gallery."""
        with self._connection_pool.open_admin_session() as admin:
            if cached_operator := self.get_cached_operator(token):
                stored_operator = admin.operators.find_by_name(cached_operator.name)
                return cached_operator if stored_operator == cached_operator else None
            if operator := admin.operators.find_by_token(token):
                self._tokens[token] = _CachedToken(operator)
            return operator

    def _get_remaining_backoff_s(self, throttle_key: _ThrottleKey) -> float:
        failure_count, last_failed_at = self._failures.get(throttle_key, (0, 0.0))
        max_attempts = MAX_ATTEMPTS_BEFORE_BACKOFF
        if throttle_key[0] == "address":  # several operators may share one
            max_attempts *= 4
        if failure_count < max_attempts:
            return 0.0
        backoff_s = min(5 * 2 ** min(failure_count - max_attempts, 10), MAX_BACKOFF_S)
        return float(last_failed_at + backoff_s - time.monotonic())

    def _record_failure(self, throttle_keys: tuple[_ThrottleKey, ...]) -> None:
        now = time.monotonic()
        self._failures = {
            throttle_key: (failure_count, last_failed_at)
            for throttle_key, (failure_count, last_failed_at) in self._failures.items()
            if now - last_failed_at < FAILURE_TTL_S
        }
        for throttle_key in throttle_keys:
            failure_count, _ = self._failures.get(throttle_key, (0, now))
            self._failures[throttle_key] = failure_count + 1, now

    def _revalidate_forever(self) -> None:
        while True:
            time.sleep(REVALIDATION_INTERVAL_S)
            if tokens := dict(self._tokens):
                with suppress(StoreError), self._connection_pool.open_admin_session() as admin:
                    operators = set(admin.operators.list_operators())
                    for token, cached in tokens.items():
                        is_expired = time.monotonic() >= cached.expires_at
                        if is_expired or cached.operator not in operators:
                            self._tokens.pop(token, None)
