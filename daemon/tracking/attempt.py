"""The parts of an attempt: the identity claim, the detected faces and the outcome."""

import time
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from rangegate.daemon.events.reasons import DEFAULT_HINT_BY_REASON, DoorHint, Reason
from rangegate.drivers.protocol import Frame
from rangegate.gallery.repositories.models import Person
from rangegate.matcher.detection.face import Face
from rangegate.matcher.results import CaptureHint

CLAIM_TIMEOUT_S = 10.0
_UNKNOWN_SUBJECT_ID = -1  # matches no row id


class Claim(NamedTuple):
    """A claimed identity. An unassigned card is also a claim, and fails like any other."""

    person: Person | None
    card: int | None = None
    created_at: float = 0.0  # by time.monotonic()

    @property
    def subject_id(self) -> int:
        return self.person.row_id if self.person else _UNKNOWN_SUBJECT_ID

    def is_expired(self, timestamp: float) -> bool:
        return not timestamp < self.created_at + CLAIM_TIMEOUT_S  # NaN counts as expired


class PendingClaim:
    """Holds the latest claim until a face consumes it."""

    def __init__(self) -> None:
        self._claim: Claim | None = None

    def submit_claim(self, claim: Claim) -> None:
        """Store `claim`, replacing any that is still pending."""
        self._claim = claim

    @property
    def is_pending(self) -> bool:
        return self._claim is not None and not self._claim.is_expired(time.monotonic())

    def consume_claim(self, frame: Frame) -> Claim | None:
        """Remove and return the pending claim, if `frame` was captured after it was created."""
        if self._claim is None or not frame.captured >= self._claim.created_at:
            return None
        claim, self._claim = self._claim, None
        return None if claim.is_expired(frame.captured) else claim


@dataclass(frozen=True)
class Outcome:
    """The result for one frame, as it passes through the pipeline. Only MATCH is an accept."""

    reason: Reason
    subject: Person | None = None  # the recognized or claimed person, even on a reject
    stage: str | None = None
    scan_hint: CaptureHint | DoorHint | None = None
    candidates: tuple[tuple[int, float], ...] = ()  # (row id, calibrated score), best first
    claim: Claim | None = None
    gallery_revision: int | None = None  # None if the face was not compared with the gallery
    probable_subject: Person | None = None  # on a reject, a rank-1 candidate with a high score
    impersonated_id: int | None = None  # as in `MatchDecision`

    @classmethod
    def from_claim(cls, reason: Reason, claim: Claim | None) -> Self:
        return cls(reason, claim.person if claim else None, claim=claim)

    def with_reject_reason(self, reason: Reason) -> Self:
        return replace(self, reason=reason)

    @property
    def accepted_subject(self) -> Person | None:
        return self.subject if self.reason is Reason.MATCH else None

    @property
    def hint(self) -> CaptureHint | DoorHint | None:
        return self.scan_hint or DEFAULT_HINT_BY_REASON.get(self.reason)

    @property
    def severity(self) -> int:
        """Ranks the rejects of one attempt by how much they tell the audit log."""
        if self.reason in (Reason.NOT_AUTHORIZED, Reason.OUT_OF_SYNC, Reason.WALK_TEST):
            return 2
        return 1 if self.candidates else 0

    @property
    def decision(self) -> Literal["accept", "reject"]:
        return "accept" if self.accepted_subject else "reject"


class DetectionResult(NamedTuple):
    """The faces in a frame."""

    primary_face: Face | Outcome  # the one to recognize, or the reject if there is none
    faces: list[Face] | None  # nearest first; None if detection failed


class AttemptResult(NamedTuple):
    """An outcome that counts as an attempt."""

    frame: Frame
    outcome: Outcome
    should_publish: bool = True  # False for the accept of a subject who already has a grant
    is_failure_counted: bool = False  # whether the throttle has already counted this attempt
