"""Messages for other software. A grant opens a door now; a decision record is only history."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Literal, Self

from rangegate.daemon.client.subscriber import Received
from rangegate.gallery.errors import RefusedError

MAX_SEEN_EVENT_IDS = 4096  # far more accepts than can occur within one expiry period


@dataclass(frozen=True)
class Grant:
    """Permission to open this checkpoint's door until `expires`. It is sent at most once."""

    id: str
    checkpoint: str
    time: str
    expires: str
    person: str | None
    card: str | None  # a string, because JavaScript's integers have only 53 bits
    person_id: str | None

    @classmethod
    def from_event(cls, event: Received) -> Self:
        card = None if event.card is None else str(event.card)
        return cls(
            id=event.id,
            checkpoint=event.checkpoint,
            time=event.time,
            expires=event.expires,
            person=event.person,
            card=card,
            person_id=event.person_id,
        )


@dataclass(frozen=True)
class DecisionRecord:
    """A past decision. It may arrive late or twice, so it has no card and no expiry."""

    id: str
    checkpoint: str
    source: Literal["live", "replay"]
    time: str
    result: Literal["accepted", "rejected"]
    person: str | None
    reason: str
    hint: str | None
    person_id: str | None

    @classmethod
    def from_event(cls, event: Received) -> Self:
        return cls(
            id=event.id,
            checkpoint=event.checkpoint,
            source=event.source,
            time=event.time,
            result="accepted" if event.decision == "accept" else "rejected",
            person=event.person,
            reason=event.reason,
            hint=event.hint,
            person_id=event.person_id,
        )


@dataclass(frozen=True)
class Health:
    checkpoint: str
    state: Literal["ready", "degraded", "stopped", "silent"]
    problem: str | None
    people: int | None


class GrantValidator:
    def __init__(self, checkpoint: str, *, accept_replay: bool = False) -> None:
        self.checkpoint = checkpoint
        self._accept_replay = accept_replay
        self._seen_event_ids: deque[str] = deque(maxlen=MAX_SEEN_EVENT_IDS)

    def validate_grant(self, event: Received) -> float:
        """Return the `time.monotonic()` deadline of `event`, or raise RefusedError if no grant."""
        if event.decision != "accept":
            raise RefusedError("it is a reject")
        if event.checkpoint != self.checkpoint:
            raise RefusedError("it is for another checkpoint")
        if event.id in self._seen_event_ids:
            raise RefusedError("it is a repeat")
        self._seen_event_ids.append(event.id)
        if event.delivery == "caught_up":
            raise RefusedError("it was caught up from the audit log")
        if event.source != "live" and not self._accept_replay:
            raise RefusedError("it is from replay")
        now = time.monotonic()
        remaining_s = event.remaining_validity_s
        if event.delivery == "expired" or remaining_s <= 0:
            raise RefusedError("it has expired")
        return now + remaining_s
