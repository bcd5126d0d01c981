"""Builds the JSON body of a REST error response."""

from rangegate.common.errors import ErrorCode, Fault

_CODES_BY_STATUS = {
    401: ErrorCode.UNAUTHENTICATED,
    403: ErrorCode.FORBIDDEN,
    404: ErrorCode.NOT_FOUND,
    413: ErrorCode.REQUEST_TOO_LARGE,
    422: ErrorCode.BAD_VALUE,
    429: ErrorCode.RATE_LIMITED,
}


def build_error_body(fault: Fault) -> dict[str, str]:
    """Build the body for `fault`, replacing lone surrogates with `?`.

    `cause` is `detail` without the command-line advice.
    """
    body = {"detail": fault.message, "code": fault.code, "cause": fault.cause}
    return {key: text.encode(errors="replace").decode() for key, text in body.items()}


def build_status_body(status: int, detail: str) -> dict[str, str]:
    """Build the body of an error that has no code of its own, from its HTTP `status`."""
    return build_error_body(Fault(_CODES_BY_STATUS.get(status, ErrorCode.BAD_REQUEST), detail))
