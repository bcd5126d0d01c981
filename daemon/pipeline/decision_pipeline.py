"""Decides on each frame: validate, track, recognize, authorize, commit, publish."""

import time
import uuid
from collections.abc import Callable
from dataclasses import replace

import structlog

from rangegate.common.timestamps import get_current_timestamp
from rangegate.daemon.events.messages import Decision, Source
from rangegate.daemon.events.reasons import Reason
from rangegate.daemon.pipeline.attack_monitor import ALARM_ATTEMPT_COUNT, AttackMonitor
from rangegate.daemon.pipeline.authorization import Throttle, authorize_outcome
from rangegate.daemon.pipeline.frame_history import FrameHistory
from rangegate.daemon.pipeline.recognition import RecognitionService
from rangegate.daemon.pipeline.recording import Recorder
from rangegate.daemon.pipeline.template_updating import update_template
from rangegate.daemon.pipeline.validation import (
    FrameValidator,
    ValidationResult,
    get_remaining_validity_s,
)
from rangegate.daemon.pipeline.walk_testing import WalkTest
from rangegate.daemon.tracking.attempt import (
    AttemptResult,
    Claim,
    DetectionResult,
    Outcome,
    PendingClaim,
)
from rangegate.daemon.tracking.tracker import Tracker
from rangegate.daemon.tracking.tracks import Track
from rangegate.drivers.protocol import Frame
from rangegate.gallery.repositories.models import Person
from rangegate.gallery.sqlite.store import Store
from rangegate.matcher.detection.face import Face

log = structlog.get_logger()


class Pipeline:
    """Turns frames into decisions.

    A method whose commit fails raises StoreError, and then nothing is granted or published.
    """

    def __init__(
        self,
        store: Store,
        recognition: RecognitionService,
        source: Source,
        publish_event: Callable[[Decision], None],
    ) -> None:
        self.pending_claim = PendingClaim()
        self.throttle = Throttle()
        self.walk_test = WalkTest()
        self.attack_monitor = AttackMonitor()
        # The latest frame's faces and track, for user guidance.
        self.last_detection: tuple[DetectionResult, Track | None] | None = None
        self.is_idle = False  # whether the latest frame showed an unchanged, empty scene
        self._store = store
        self._recognition = recognition
        self._source = source
        self._is_live = source == "live"
        self._publish_event = publish_event
        self.frame_history = FrameHistory(store) if self._is_live else None
        self._validator = FrameValidator(store, recognition.detect_faces, self.frame_history)
        self._tracker = Tracker(
            recognition.recognizer, self.pending_claim, recognition.recognize_face
        )
        self._recorder = Recorder(store)

    def process_frame(self, frame: Frame) -> list[Decision]:
        """Run `frame` through every stage, and return the decisions that were published.

        In a stream, most frames produce none.
        """
        config = self._recognition.config
        received_at = time.monotonic()
        self.is_idle = self._tracker.is_scene_unchanged(frame, config.zone)
        if self.is_idle:
            return []
        if self._is_live and self._tracker.is_frame_redundant(frame, config.zone):
            self._validator.record_redundant_frame(frame)
            return []
        if self._is_live:  # a driver's label could identify the subject
            frame = replace(frame, label=uuid.uuid4().hex)

        validation = self._validator.validate_frame(frame, config.events.expiry_s)

        track, results = self._track_frame(frame, validation)
        if track is None or track.is_settled:
            return self._finalize_tracks(results)

        outcome = self._recognize_subject(frame, validation, track)

        # One transaction, so that the subject cannot be removed between authorization and commit.
        with self._store.database.transaction():
            outcome = self._authorize_subject(frame, outcome, track)
            frame_result = AttemptResult(frame, outcome)
            if pending_result := track.get_pending_result(frame_result):
                results.append(pending_result)
                self._validator.record_frame_digest(frame, validation.digest, is_decided=True)
            events = self._record_decisions(results, received_at)
        track.mark_committed(frame_result, pending_result)

        self._publish_decisions(events, results)

        # These come last, so that they delay no event.
        if not pending_result:
            self._validator.record_frame_digest(frame, validation.digest, is_decided=False)
        if config.recording.enabled:
            self._recorder.record_frame(track.recording, frame, outcome, config.recording)
        if track.accepted_subject:
            self._update_template(track.accepted_subject, validation.detection)
        return events

    def skip_frame(self, frame: Frame) -> None:
        """Note an unrequested `frame` for repeat detection, without deciding on it."""
        self._validator.skip_frame(frame)

    def end_stream(self) -> list[Decision]:
        """End the stream's tracks. Once its frames are ignored, no departure can be observed."""
        return self._finalize_tracks(self._tracker.end_stream())

    def end_enrollment(self) -> None:
        """Make no decision on the subject in view, who came to be enrolled and not to pass."""
        self._tracker.end_enrollment(time.monotonic())

    def end_burst(self) -> list[Decision]:
        """End a truncated burst, so that the next subject's frames do not join its attempt."""
        self._validator.end_attempt()
        return self._finalize_tracks(self._tracker.end_burst())

    def _track_frame(
        self, frame: Frame, validation: ValidationResult
    ) -> tuple[Track | None, list[AttemptResult]]:
        """Return the track of `frame`, and the final results of the tracks that it ends."""
        zone = self._recognition.config.zone
        track, final_results = self._tracker.update_track(frame, validation.detection, zone)
        self.last_detection = validation.detection, track
        if track and track.is_settled:
            # This frame gets no decision, but a copy of it must not be accepted later.
            self._validator.record_frame_digest(frame, validation.digest, is_decided=False)
        return track, final_results

    def _recognize_subject(
        self, frame: Frame, validation: ValidationResult, track: Track
    ) -> Outcome:
        """Match the primary face of `frame`, unless validation or a precondition rejects it."""
        face = validation.detection.primary_face
        if validation.reject_reason:
            return Outcome.from_claim(validation.reject_reason, track.claim)
        if isinstance(face, Outcome):
            return face
        if reason := self._get_precondition_failure(frame, track.claim):
            return Outcome.from_claim(reason, track.claim)
        outcome = self._recognition.recognize_face(frame, face, track.claim, track.attempt)
        if outcome.gallery_revision is None:
            return outcome
        # Scores accumulate from the track's first frame, so its gallery revision applies.
        track.gallery_revision = track.gallery_revision or outcome.gallery_revision
        return replace(outcome, gallery_revision=track.gallery_revision)

    def _get_precondition_failure(self, frame: Frame, claim: Claim | None) -> Reason | None:
        """Return the reason to reject `frame` without any comparison, if there is one."""
        if self.throttle.is_paused:
            return Reason.THROTTLED
        if self._recognition.config.require_card and (claim is None or claim.card is None):
            return Reason.CARD_REQUIRED
        if claim and claim.is_expired(frame.captured):
            return Reason.CLAIM_LAPSED
        return None

    def _authorize_subject(self, frame: Frame, outcome: Outcome, track: Track) -> Outcome:
        """Apply the access rules, the frame's expiry and any active walk test, to `outcome`."""
        outcome = authorize_outcome(outcome, self._store, self._recognition.config)
        return self.walk_test.filter_outcome(frame, track, self._reject_if_expired(frame, outcome))

    def _reject_if_expired(self, frame: Frame, outcome: Outcome) -> Outcome:
        """Turn an accept into a STALE reject if `frame` expired while it was processed."""
        expiry_s = self._recognition.config.events.expiry_s
        if outcome.accepted_subject and not get_remaining_validity_s(frame, expiry_s):
            return outcome.with_reject_reason(Reason.STALE)
        return outcome

    def _finalize_tracks(self, final_results: list[AttemptResult]) -> list[Decision]:
        """Commit and publish `final_results`, the last rejects of tracks that have ended."""
        if not final_results:
            return []
        with self._store.database.transaction():
            events = self._record_decisions(final_results, time.monotonic())
        self._publish_decisions(events, final_results)
        return events

    def _record_decisions(self, results: list[AttemptResult], received_at: float) -> list[Decision]:
        """Write the publishable `results` to the audit log, in the caller's transaction."""
        events = []
        for frame, outcome, should_publish, _ in results:
            if should_publish:
                event = self._build_event(frame, outcome, received_at)
                subject = outcome.subject or outcome.probable_subject
                self._store.audit.record_decision(event.time, event.seq, subject, event)
                events.append(event)
        return events

    def _publish_decisions(self, events: list[Decision], results: list[AttemptResult]) -> None:
        """Publish the committed `events`, and count `results` for the throttle and the alarm."""
        for event in events:
            self._publish_event(event)
        if self._is_live and not self.walk_test.is_rejecting_all:
            limits = self._recognition.config.throttle
            for result in results:
                if not result.is_failure_counted:
                    self.throttle.record_attempt(result.outcome.reason, limits)
                if (row_id := self.attack_monitor.record_attempt(result)) is not None:
                    self._record_suspected_attack(row_id)

    def _record_suspected_attack(self, row_id: int) -> None:
        log.warning("suspected attack", attempts=ALARM_ATTEMPT_COUNT)
        with self._store.database.transaction():
            person = self._store.people.find_by_row_id(row_id)
            self._store.audit.record_change(
                "suspected_attack", person, attempts=ALARM_ATTEMPT_COUNT
            )

    def _update_template(self, person: Person, detection: DetectionResult) -> None:
        face = detection.primary_face
        is_enabled = self._is_live and self._recognition.config.template_updates.enabled
        if is_enabled and isinstance(face, Face) and not self.walk_test.is_active:
            update_template(self._store, self._recognition.index, person, face)

    def _build_event(self, frame: Frame, outcome: Outcome, received_at: float) -> Decision:
        config = self._recognition.config
        counters = self._store.database.read_counters()
        person = outcome.accepted_subject
        return Decision(
            id=uuid.uuid4().hex,
            epoch=counters.epoch,
            seq=counters.seq + 1,
            checkpoint=config.checkpoint,
            source=self._source,
            scan=frame.label,
            time=get_current_timestamp(),
            expires=get_current_timestamp(get_remaining_validity_s(frame, config.events.expiry_s)),
            decision=outcome.decision,
            person=person.name if person else None,
            person_id=person.id if person else None,
            card=person.card if person else None,
            reason=outcome.reason.value,
            stage=outcome.stage,
            hint=outcome.hint.value if outcome.hint else None,
            elapsed_ms=round((time.monotonic() - received_at) * 1000, 1),
        )
