"""The published events. On the wire each is two frames: its topic, then itself as JSON."""

from datetime import UTC, datetime
from typing import Literal

import msgspec

from rangegate.daemon.events.capture_quality import FacesSeen

Source = Literal["live", "replay"]
State = Literal["ready", "degraded", "stopped"]


class Event(msgspec.Struct, frozen=True, kw_only=True):
    schema: Literal[1] = 1
    epoch: str
    seq: int
    checkpoint: str
    source: Source
    time: str


class Decision(Event, frozen=True, kw_only=True):
    """The result of an attempt. A reject names no person, and no decision has a score."""

    id: str
    scan: str
    expires: str
    decision: Literal["accept", "reject"]
    person: str | None
    person_id: str | None = None
    card: int | None
    reason: str
    stage: str | None
    hint: str | None
    elapsed_ms: float

    @property
    def topic(self) -> str:
        return f"decision.{self.decision}"

    @property
    def is_expired(self) -> bool:
        return datetime.now(UTC) >= datetime.fromisoformat(self.expires)

    @property
    def remaining_validity_s(self) -> float:
        """The seconds until `expires`. A local clock behind the daemon's cannot extend them."""
        start_time = max(datetime.now(UTC), datetime.fromisoformat(self.time))
        return (datetime.fromisoformat(self.expires) - start_time).total_seconds()

    def is_live_grant(self, checkpoint: str) -> bool:
        """Return whether this decision may open the door of `checkpoint` now."""
        return (
            self.decision == "accept"
            and self.source == "live"
            and self.checkpoint == checkpoint
            and not self.is_expired
        )


class Status(Event, frozen=True, kw_only=True):
    """The heartbeat. `seq` is that of the latest decision, so that its loss is detectable."""

    state: State
    problem: str | None
    # One for each part of `problem`. Plain strings, so that a newer daemon's codes decode.
    problem_codes: list[str] = []
    people: int
    control: str | None = None  # the control endpoint, for catching up
    guidance: str | None = None  # the guidance endpoint, for a display
    faces: FacesSeen | None = None
    turn: int | None = None  # the rotation in degrees, if faces are detected only after it
    removals: int = 0  # erasures and anonymisations since the daemon started
    streaming: bool = False  # whether the scanner streams, so that guidance follows each attempt

    @property
    def topic(self) -> str:
        return "status"


class FacePosition(msgspec.Struct, frozen=True):
    """`x` and `y` run from 0 to 1, from the top left of the mirrored sensor image."""

    x: float
    y: float
    distance_mm: int


class Guidance(msgspec.Struct, frozen=True, kw_only=True):
    """User guidance for a display beside the scanner. It identifies no person."""

    face: FacePosition | None
    hint: str | None

    @property
    def topic(self) -> str:
        return "guidance"


class PanelSignal(msgspec.Struct, frozen=True, kw_only=True):
    """The state of the reader's light and buzzer that the door panel has commanded."""

    light: str | None = None
    buzzer: bool = False

    @property
    def topic(self) -> str:
        return "signal"
