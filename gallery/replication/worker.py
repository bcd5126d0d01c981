"""The background thread that syncs a door with the server. No decision waits for it."""

import math
import threading
import time
from contextlib import closing, suppress
from datetime import datetime, timedelta

import structlog

from rangegate.common.timestamps import format_timestamp
from rangegate.gallery.errors import StoreError
from rangegate.gallery.postgres.connection import PostgresConnection
from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.postgres.doors import REPORT_INTERVAL_S
from rangegate.gallery.postgres.key_envelopes import (
    DoorRevokedError,
    authenticate_door,
    register_public_key,
    save_site_key,
)
from rangegate.gallery.postgres.revocation import exchange_revocations
from rangegate.gallery.postgres.sync import (
    DIVERGED_MESSAGE,
    DivergedError,
    pull_changes,
    pull_restrictions,
    push_audit_records,
    reset_push_cursor_if_lost,
)
from rangegate.gallery.repositories.clock import TrustedClock
from rangegate.gallery.sqlite.store import Store

SYNC_INTERVAL_S = 1.0  # audit push interval; pulls are triggered by server notifications
RETRY_INTERVAL_S = 1.0
STALL_THRESHOLD_S = 5.0
SYNC_TIME_SAVE_INTERVAL_S = 60.0  # limits the write rate on an SD card
FIRST_SYNC_TIMEOUT_S = 3.0

log = structlog.get_logger()


class ReplicationWorker(threading.Thread):
    """The sync thread. The constructor joins an empty checkpoint to the site, and starts it."""

    def __init__(
        self, store: Store, url: str, credential: Credential, max_staleness_s: float
    ) -> None:
        super().__init__(name="server", daemon=True)
        store.replica.join_site(url)
        store.clock.get_server_time = self._estimate_server_time
        self._daemon_store = store
        self._url = url
        self._credential = credential
        self._save_interval = timedelta(
            seconds=min(SYNC_TIME_SAVE_INTERVAL_S, max_staleness_s / 10)
        )
        # The daemon's problem text and codes. The daemon sets them, and they go to the server.
        self.door_health: tuple[str | None, list[str]] = None, []
        self._last_error: str | None = None
        self._last_response_at = time.monotonic()
        self._clock_sample: tuple[datetime, float] | None = None  # server and monotonic time
        self._last_sync_time: datetime | None = None  # start of the last completed sync
        self._saved_sync_time: datetime | None = None  # the same, as saved in the store
        self._last_report: tuple[int, bool, str | None, list[str]] | None = None
        self._next_report_at = -math.inf
        self._restricted_audit_head = b""  # server's audit head at the last restriction pull
        self._first_attempt_done = threading.Event()
        self._closing = threading.Event()
        self.start()

    @property
    def error_message(self) -> str | None:
        is_stalled = time.monotonic() - self._last_response_at > STALL_THRESHOLD_S
        return self._last_error or ("the sync has not finished" if is_stalled else None)

    def wait_for_first_attempt(self) -> None:
        """Wait up to FIRST_SYNC_TIMEOUT_S for the first sync attempt.

        Otherwise a person who was removed while the door was off could be accepted at startup.
        """
        self._first_attempt_done.wait(FIRST_SYNC_TIMEOUT_S)

    def close(self) -> None:
        self._closing.set()
        self.join(SYNC_INTERVAL_S + 0.5)

    def run(self) -> None:
        while not self._closing.is_set():
            try:
                with self._daemon_store.reopen() as store:
                    store.clock.get_server_time = self._estimate_server_time
                    try:
                        self._run_sync_loop(store)
                    finally:
                        self._save_sync_time(store, timedelta(0))
            except Exception as error:  # on any error, the door continues from its replica
                self._set_error(str(error))
                self._first_attempt_done.set()
                self._closing.wait(RETRY_INTERVAL_S)

    def _run_sync_loop(self, store: Store) -> None:
        """Connect to the server, and sync `store` until the worker is closed or an error occurs."""
        with closing(PostgresConnection(self._url, self._credential)) as server:
            server.run("LISTEN rangegate")
            self._authenticate(server, store)
            reset_push_cursor_if_lost(server, store)
            self._next_report_at = -math.inf
            while not self._closing.is_set():
                is_diverged = self._pull_and_report(server, store)
                self._first_attempt_done.set()
                exchange_revocations(server, store.replica)
                has_more_records = push_audit_records(server, store)
                self._set_error(DIVERGED_MESSAGE if is_diverged else None)
                self._last_response_at = time.monotonic()
                server.wait_for_change(0 if has_more_records else SYNC_INTERVAL_S)
            push_audit_records(server, store)

    def _authenticate(self, server: PostgresConnection, store: Store) -> None:
        """Authenticate this door with `server`. Erase the replica if the door has been revoked."""
        try:
            authenticate_door(server, self._credential, store)
        except DoorRevokedError:
            store.replica.erase_replica(self._credential.user)
            self._last_sync_time = None
            self._daemon_store.replica.synced_at = -math.inf
            with suppress(StoreError):  # the server may have been restored to an older format
                server.run("SELECT confirm_erased()::text")
            raise
        register_public_key(server, self._credential, store.key)
        if not server.has_retired_key:
            save_site_key(store, server.key)

    def _pull_and_report(self, server: PostgresConnection, store: Store) -> bool:
        """Pull changes, report the position to `server`, and return whether the door diverged."""
        is_report_due = time.monotonic() >= self._next_report_at
        if is_report_due:
            server_now = server.read_server_time()
            reading = TrustedClock(server).check_plausibility(server_now)
            is_verified = server.is_remote or not reading.unverified_offset
            is_trusted = is_verified and not reading.doubt
            self._clock_sample = (server_now, time.monotonic()) if is_trusted else None
        start_time = store.clock.read_time().trusted_time
        start_monotonic = time.monotonic()
        is_diverged = False
        try:
            pull_changes(server, store)
            self._last_sync_time = start_time or self._last_sync_time
            self._daemon_store.replica.synced_at = start_monotonic
            self._save_sync_time(store, self._save_interval)
        except DivergedError:
            is_diverged = True
            if (audit_head := server.read_counters().audit_head) != self._restricted_audit_head:
                pull_restrictions(server, store)
                self._restricted_audit_head = audit_head
        report = store.replica.get_sync_position().revision, is_diverged, *self.door_health
        if is_report_due or report != self._last_report:
            server.run(
                "SELECT report(?, ?, ?)::text, report_problem_codes(?::text[])::text", *report
            )
            self._last_report = report
        if is_report_due:
            self._next_report_at = time.monotonic() + REPORT_INTERVAL_S
        return is_diverged

    def _estimate_server_time(self) -> datetime | None:
        """Extrapolate the server's time from the last trusted sample, if there is one."""
        if (sample := self._clock_sample) is None:
            return None
        server_time, sampled_at = sample
        return server_time + timedelta(seconds=time.monotonic() - sampled_at)

    def _save_sync_time(self, store: Store, min_interval: timedelta) -> None:
        """Save the last sync time in `store`, if it has changed by more than `min_interval`."""
        latest = self._last_sync_time
        saved = self._saved_sync_time
        if latest and (not saved or abs(latest - saved) > min_interval):
            store.replica.mark_synced(format_timestamp(latest))
            self._saved_sync_time = latest

    def _set_error(self, error_message: str | None) -> None:
        if error_message and error_message != self._last_error:
            log.warning("not in step with the server", cause=error_message)
        elif self._last_error and not error_message:
            log.info("in step with the server again")
        self._last_error = error_message
