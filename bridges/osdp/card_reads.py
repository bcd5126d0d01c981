"""Encode grants as card reads, and track those that fail to reach the panel."""

import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import structlog

from rangegate.bridges.osdp.card_format import CardFormat
from rangegate.daemon.client import Received
from rangegate.daemon.client.grants import GrantValidator
from rangegate.gallery.errors import RefusedError

FAILURE_TTL_S = 600.0
MAX_REPORTED_FAILURES = 3
CARD_READ_TTL_S = 15.0  # the 10 s claim timeout, plus time for the decision

log = structlog.get_logger()


class CardHolder(NamedTuple):
    """The person in an accept. Only the id may be logged."""

    id: str | None
    name: str | None


class DeliveryFailures:
    """Recent accepts that did not reach the panel, for the daemon's status. Thread-safe."""

    def __init__(self) -> None:
        self.last_sent_seq: int | None = None  # of the last accept that reached the panel
        self._lock = threading.Lock()
        self._failures: dict[CardHolder, tuple[str, float]] = {}  # (reason, failed_at)

    def record_failure(self, seq: int, person: CardHolder, reason: str) -> None:
        log.warning("card not sent", seq=seq, person_id=person.id, why=reason)
        with self._lock:
            self._failures.pop(person, None)
            self._failures[person] = reason, time.monotonic()
            self._failures = dict(list(self._failures.items())[-MAX_REPORTED_FAILURES:])

    def record_success(self, seq: int, person: CardHolder) -> None:
        with self._lock:
            self.last_sent_seq = seq
            self._failures.pop(person, None)

    @property
    def error_messages(self) -> list[str]:
        with self._lock:
            return [
                f"the card of {person.name} was not sent ({reason})"
                for person, (reason, failed_at) in self._failures.items()
                if time.monotonic() - failed_at < FAILURE_TTL_S
            ]


@dataclass(frozen=True)
class CardRead:
    seq: int
    person: CardHolder
    data: bytes = field(repr=False)
    bit_count: int
    deadline: float  # on the monotonic clock

    @property
    def is_expired(self) -> bool:
        return time.monotonic() >= self.deadline


class GrantEncoder(GrantValidator):
    """A GrantValidator that also encodes each grant as a CardRead."""

    def __init__(
        self,
        checkpoint: str,
        card_format: CardFormat,
        *,
        accept_replay: bool,
        card_required: bool = False,
    ) -> None:
        super().__init__(checkpoint, accept_replay=accept_replay)
        self._card_format, self._card_required = card_format, card_required
        self._presented_cards: deque[tuple[int, float]] = deque(maxlen=8)  # (card, read_at)

    def record_presented_card(self, card: int) -> None:
        """Record that the site's reader has just read `card`. Thread-safe."""
        self._presented_cards.append((card, time.monotonic()))

    def encode_card_read(self, accept: Received, deadline: float) -> CardRead:
        """Encode `accept` for delivery by `deadline`. Raises RefusedError if it cannot be sent."""
        data = self._card_format.encode(accept.card)
        if self._card_required:
            # Checked here, to enforce the card even if the daemon does not require it.
            matching_reads = [
                card_read
                for card_read in self._presented_cards.copy()
                if card_read[0] == accept.card
            ]
            for card_read in matching_reads:
                with suppress(ValueError):
                    self._presented_cards.remove(card_read)
            if not any(
                time.monotonic() - read_at < CARD_READ_TTL_S for _, read_at in matching_reads
            ):
                raise RefusedError("the reader has not read it; set `require_card = true`")
        holder = CardHolder(accept.person_id, accept.person)
        return CardRead(
            seq=accept.seq,
            person=holder,
            data=data,
            bit_count=self._card_format.bit_count,
            deadline=deadline,
        )
