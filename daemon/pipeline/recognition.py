"""Detects faces and matches them against the gallery, for the daemon and for `identify`."""

import math
from datetime import datetime

import structlog

from rangegate.daemon.config import Config
from rangegate.daemon.events.reasons import Reason
from rangegate.daemon.pipeline.authorization import authorize_outcome
from rangegate.daemon.system.model_files import FETCH_COMMAND, MISSING_MODEL_WARNING
from rangegate.daemon.system.sd_notify import notify_extend_timeout
from rangegate.daemon.tracking.attempt import Claim, DetectionResult, Outcome
from rangegate.daemon.tracking.scene import compute_face_position, get_lateral_hint
from rangegate.drivers.protocol import Frame, UnreadableScanError
from rangegate.gallery.index import GalleryIndex
from rangegate.gallery.repositories.models import Person
from rangegate.gallery.sqlite.store import Store
from rangegate.matcher.comparators.capture_conditions import QualityLevel
from rangegate.matcher.detection.face import Face
from rangegate.matcher.multi_frame import MultiFrameAttempt
from rangegate.matcher.recognizer import Recognizer, select_primary_face
from rangegate.matcher.scoring.cascade import MatchDecision
from rangegate.matcher.warmup import warm_up_recognizer

# A reject is attributed to its rank-1 candidate if the score would be accepted at this FPIR.
PROBABLE_SUBJECT_FPIR = 0.02

log = structlog.get_logger()


class RecognitionService:
    """Any error in detection or matching becomes a reject, never an exception."""

    def __init__(
        self, store: Store, recognizer: Recognizer, config: Config, *, defers_rebuild: bool = False
    ) -> None:
        """`defers_rebuild` is as in `GalleryIndex`."""
        self._store = store
        self.recognizer = recognizer
        self.apply_config(config)
        warm_up_recognizer(recognizer)
        self.failure_count = 0  # frames that could not be read or matched
        self.tampered_people: dict[int, str] = {}  # by row id, names whose row failed its MAC check
        updates = store.template_updates if config.template_updates.enabled else None
        self.index = GalleryIndex(
            store.people,
            recognizer,
            notify_extend_timeout,
            updates=updates,
            defers_rebuild=defers_rebuild,
        )
        self.index.refresh()
        self._has_warned_of_missing_model = False

    def apply_config(self, config: Config) -> None:
        """Apply `config` and the site calibration. On failure, the old settings stay in force."""
        operating_point = self._store.site_calibration.apply_calibration(
            config.false_accepts.operating_point, self.recognizer.version
        )
        self.config = config
        self.operating_point = operating_point

    def decide_offline(
        self,
        frame: Frame,
        claim: Claim | None = None,
        attempt: MultiFrameAttempt | None = None,
        decision_time: datetime | None = None,
    ) -> Outcome:
        """Decide on a `frame` from a file or a recording, with no expiry check and no commit."""
        face = self.detect_faces(frame).primary_face
        if isinstance(face, Outcome):
            return face
        outcome = self.recognize_face(frame, face, claim, attempt)
        return authorize_outcome(outcome, self._store, self.config, decision_time)

    def detect_faces(self, frame: Frame) -> DetectionResult:
        """Locate the faces in `frame`, and select the one to recognize."""
        if isinstance(frame.scan, UnreadableScanError):
            log.warning("unreadable scan", scan=frame.label, cause=str(frame.scan))
            self.failure_count += 1
            return DetectionResult(Outcome(Reason.UNREADABLE), faces=None)
        try:
            faces = self.recognizer.locate_faces(frame.scan)
        except Exception:
            return DetectionResult(self._handle_match_error(frame), faces=None)
        if faces and QualityLevel.from_noise(faces[0].effective_noise_mm) >= QualityLevel.COARSE:
            self.warn_if_embedding_model_missing()
        selection = select_primary_face(faces)
        if isinstance(selection, MatchDecision):
            return DetectionResult(Outcome(Reason(selection.reason), stage=selection.stage), faces)
        return DetectionResult(selection, faces)

    def recognize_face(
        self,
        frame: Frame,
        face: Face,
        claim: Claim | None = None,
        attempt: MultiFrameAttempt | None = None,
    ) -> Outcome:
        """Verify `face` against `claim`, or without a claim identify it in the gallery.

        With `attempt`, the face is scored together with that attempt's earlier frames.
        """
        match_face = attempt.add_frame if attempt else self.recognizer.match_face
        claimed_id = claim.subject_id if claim else None
        try:
            decision = self.index.search(
                lambda gallery: match_face(face, gallery, self.operating_point, claimed_id)
            )
            if decision.subject_id is None:
                subject = claim.person if claim else None
            else:
                subject = self._store.people.find_by_row_id(decision.subject_id)
            probable_subject = None if subject else self._find_probable_subject(decision)
        except Exception:
            return self._handle_match_error(frame, claim)
        if subject and subject.is_tampered:
            self.tampered_people[subject.row_id] = self._store.people.describe_person(subject)
        hint = None
        if decision.subject_id is None:
            hint = get_lateral_hint(compute_face_position(face)) or decision.hint
        return Outcome(
            reason=Reason(decision.reason),
            subject=subject,
            stage=decision.stage,
            scan_hint=hint,
            candidates=tuple(
                (candidate.subject_id, float(candidate.score)) for candidate in decision.candidates
            ),
            claim=claim,
            gallery_revision=self.index.revision,
            probable_subject=probable_subject,
            impersonated_id=decision.impersonated_id,
        )

    def warn_if_embedding_model_missing(self) -> None:
        """Log the warning at most once. Call this when the sensor has low resolution."""
        if not (self.recognizer.embedding_model or self._has_warned_of_missing_model):
            self._has_warned_of_missing_model = True
            log.warning(MISSING_MODEL_WARNING, remedy=f"run `{FETCH_COMMAND}`")

    def _find_probable_subject(self, decision: MatchDecision) -> Person | None:
        """Return the rank-1 candidate of a reject, if its score meets PROBABLE_SUBJECT_FPIR.

        Only the audit log uses it, so that a frequently rejected person can be helped.
        """
        for subject_id, score in decision.candidates[:1]:
            if score >= math.log(len(self.index.gallery) / PROBABLE_SUBJECT_FPIR):
                return self._store.people.find_by_row_id(subject_id)
        return None

    def _handle_match_error(self, frame: Frame, claim: Claim | None = None) -> Outcome:
        log.exception("matching failed", scan=frame.label)
        self.failure_count += 1
        return Outcome.from_claim(Reason.ERROR, claim)
