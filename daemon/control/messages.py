"""Requests and their results. On the wire each is one frame of JSON."""

from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from rangegate.gallery.access.permissions import Permission
from rangegate.gallery.enrollment import PendingTemplate
from rangegate.matcher.scoring.thresholds import Budget

NonNegativeInt64 = Annotated[int, Meta(ge=0, le=2**63 - 1)]

MAX_REQUEST_BYTES = 8192
MAX_PANEL_ERROR_LENGTH = 1000
CATCH_UP_PAGE_SIZE = 200  # decisions per reply; small, so that a reply delays no frame


class Request(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, tag_field="op"
):
    required_right: ClassVar[Permission | None]


class TimedRequest(Request, frozen=True, kw_only=True):
    """A request that must not be executed after its sender has timed out."""

    deadline: float | None = None  # on the clock that `ClockRequest` reads


class ClockRequest(Request, frozen=True, tag="now"):
    """Reads the daemon's monotonic clock, so that deadlines need no synchronized clocks."""

    required_right = None


class StatusRequest(Request, frozen=True, tag="status"):
    required_right = "read"


class CatchUpRequest(Request, frozen=True, tag="catch_up"):
    required_right = "read"
    epoch: str
    after: NonNegativeInt64


class TriggerRequest(TimedRequest, frozen=True, tag="trigger"):
    required_right = "present"


class ClaimRequest(TimedRequest, frozen=True, tag="present"):
    required_right = "present"
    card: NonNegativeInt64 | None = None
    person: str | None = None

    def __post_init__(self) -> None:
        if (self.card is None) == (self.person is None):
            raise ValueError("specify either `card` or `person`")


class PanelReport(Request, frozen=True, tag="panel"):
    """The state of a door panel, which its bridge sends about once a second."""

    required_right = "present"
    problem: Annotated[str, Meta(max_length=MAX_PANEL_ERROR_LENGTH)] | None = None
    light: Annotated[str, Meta(pattern=r"^[a-z]{1,10}\Z")] | None = None
    buzzer: bool = False
    # The `seq` of the latest accept that reached the panel.
    last_delivered_seq: NonNegativeInt64 | None = msgspec.field(name="sent", default=None)
    # The bridge is shutting down on request, so the end of its reports is not a fault.
    is_final: bool = msgspec.field(name="last", default=False)
    problem_code: Annotated[str, Meta(max_length=64)] | None = None  # of the first failed link


class EnrollRequest(TimedRequest, frozen=True, tag="enroll"):
    required_right = "administer"
    person: str
    replace: bool = False
    twin: bool = False
    consent: str | None = None
    valid_until: str | None = None
    retain_until: str | None = None
    checkpoints: str | None = None
    one_view: bool = False  # capture one frontal view instead of the six poses
    draft: bool = False  # return the template instead of storing it


class CaptureViewRequest(Request, frozen=True, tag="view"):
    required_right = "administer"
    enrollment_id: str = msgspec.field(name="sitting")


class CancelEnrollmentRequest(Request, frozen=True, tag="cancel"):
    required_right = "administer"
    enrollment_id: str = msgspec.field(name="sitting")


class WalkTestRequest(TimedRequest, frozen=True, tag="walk"):
    """A step of a walk test. `hold` starts the test, or renews its lease."""

    required_right = "administer"
    step: Literal["hold", "begin", "finish", "end"]
    person: str = ""  # the test subject, for `begin`
    is_impostor: bool = msgspec.field(name="stranger", default=False)


class RemovePersonRequest(TimedRequest, frozen=True, tag="remove"):
    required_right = "administer"
    person: str


class ListRecordingsRequest(Request, frozen=True, tag="recordings"):
    required_right = "administer"
    person: str


class GetRecordingRequest(Request, frozen=True, tag="recording"):
    """Reads the last frame of `recording`, which must belong to `person`."""

    required_right = "administer"
    person: str
    recording: NonNegativeInt64


class GetTemplateUpdateRequest(Request, frozen=True, tag="template_update"):
    """Reads the template of `person` with the views that this door has added, if it has any."""

    required_right = "administer"
    person: str


AnyRequest = (
    ClockRequest
    | StatusRequest
    | CatchUpRequest
    | TriggerRequest
    | ClaimRequest
    | PanelReport
    | EnrollRequest
    | CaptureViewRequest
    | CancelEnrollmentRequest
    | WalkTestRequest
    | RemovePersonRequest
    | ListRecordingsRequest
    | GetRecordingRequest
    | GetTemplateUpdateRequest
)


class WalkTestResult(msgspec.Struct, frozen=True):
    """The best outcome so far of the current walk test attempt."""

    reason: str | None = None  # None until a face is detected
    accepted_name: str | None = msgspec.field(name="taken_for", default=None)
    hint: str | None = None
    # None if no bridge is running.
    is_delivered_to_panel: bool | None = msgspec.field(name="at_panel", default=None)
    accepted_id: str | None = msgspec.field(name="taken_for_id", default=None)


class RecordingSummary(msgspec.Struct, frozen=True):
    id: int
    time: str
    reason: str | None


class RecordedFrame(msgspec.Struct, frozen=True):
    frame: bytes  # a `RecordedAttempt`, as MessagePack
    budget: Budget  # the checkpoint's operating point, with its site calibration
    claimed_id: str | None = None  # of the person whose identity was claimed


class EnrollmentPrompt(msgspec.Struct, frozen=True, tag="prompt"):
    """The instruction to give the subject before the next view is requested."""

    enrollment_id: str = msgspec.field(name="sitting")
    view_number: int = msgspec.field(name="view")
    view_count: int = msgspec.field(name="views")
    instruction: str = msgspec.field(name="say")
    # Why the previous view must be captured again.
    retry_reason: str | None = msgspec.field(name="problem", default=None)


class EnrollmentResult(msgspec.Struct, frozen=True, tag="enrolled"):
    person: str
    view_count: int = msgspec.field(name="views")
    person_id: str | None = None


EnrollmentStep = EnrollmentPrompt | EnrollmentResult | PendingTemplate


class Reply(msgspec.Struct, frozen=True, omit_defaults=True):
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None
    code: str | None = None  # of `error`
    advice: str = ""  # the suffix of `error` that is advice for the command line
