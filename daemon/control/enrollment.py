"""Enrollment from the live scanner. The views never leave the daemon's memory."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import structlog

from rangegate.daemon.config import CaptureZone
from rangegate.daemon.control.messages import EnrollmentPrompt, EnrollmentResult
from rangegate.daemon.control.server import RequestContext
from rangegate.daemon.events.reasons import DoorHint
from rangegate.drivers.protocol import Frame
from rangegate.gallery.administration import Administration
from rangegate.gallery.enroller import Enroller
from rangegate.gallery.enrollment import PendingEnrollment
from rangegate.gallery.errors import RefusedError, StoreError
from rangegate.matcher.detection.face import Face
from rangegate.matcher.enrollment import EnrollmentError, locate_view_face
from rangegate.matcher.scan import Scan
from rangegate.matcher.templates.builder import detect_smiles

POSE_INSTRUCTIONS = {
    DoorHint.LOOK_STRAIGHT: "Look straight at the scanner, with a relaxed face.",
    DoorHint.TURN_LEFT: "Turn your head a little to the left.",
    DoorHint.TURN_FURTHER_LEFT: "Turn your head further to the left.",
    DoorHint.TURN_RIGHT: "Turn your head a little to the right.",
    DoorHint.TURN_FURTHER_RIGHT: "Turn your head further to the right.",
    DoorHint.SMILE: "Look straight at the scanner again, and smile broadly.",
}
VIEW_CAPTURE_TIMEOUT_S = 10.0  # for the scanner to get a usable view
IDLE_TIMEOUT_S = 30.0  # for the operator's next request; the door is out of service meanwhile
MIN_POSE_DIFFERENCE_DEG = 10.0  # from every earlier view
MAX_SMILE_ATTEMPTS = 2  # then the smile view is omitted, since some people cannot smile on request

log = structlog.get_logger()


class LiveEnrollment:
    """Captures one view per pose. Without `admin`, the template is returned and not stored."""

    def __init__(
        self,
        enrollment: PendingEnrollment,
        enroller: Enroller,
        admin: Administration | None,
        zone: CaptureZone,
        one_view: bool = False,
    ) -> None:
        self.id = uuid.uuid4().hex
        self.is_finished = False
        self.has_succeeded = False
        self._zone = zone
        self._enrollment = enrollment
        self._enroller = enroller
        self._admin = admin
        self._poses = list(POSE_INSTRUCTIONS)[:1] if one_view else list(POSE_INSTRUCTIONS)
        self._faces: list[Face] = []
        self._view_request: RequestContext | None = None
        self._waiting_since = time.monotonic()
        self._retry_reason = ""
        self._failed_smile_count = 0

    @property
    def is_awaiting_frame(self) -> bool:
        return self._view_request is not None

    @property
    def person_name(self) -> str:
        return self._enrollment.name

    @property
    def pose(self) -> DoorHint:
        return self._poses[len(self._faces)]

    def build_prompt(self, retry_reason: str | None = None) -> EnrollmentPrompt:
        return EnrollmentPrompt(
            enrollment_id=self.id,
            view_number=len(self._faces) + 1,
            view_count=len(self._poses),
            instruction=POSE_INSTRUCTIONS[self.pose],
            retry_reason=retry_reason,
        )

    def request_view(self, context: RequestContext) -> None:
        """Start capturing the next view. The reply to `context` is sent when that ends."""
        self._view_request = context
        self._waiting_since = time.monotonic()
        self._retry_reason = "the scanner delivered nothing"

    def process_frame(self, frame: Frame) -> None:
        if self._view_request and frame.captured >= self._waiting_since:
            with self._report_errors(self._view_request):
                self._add_view(frame, self._view_request)

    def check_timeouts(self) -> None:
        elapsed_s = time.monotonic() - self._waiting_since
        if self._view_request and elapsed_s > VIEW_CAPTURE_TIMEOUT_S and not self.is_finished:
            with self._report_errors(self._view_request):
                self._retry_view(self._view_request)
        self.is_finished |= elapsed_s > IDLE_TIMEOUT_S

    @contextmanager
    def _report_errors(self, context: RequestContext) -> Iterator[None]:
        """End the enrollment on any exception and reply to `context`, so the daemon survives."""
        try:
            yield
        except Exception:
            log.exception("enrolment failed")
            context.send_error("the enrolment failed; see the daemon's log")
            self.is_finished = True

    @property
    def _is_smile_requested(self) -> bool:
        return self.pose is DoorHint.SMILE

    def _add_view(self, frame: Frame, context: RequestContext) -> None:
        try:
            self._faces.append(self._locate_posed_face(frame))
        except EnrollmentError as error:
            self._retry_reason = str(error)
            if frame.part == "alone":  # in a stream, wait for a better frame instead
                self._retry_view(context)
            return
        if len(self._faces) < len(self._poses):
            self._send_prompt(context, self.build_prompt())
        else:
            self._finish_enrollment(context)

    def _locate_posed_face(self, frame: Frame) -> Face:
        """Return the face in `frame`, or raise EnrollmentError if it is not in a new pose.

        Any new direction counts as a turn, because some cameras mirror the image.
        """
        if not isinstance(frame.scan, Scan):
            raise EnrollmentError("the scan could not be read")
        recognizer = self._enroller.recognizer
        face = locate_view_face(frame.scan, recognizer)
        if frame.part == "stream" and not self._zone.contains_distance(face.distance_mm):
            side = "far" if face.distance_mm > self._zone.far_mm else "near"
            raise EnrollmentError(f"the face is too {side}, at {face.distance_mm / 1000:.2f} m")
        if self._is_smile_requested:
            coefficients = [view.shape_coefficients for view in (*self._faces, face)]
            if not detect_smiles(coefficients, recognizer.model)[-1]:
                raise EnrollmentError("no smile was seen")
        elif any(
            _compute_pose_difference_deg(face, earlier) < MIN_POSE_DIFFERENCE_DEG
            for earlier in self._faces
        ):
            raise EnrollmentError("the head is turned as it was in an earlier view")
        return face

    def _retry_view(self, context: RequestContext) -> None:
        if self._is_smile_requested:
            self._failed_smile_count += 1
        if self._failed_smile_count < MAX_SMILE_ATTEMPTS:
            self._send_prompt(context, self.build_prompt(self._retry_reason))
        else:
            self._finish_enrollment(context)

    def _send_prompt(self, context: RequestContext, prompt: EnrollmentPrompt) -> None:
        context.send_result(prompt)
        self._view_request = None
        self._waiting_since = time.monotonic()

    def _finish_enrollment(self, context: RequestContext) -> None:
        self.is_finished = True
        labels = [f"view {index + 1}" for index in range(len(self._faces))]
        try:
            draft = self._enroller.build_from_faces(self._enrollment, self._faces, labels)
            if self._admin is None:
                self.has_succeeded = True
                context.send_result(draft)
                return
            person = self._admin.finish_enrollment(self._enrollment, draft)
        except (RefusedError, StoreError) as error:
            context.send_error(error)
        else:
            self.has_succeeded = True
            log.info("enrolled from the scanner", person_id=person.id, client=context.client_name)
            context.send_result(EnrollmentResult(person.name, person.views, person.id))


def _compute_pose_difference_deg(first: Face, second: Face) -> float:
    cosine = np.clip(first.view_direction @ second.view_direction, -1, 1)
    return float(np.degrees(np.arccos(cosine)))
