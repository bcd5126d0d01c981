"""Receives a daemon's events in order, fetching missed decisions from its audit log."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import msgspec
import zmq

from rangegate.common.errors import SetupError
from rangegate.daemon.client.connection import ClientSocket
from rangegate.daemon.client.control import Control
from rangegate.daemon.control.curve import ClientKey
from rangegate.daemon.events.messages import Decision, Guidance, PanelSignal, Status
from rangegate.gallery.errors import RefusedError

HEARTBEAT_TIMEOUT_S = 3.0  # three missed heartbeats
FETCH_TIMEOUT_S = 1.0
MAX_FETCH_ATTEMPTS = 3  # each after a new message from the daemon
GUIDANCE_TOPIC_TYPES: dict[bytes, type[Guidance | PanelSignal]] = {
    b"guidance": Guidance,
    b"signal": PanelSignal,
}

Delivery = Literal["live", "replay", "expired", "caught_up"]


class Received(Decision, frozen=True, kw_only=True):
    """A decision and its delivery mode. Only a `live` one can be a grant."""

    delivery: Delivery

    def is_live_grant(self, checkpoint: str) -> bool:
        return self.delivery == "live" and super().is_live_grant(checkpoint)


@dataclass(frozen=True)
class Gap:
    """Decisions that were missed and could not be fetched."""

    missed: int


@dataclass(frozen=True)
class Silence:
    """No message, not even a heartbeat, has arrived for HEARTBEAT_TIMEOUT_S."""

    refusal: str | None = None  # the cause, if the daemon is running and refuses the handshake


class Position(NamedTuple):
    """The last delivered decision. Pass it as `after` to resume from there."""

    epoch: str
    seq: int


class Subscriber:
    """Connects when the daemon starts, and reconnects after it restarts."""

    def __init__(
        self, endpoint: str, key: ClientKey | None = None, after: Position | None = None
    ) -> None:
        self.position = after
        self.missed = 0
        self._endpoint = endpoint
        self._key = key
        self._client = ClientSocket(zmq.SUB, endpoint, key)
        self._last_received_at = time.monotonic()
        self._control: Control | None = None
        self._pending_events: deque[Decision | Status] = deque()  # from the event socket
        self._fetched_decisions: deque[Decision] = deque()  # delivered before `_pending_events`
        self._failed_fetch_count = 0
        self._handshake_failure: str | None = None
        self._has_received_status = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def __iter__(self) -> Iterator[Received | Status | Gap | Silence]:
        while True:
            previous_missed = self.missed
            event = self.receive(HEARTBEAT_TIMEOUT_S)
            if self.missed > previous_missed:
                yield Gap(self.missed - previous_missed)
            yield event or Silence(self._handshake_failure)

    def receive(self, timeout_s: float) -> Received | Status | None:
        """Return the next event, or None after `timeout_s`. A daemon sends one every second."""
        if not self._fetched_decisions:
            # After a failed fetch, retry only once a new message shows that the daemon is up.
            needs_message = self._failed_fetch_count > 0 or not self._pending_events
            if needs_message and not self._receive_message(timeout_s):
                return None
            while not self._fill_gap(self._pending_events[0]):
                while self._receive_message(0):
                    pass
                if not self._receive_message(timeout_s):
                    return None
        if self._fetched_decisions:
            return self._deliver_decision(self._fetched_decisions.popleft(), "caught_up")
        event = self._pending_events.popleft()
        if isinstance(event, Status):
            self.position = Position(event.epoch, event.seq)
            return event
        if event.source != "live":
            return self._deliver_decision(event, "replay")
        return self._deliver_decision(event, "expired" if event.is_expired else "live")

    def _deliver_decision(self, event: Decision, delivery: Delivery) -> Received:
        if self.position and self.position.epoch == event.epoch:
            self.missed += max(event.seq - self.position.seq - 1, 0)
        self.position = Position(event.epoch, event.seq)
        return Received(**msgspec.structs.asdict(event), delivery=delivery)

    def _fill_gap(self, event: Decision | Status) -> bool:
        """Fetch a page of the decisions missed before `event`. Return False to retry later."""
        if self.position is None:
            return True
        is_same_epoch = self.position.epoch == event.epoch
        after_seq = self.position.seq if is_same_epoch else 0
        last_missing_seq = event.seq - 1 if isinstance(event, Decision) else event.seq
        if last_missing_seq <= after_seq:
            return True
        try:
            if self._control is None:
                raise RefusedError("no heartbeat has named the control socket yet")
            page = self._control.fetch_decisions(event.epoch, after_seq)
        except RefusedError, SetupError:
            # On a busy daemon many decisions come before the heartbeat that names the socket.
            self._failed_fetch_count = (
                self._failed_fetch_count + 1 if self._has_received_status else 1
            )
            if self._failed_fetch_count < MAX_FETCH_ATTEMPTS:
                return False
            page = []
        self._failed_fetch_count = 0
        self._fetched_decisions.extend(
            decision for decision in page if decision.seq <= last_missing_seq
        )
        if not self._fetched_decisions:
            if is_same_epoch:
                self.missed += last_missing_seq - after_seq
            self.position = Position(event.epoch, last_missing_seq)
        return True

    def _receive_message(self, timeout_s: float) -> bool:
        """Queue one message from the event socket. Return False if none arrives in `timeout_s`."""
        if not self._client.socket.poll(round(timeout_s * 1000)):
            # ZeroMQ does not notice a lost host, nor reconnect after a refused handshake.
            if (
                self._endpoint.startswith("tcp:")
                and time.monotonic() - self._last_received_at >= HEARTBEAT_TIMEOUT_S
            ):
                self._handshake_failure = self._client.poll_handshake_failure()
                self._client.close()
                self._client = ClientSocket(zmq.SUB, self._endpoint, self._key)
                self._last_received_at = time.monotonic()
            return False
        self._last_received_at = time.monotonic()
        self._handshake_failure = None
        topic, body = self._client.socket.recv_multipart()
        if topic != b"status":
            self._pending_events.append(msgspec.json.decode(body, type=Decision))
            return True
        status = msgspec.json.decode(body, type=Status)
        self._pending_events.append(status)
        self._has_received_status = True
        if status.control:
            self._control = Control(
                self.resolve_endpoint(status.control), self._key, FETCH_TIMEOUT_S
            )
        return True

    def resolve_endpoint(self, endpoint: str) -> str:
        """Replace the host in a TCP `endpoint` from a status with the one this client uses."""
        if not endpoint.startswith("tcp:"):
            return endpoint
        return f"{self._endpoint.rpartition(':')[0]}:{endpoint.rpartition(':')[2]}"


class GuidanceSubscriber:
    """Receives the guidance and panel signals for a display beside the scanner."""

    def __init__(self, endpoint: str, key: ClientKey | None = None) -> None:
        self._client = ClientSocket(zmq.SUB, endpoint, key)

    def receive(self, timeout_s: float) -> list[Guidance | PanelSignal]:
        """Return the latest message of each topic, or an empty list after `timeout_s`."""
        body_by_topic: dict[bytes, bytes] = {}
        while self._client.socket.poll(0 if body_by_topic else round(1000 * timeout_s)):
            topic, body = self._client.socket.recv_multipart()
            body_by_topic[topic] = body
        return [
            msgspec.json.decode(body, type=GUIDANCE_TOPIC_TYPES[topic])
            for topic, body in body_by_topic.items()
            if topic in GUIDANCE_TOPIC_TYPES
        ]

    def close(self) -> None:
        self._client.close()
