"""Executes control requests, and tracks the scans and enrollments that they start."""

import time
from collections.abc import Callable
from typing import assert_never

import msgspec
import structlog

from rangegate.daemon.control import messages
from rangegate.daemon.control.enrollment import LiveEnrollment
from rangegate.daemon.control.panel_monitor import PanelMonitor
from rangegate.daemon.control.server import RequestContext
from rangegate.daemon.events.messages import Status
from rangegate.daemon.pipeline.recognition import RecognitionService
from rangegate.daemon.pipeline.recording import (
    RecordedAttempt,
    find_claimed_person,
    save_walk_test_frame,
)
from rangegate.daemon.pipeline.walk_testing import WalkTest
from rangegate.daemon.tracking.attempt import CLAIM_TIMEOUT_S, Claim, PendingClaim
from rangegate.drivers.protocol import Frame
from rangegate.gallery.administration import Administration
from rangegate.gallery.enroller import Enroller
from rangegate.gallery.enrollment import EnrollmentOptions, PendingEnrollment
from rangegate.gallery.errors import AmbiguousNameError, RefusedError, StoreError
from rangegate.gallery.person_ids import parse_person_id
from rangegate.gallery.repositories.models import Person
from rangegate.gallery.sqlite.store import Store

log = structlog.get_logger()


class RequestHandler:
    def __init__(
        self,
        store: Store,
        recognition: RecognitionService,
        pending_claim: PendingClaim,
        walk_test: WalkTest,
        panel_monitor: PanelMonitor,
        get_status: Callable[[], Status],
    ) -> None:
        self._store = store
        self._recognition = recognition
        self._pending_claim = pending_claim
        self._walk_test = walk_test
        self._panel_monitor = panel_monitor
        self._get_status = get_status
        self._enrollment: LiveEnrollment | None = None
        self._scan_requested_at = self._scan_expires_at = 0.0

    @property
    def active_enrollment(self) -> LiveEnrollment | None:
        """The enrollment that is using the scanner, if any."""
        if self._enrollment:
            self._enrollment.check_timeouts()
            if self._enrollment.is_finished:
                self._enrollment = None
        return self._enrollment

    @property
    def is_scan_requested(self) -> bool:
        return time.monotonic() < self._scan_expires_at or self._pending_claim.is_pending

    def is_frame_requested(self, frame: Frame) -> bool:
        """Return whether `frame` was captured for the pending scan request.

        A frame from before a claim would otherwise be searched against the whole gallery.
        """
        return self.is_scan_requested and frame.captured >= self._scan_requested_at

    def clear_scan_request(self) -> None:
        self._scan_expires_at = 0.0

    def handle_request(self, context: RequestContext) -> None:
        try:
            with self._store.database.use_lock_deadline(context.deadline):
                self._dispatch_request(context)
        except (RefusedError, StoreError) as error:
            context.send_error(error)
        except Exception:  # a request must not stop the daemon
            log.exception("request failed", client=context.client_name)
            context.send_error("the request failed; see the daemon's log")

    def _dispatch_request(self, context: RequestContext) -> None:
        result: object = None
        match request := context.request:
            case messages.ClockRequest():
                result = time.monotonic()
            case messages.StatusRequest():
                result = self._get_status()
            case messages.CatchUpRequest():
                page = self._store.audit.list_published_events(
                    request.epoch, request.after, messages.CATCH_UP_PAGE_SIZE
                )
                result = [msgspec.Raw(event) for event in page]
            case messages.TriggerRequest():
                self._request_scan()
            case messages.ClaimRequest():
                claim = self._build_claim(request, is_admin=context.is_admin)
                self._request_scan()
                self._scan_requested_at = claim.created_at
                self._pending_claim.submit_claim(claim)
            case messages.PanelReport():
                self._panel_monitor.update_from_report(request)
            case messages.EnrollRequest():
                result = self._begin_enrollment(request, context.client_name)
            case messages.CaptureViewRequest():
                self._get_enrollment(request.enrollment_id).request_view(context)
                return
            case messages.CancelEnrollmentRequest():
                self._get_enrollment(request.enrollment_id).is_finished = True
            case messages.WalkTestRequest():
                result = self._run_walk_test_step(request, context.client_name)
            case messages.RemovePersonRequest():
                person = self._store.people.get_person(request.person)
                self._audit_request(context.client_name, "remove", person)
                Administration(self._store, context.client_name).remove(person.id)
            case messages.ListRecordingsRequest():
                result = self._list_recordings(request.person)
            case messages.GetRecordingRequest():
                result = self._read_recorded_frame(request, context.client_name)
            case messages.GetTemplateUpdateRequest():
                result = self._read_template_update(request.person, context.client_name)
            case _:
                assert_never(request)
        context.send_result(result)

    def _request_scan(self) -> None:
        self._check_not_enrolling()
        if not self.is_scan_requested:
            self._scan_requested_at = time.monotonic()
        self._scan_expires_at = time.monotonic() + CLAIM_TIMEOUT_S

    def _build_claim(self, request: messages.ClaimRequest, *, is_admin: bool) -> Claim:
        """Resolve the card or name in `request`, without revealing whether it is enrolled.

        An ambiguous name therefore raises AmbiguousNameError only if `is_admin`.
        """
        people = self._store.people
        if request.card is not None:
            return Claim(people.find_by_card(request.card), request.card, time.monotonic())
        if self._recognition.config.require_card:
            raise RefusedError("this checkpoint requires a card, not a name")
        try:
            person = people.find_person(request.person or "")
        except AmbiguousNameError:
            if is_admin:
                raise
            person = None
        return Claim(person, None, time.monotonic())

    def _begin_enrollment(
        self, request: messages.EnrollRequest, client_name: str
    ) -> messages.EnrollmentPrompt:
        self._check_not_enrolling()
        if self._store.replica.get_server_url() and not request.draft:
            raise RefusedError(
                "this door's people are on the server; give --config with server.url"
            )
        admin = Administration(self._store, client_name)
        options = EnrollmentOptions(
            replace=request.replace,
            twin=request.twin,
            consent=request.consent,
            valid_until=request.valid_until,
            retain_until=request.retain_until,
            checkpoints=request.checkpoints,
        )
        is_id = parse_person_id(request.person) is not None
        if request.draft and is_id and not self._store.people.find_person(request.person):
            # The person may be on the server, but not yet in this replica.
            pending_enrollment = PendingEnrollment(
                request.person, None, options, admin.clock().time
            )
        else:
            pending_enrollment = admin.begin_enrollment(request.person, **options)
        self._audit_request(
            client_name, "draft" if request.draft else "enroll", pending_enrollment.existing_person
        )
        enroller = Enroller(self._store.people, self._recognition.index)
        self._enrollment = LiveEnrollment(
            pending_enrollment,
            enroller,
            None if request.draft else admin,
            self._recognition.config.zone,
            one_view=request.one_view,
        )
        return self._enrollment.build_prompt()

    def _run_walk_test_step(
        self, request: messages.WalkTestRequest, client_name: str
    ) -> messages.WalkTestResult:
        walk_test = self._walk_test
        if request.step != "hold" and not walk_test.is_active:
            raise RefusedError("the walk test was interrupted, and the door works as usual")
        walk_test.renew_lease()
        if request.step == "begin":
            person = self._store.people.find_person(request.person)
            if bool(person) == request.is_impostor:
                raise RefusedError(f"{request.person} is {'' if person else 'not '}enrolled")
            self._request_scan()
            self._audit_request(client_name, "walk", person)
            walk_test.begin_attempt(
                person.row_id if person else request.person,
                self._store.database.read_counters().seq,
            )
        best_result = walk_test.best_result
        step_result = self._build_walk_test_result()
        if request.step == "finish":
            test_subject = walk_test.finish_attempt()
            if best_result and test_subject is not None:
                save_walk_test_frame(self._store, test_subject, best_result)
        elif request.step == "end":
            walk_test.end_test()
        return step_result

    def _build_walk_test_result(self) -> messages.WalkTestResult:
        if not self._walk_test.best_result:
            return messages.WalkTestResult()
        outcome = self._walk_test.best_result.outcome
        subject = outcome.accepted_subject
        delivered_seq = self._panel_monitor.last_delivered_seq
        is_delivered = None if delivered_seq is None else delivered_seq > self._walk_test.start_seq
        return messages.WalkTestResult(
            reason=outcome.reason,
            accepted_name=subject.name if subject else None,
            accepted_id=subject.id if subject else None,
            hint=outcome.hint,
            is_delivered_to_panel=is_delivered,
        )

    def _list_recordings(self, name: str) -> list[messages.RecordingSummary]:
        person = self._store.people.find_person(name)
        recordings = self._store.recordings.list_for_person(person.id) if person else []
        return [
            messages.RecordingSummary(recording.id, recording.time, recording.reason)
            for recording in recordings
        ]

    def _read_recorded_frame(
        self, request: messages.GetRecordingRequest, client_name: str
    ) -> messages.RecordedFrame:
        if request.recording not in {
            recording.id for recording in self._list_recordings(request.person)
        }:
            raise RefusedError(f"{request.person} has no recording {request.recording}")
        self._audit_request(client_name, "recording", self._store.people.get_person(request.person))
        frame = self._store.recordings.read_last_frame(request.recording)
        recorded = msgspec.msgpack.decode(frame, type=RecordedAttempt)
        claimed_person = find_claimed_person(self._store, request.recording, recorded)
        return messages.RecordedFrame(
            frame, self._recognition.operating_point, claimed_person.id if claimed_person else None
        )

    def _read_template_update(self, name: str, client_name: str) -> bytes | None:
        person = self._store.people.find_person(name)
        template = self._store.template_updates.read_template(person.row_id) if person else None
        if template:
            self._audit_request(client_name, "template_update", person)
        return template

    def _audit_request(self, client_name: str, operation: str, person: Person | None) -> None:
        with self._store.database.transaction():
            self._store.audit.record_change("request", person, op=operation, client=client_name)

    def _get_enrollment(self, enrollment_id: str) -> LiveEnrollment:
        if (enrollment := self.active_enrollment) is None or enrollment.id != enrollment_id:
            raise RefusedError("that enrolment is over; start again")
        return enrollment

    def _check_not_enrolling(self) -> None:
        if self.active_enrollment:
            raise RefusedError("somebody is being enrolled at the scanner")
