"""Subscribes to one daemon's events and guidance, on threads that run until the process exits."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

import structlog

from rangegate.common.errors import SetupError
from rangegate.daemon.client import ClientKey, Control, Position, Received, Status, Subscriber
from rangegate.daemon.client.grants import GrantValidator, Health
from rangegate.daemon.client.subscriber import HEARTBEAT_TIMEOUT_S, GuidanceSubscriber
from rangegate.daemon.events.capture_quality import FacesSeen
from rangegate.gallery.errors import RefusedError
from rangegate.web.live.dashboard import DashboardState, backfill_events
from rangegate.web.live.display import DisplayState

LONG_POLL_TIMEOUT_S = 0.5  # responses double as a heartbeat for the page

# Called on the event loop. The float is the grant's expiry, on the time.monotonic() clock.
DecisionListener = Callable[[Received, float | None], None]

log = structlog.get_logger()


class DoorMonitor:
    """One door's live state. With `is_name_provisional`, the daemon's name replaces `name`."""

    def __init__(
        self, name: str, endpoint: str, client_key: ClientKey | None, *, is_name_provisional: bool
    ) -> None:
        self.name = name
        self.is_name_provisional = is_name_provisional
        self.dashboard = DashboardState()
        self.display = DisplayState()
        self.listeners: set[DecisionListener] = set()
        self._endpoint = endpoint
        self._client_key = client_key
        self._subscriber = Subscriber(endpoint, client_key)  # an invalid endpoint fails at startup
        self._grant_validator = GrantValidator(name)
        self._status: Status | None = None
        self._backfill_lock = threading.Lock()
        self._change_event = asyncio.Event()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        for target in self._receive_events, self._receive_guidance:
            threading.Thread(target=target, daemon=True).start()

    @property
    def capture_statistics(self) -> FacesSeen | None:
        return self._status.faces if self._status else None

    @property
    def health(self) -> Health:
        status = self.dashboard.status
        if status is None or (self.dashboard.is_silent and status.state != "stopped"):
            return Health(self.name, state="silent", problem=None, people=None)
        return Health(self.name, status.state, status.problem, status.people)

    @property
    def problem_codes(self) -> list[str]:
        """The codes of `health.problem`."""
        status = self.dashboard.status
        return status.problem_codes if status and not self.dashboard.is_silent else []

    def create_control_client(self) -> Control:
        if not (self._status and self._status.control) or self.dashboard.is_silent:
            raise RefusedError(f"door {self.name} is not answering")
        return Control(self._subscriber.resolve_endpoint(self._status.control), self._client_key)

    async def wait_for_change(
        self, get_version: Callable[[], int], seen_version: int | None
    ) -> None:
        """Wait until `get_version()` differs from `seen_version`, at most LONG_POLL_TIMEOUT_S."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL_TIMEOUT_S):
                while get_version() == seen_version:
                    await self._change_event.wait()

    def _receive_events(self) -> None:
        missed_count = 0
        while True:
            try:
                if event := self._subscriber.receive(HEARTBEAT_TIMEOUT_S):
                    self._handle_event(event)
            except (ValueError, TypeError) as error:
                log.warning("passed over a message that is not an event", cause=str(error))
            if self._subscriber.missed > missed_count:
                missed_count = self._subscriber.missed
                self.dashboard.record_gap()

    def _handle_event(self, event: Received | Status) -> None:
        if self.is_name_provisional:
            self.name = self._grant_validator.checkpoint = event.checkpoint
        elif event.checkpoint != self.name:  # the settings point at another door's daemon
            return
        previous_status = self._status
        was_stopped = previous_status is not None and previous_status.state == "stopped"
        was_offline = self.dashboard.is_silent or was_stopped
        is_first_event = self.dashboard.version == 0
        granted_until = None
        if isinstance(event, Received):
            with suppress(RefusedError):
                granted_until = self._grant_validator.validate_grant(event)
            self.display.handle_decision(event, granted_until)
        else:
            self.display.set_streaming(event.streaming)
        self.dashboard.handle_event(event, granted_until)
        self._notify_listeners(event if isinstance(event, Received) else None, granted_until)
        # A removal, or any change while the daemon was offline, may have anonymized records.
        has_new_removals = (
            isinstance(event, Status)
            and previous_status is not None
            and event.removals != previous_status.removals
        )
        if is_first_event or was_offline or has_new_removals:
            last_seq = event.seq - 1 if isinstance(event, Received) else event.seq
            last_position = Position(event.epoch, last_seq)
            threading.Thread(
                target=self._backfill, args=[last_position, is_first_event], daemon=True
            ).start()
        if isinstance(event, Status):
            self._status = event

    def _backfill(self, last_position: Position, is_first_event: bool) -> None:
        with self._backfill_lock:
            backfill_events(
                self._endpoint,
                self._client_key,
                last_position,
                self.dashboard,
                is_refresh=not is_first_event,
            )

    def _receive_guidance(self) -> None:
        """Receive guidance. Reconnect after a timeout: a restart may change the endpoint."""
        while True:
            if self._status and self._status.guidance:
                endpoint = self._subscriber.resolve_endpoint(self._status.guidance)
                with (
                    suppress(SetupError, ValueError),
                    closing(GuidanceSubscriber(endpoint, self._client_key)) as subscriber,
                ):
                    while messages := subscriber.receive(HEARTBEAT_TIMEOUT_S):
                        for message in messages:
                            self.display.update_guidance(message)
                        self._notify_listeners()
            time.sleep(0.1)

    def _notify_listeners(
        self, event: Received | None = None, granted_until: float | None = None
    ) -> None:
        def dispatch_event() -> None:
            self._change_event.set()
            self._change_event.clear()
            if event:
                for listener in list(self.listeners):
                    listener(event, granted_until)

        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(dispatch_event)
