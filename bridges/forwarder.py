"""Subscribe to one daemon and forward its events to an EventSink.

A grant is sent immediately and at most once. Records are delivered in order, with unlimited
retries. The daemon's audit log is their queue, so only the last delivered position is stored here.
After a failure or an erasure the backlog is read from the log again, without anonymized names.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import msgspec
import structlog

from rangegate.common.errors import SetupError
from rangegate.common.files import atomic_write, is_group_or_world_accessible
from rangegate.daemon.client import ClientKey, Gap, Position, Received, Silence, Status, Subscriber
from rangegate.daemon.client.grants import DecisionRecord, Grant, GrantValidator, Health
from rangegate.gallery.errors import RefusedError

INITIAL_RETRY_DELAY_S = 0.5
MAX_RETRY_DELAY_S = 300.0
HEALTH_RETRY_DELAY_S = 2.0
MAX_SECRET_CHARACTERS = 4096

log = structlog.get_logger()


class DeliveryError(Exception):
    """The sink did not accept a message. The error text gives the cause and contains no secret."""


class EventSink(Protocol):
    """A destination for events. Each method has one calling thread and may raise DeliveryError."""

    def send_grant(self, grant: Grant, timeout_s: float) -> None: ...

    def send_record(self, record: DecisionRecord) -> None: ...

    def send_health(self, health: Health) -> None: ...


class EventForwarder:
    def __init__(
        self,
        sink: EventSink,
        checkpoint: str,
        endpoint: str,
        client_key: ClientKey | None,
        position_file: Path,
    ) -> None:
        self._sink = sink
        self._checkpoint = checkpoint
        self._endpoint = endpoint
        self._client_key = client_key
        self._position_file = position_file
        self._saved_position = _read_position(position_file)
        self._grant_subscriber = Subscriber(endpoint, client_key)
        self._health_subscriber = Subscriber(endpoint, client_key)
        self._status_subscriber = Subscriber(endpoint, client_key)
        self._record_subscriber = Subscriber(endpoint, client_key, self._saved_position)
        self._is_checkpoint_verified = threading.Event()
        self._is_backlog_stale = threading.Event()

    def run(self, stop_event: threading.Event) -> bool:
        """Forward events until `stop_event` is set. Return False if a worker failed.

        Raises SetupError if the daemon serves another checkpoint.
        """
        errors: list[Exception] = []

        def run_worker(worker: Callable[[], None]) -> None:
            try:
                worker()
            except Exception as error:
                if not isinstance(error, SetupError):
                    log.exception("the relay failed")
                errors.append(error)
                stop_event.set()

        # One thread per worker, so that a retry can never delay a grant.
        for worker in (
            self._forward_grants,
            self._forward_records,
            self._forward_health,
            self._watch_daemon,
        ):
            threading.Thread(target=run_worker, args=[worker], daemon=True).start()
        stop_event.wait()
        if errors and isinstance(errors[0], SetupError):
            raise errors[0]
        return not errors

    def _forward_grants(self) -> None:
        validator = GrantValidator(self._checkpoint)
        for event in _iter_decodable_events(self._grant_subscriber):
            if isinstance(event, Received) and event.decision == "accept":
                try:
                    timeout_s = validator.validate_grant(event) - time.monotonic()
                    self._sink.send_grant(Grant.from_event(event), timeout_s)
                except (RefusedError, DeliveryError) as error:
                    log.warning("grant not sent", seq=event.seq, why=str(error))

    def _watch_daemon(self) -> None:
        """Verify the daemon's checkpoint, and mark the backlog stale after a possible erasure."""
        removal_count = None  # None while the daemon is unreachable
        for event in _iter_decodable_events(self._status_subscriber):
            if isinstance(event, Status):
                if event.checkpoint != self._checkpoint:
                    raise SetupError(
                        f"--checkpoint is {self._checkpoint}, but the daemon at {self._endpoint}"
                        f" serves checkpoint {event.checkpoint}"
                    )
                if event.removals != removal_count and self._is_checkpoint_verified.is_set():
                    self._is_backlog_stale.set()
                removal_count = None if event.state == "stopped" else event.removals
                self._is_checkpoint_verified.set()
            elif isinstance(event, Silence):
                removal_count = None

    def _forward_records(self) -> None:
        self._is_checkpoint_verified.wait()
        retry_delay_s = INITIAL_RETRY_DELAY_S
        while True:
            with self._record_subscriber:
                position_before = self._saved_position
                error = self._deliver_until_stale()
            if self._saved_position != position_before:
                retry_delay_s = INITIAL_RETRY_DELAY_S
            if error:
                log.warning("record not delivered", why=str(error), retry_s=retry_delay_s)
                time.sleep(retry_delay_s)
                retry_delay_s = min(2 * retry_delay_s, MAX_RETRY_DELAY_S)
            self._is_backlog_stale.clear()
            self._record_subscriber = Subscriber(
                self._endpoint, self._client_key, self._saved_position
            )

    def _deliver_until_stale(self) -> DeliveryError | None:
        """Deliver records until one fails, or those in memory must be read from the log again."""
        for event in _iter_decodable_events(self._record_subscriber):
            if isinstance(event, Gap):
                log.warning("decisions were missed", missed=event.missed)
                continue
            if isinstance(event, Received):
                if self._saved_position is None:
                    self._save_position(Position(event.epoch, event.seq - 1))
                if self._is_backlog_stale.is_set() and event.person:
                    break
                try:
                    self._sink.send_record(DecisionRecord.from_event(event))
                except DeliveryError as error:
                    return DeliveryError(f"decision {event.id}: {error}")
            self._save_position(self._record_subscriber.position)
            if isinstance(event, Status) and self._is_backlog_stale.is_set():
                break  # resubscribe while idle, so that no record is delayed
        return None

    def _save_position(self, position: Position | None) -> None:
        if position != self._saved_position:
            with atomic_write(self._position_file) as temporary_file:
                temporary_file.write_bytes(msgspec.json.encode(position))
            self._saved_position = position

    def _forward_health(self) -> None:
        """Send each change of health. After a failure, a later heartbeat triggers the retry."""
        delivered_health, retry_at = None, 0.0
        for event in _iter_decodable_events(self._health_subscriber):
            if isinstance(event, Status) and event.checkpoint == self._checkpoint:
                health = Health(self._checkpoint, event.state, event.problem, event.people)
            elif isinstance(event, Silence):
                health = Health(self._checkpoint, "silent", event.refusal, None)
            else:
                continue
            if health != delivered_health and time.monotonic() >= retry_at:
                try:
                    self._sink.send_health(health)
                    delivered_health = health
                except DeliveryError:
                    delivered_health, retry_at = None, time.monotonic() + HEALTH_RETRY_DELAY_S


def _iter_decodable_events(subscriber: Subscriber) -> Iterator[Received | Status | Gap | Silence]:
    """Yield the events of `subscriber`, logging and skipping any that cannot be decoded."""
    while True:
        try:
            yield from subscriber
        except (msgspec.DecodeError, TypeError, ValueError) as error:
            log.warning("an event could not be read", cause=str(error))


def _read_position(position_file: Path) -> Position | None:
    """Return the saved position. If there is none, create the file's directory and return None."""
    try:
        with suppress(FileNotFoundError):
            return msgspec.json.decode(position_file.read_bytes(), type=Position)
        position_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"position file {position_file}: {error}") from error
    return None


def read_secret(path: Path) -> str:
    """Return the secret in `path`. Raises SetupError if other users can access the file."""
    try:
        if is_group_or_world_accessible(path):
            raise ValueError("other users can open it; run chmod 600 on it")
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MAX_SECRET_CHARACTERS).strip()
    except (OSError, ValueError) as error:
        raise SetupError(f"{path}: {error}") from error
