"""Receive the daemon's events on a separate thread, so that catch-up never blocks the bus."""

import threading
import time
from collections import deque

import msgspec
import structlog

from rangegate.bridges.osdp.card_reads import CardHolder, CardRead, DeliveryFailures, GrantEncoder
from rangegate.daemon.client import Gap, Received, Silence, Status, Subscriber
from rangegate.gallery.errors import RefusedError

STALL_THRESHOLD_S = 20  # silence is reported after 3 s; catch-up times out within about 12 s

log = structlog.get_logger()


class EventListener(threading.Thread):
    def __init__(self, subscriber: Subscriber, grant_encoder: GrantEncoder) -> None:
        super().__init__(name="listener", daemon=True)
        self.pending_card_reads: deque[CardRead] = deque()
        self.daemon_state = "silent"
        self.grant_encoder = grant_encoder
        self.delivery_failures = DeliveryFailures()
        self._subscriber = subscriber
        self._last_event_at = time.monotonic()

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._last_event_at > STALL_THRESHOLD_S

    def run(self) -> None:
        while True:
            try:
                for event in self._subscriber:
                    self._last_event_at = time.monotonic()
                    self._handle_event(event)
            except (msgspec.DecodeError, TypeError, ValueError) as error:
                log.warning("an event could not be read", cause=str(error))

    def _handle_event(self, event: Received | Status | Gap | Silence) -> None:
        match event:
            case Received(decision="accept"):
                self._queue_card_read(event)
            case Status():
                is_expected_checkpoint = event.checkpoint == self.grant_encoder.checkpoint
                self.daemon_state = (
                    event.state if is_expected_checkpoint else "serves another checkpoint"
                )
            case Silence():
                self.daemon_state = "silent"
            case Gap():
                log.warning("decisions were missed", missed=event.missed)

    def _queue_card_read(self, accept: Received) -> None:
        try:
            deadline = self.grant_encoder.validate_grant(accept)
        except RefusedError as error:  # not a valid grant, so not a delivery failure
            log.warning("card not sent", seq=accept.seq, person_id=accept.person_id, why=str(error))
            return
        try:
            self.pending_card_reads.append(self.grant_encoder.encode_card_read(accept, deadline))
        except RefusedError as error:
            self.delivery_failures.record_failure(
                accept.seq, CardHolder(accept.person_id, accept.person), str(error)
            )
