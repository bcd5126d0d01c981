"""Error codes, and the base classes of errors that carry one."""

from enum import StrEnum
from typing import NamedTuple


class ErrorCode(StrEnum):
    # Defaults of the exception classes.
    SETUP_FAILED = "setup_failed"
    UNAVAILABLE = "unavailable"
    REFUSED = "refused"
    NOT_FOUND = "not_found"
    AMBIGUOUS_NAME = "ambiguous_name"
    PRECONDITION_FAILED = "precondition_failed"
    BAD_VALUE = "bad_value"
    INVALID_NAME = "invalid_name"
    STORE_FAILED = "store_failed"
    STORE_DAMAGED = "store_damaged"
    NO_ANSWER = "no_answer"
    SERVER_UNREACHABLE = "server_unreachable"
    WRONG_SITE_KEY = "wrong_site_key"
    DOOR_REVOKED = "door_revoked"
    REPLICA_DIVERGED = "replica_diverged"
    STORE_BUSY = "store_busy"
    DISK_FAILED = "disk_failed"
    # Specific causes.
    FACE_ALREADY_ENROLLED = "face_already_enrolled"
    DIFFERENT_PERSON = "different_person"
    AMBIGUOUS_DATE = "ambiguous_date"
    RETENTION_DATE_PASSED = "retention_date_passed"
    WRONG_ENCODING = "wrong_encoding"
    DOWNLOAD_FAILED = "download_failed"
    # Rows of a roster.
    INVALID_ROW = "invalid_row"
    NOT_ENROLLED = "not_enrolled"
    DATE_ORDER_REQUIRED = "date_order_required"
    LEAVER_DISABLED = "leaver_disabled"
    # HTTP errors.
    BAD_REQUEST = "bad_request"
    UNAUTHENTICATED = "unauthenticated"
    FORBIDDEN = "forbidden"
    REQUEST_TOO_LARGE = "request_too_large"
    RATE_LIMITED = "rate_limited"


class Fault(NamedTuple):
    """An error's code and text, as a value."""

    code: str  # an ErrorCode, or a newer daemon's code that this version does not define
    cause: str
    advice: str = ""  # for the command line; it starts with its separator, such as "; "

    @property
    def message(self) -> str:
        return self.cause + self.advice


class CodedError(Exception):
    """`str(error)` is `cause` followed by `advice`. `code` overrides the default of the class."""

    code: str

    def __init__(self, cause: object = "", *, code: str | None = None, advice: str = "") -> None:
        super().__init__(f"{cause}{advice}")
        self.cause, self.advice = str(cause), advice
        if code is not None:
            self.code = code

    @property
    def fault(self) -> Fault:
        return Fault(self.code, self.cause, self.advice)


class SetupError(CodedError):
    """The configuration or the stored state prevents the program from running."""

    code = ErrorCode.SETUP_FAILED
