"""Failures that an operator can act on. Each message says what is wrong and what to do.

Programs read an error's `code`, and never its message.
"""

from rangegate.common.errors import CodedError, ErrorCode
from rangegate.common.errors import SetupError as SetupError  # documented as part of this module


class UnavailableError(SetupError):
    """A port, address or disk is busy or not up yet, so a later start may succeed."""

    code = ErrorCode.UNAVAILABLE


class RefusedError(CodedError):
    """A request was rejected, and nothing was changed."""

    code = ErrorCode.REFUSED


class NotFoundError(RefusedError):
    """There is no such person, group, operator or recording."""

    code = ErrorCode.NOT_FOUND


class AmbiguousNameError(RefusedError):
    """Several people match a name. The message lists their ids."""

    code = ErrorCode.AMBIGUOUS_NAME


class PreconditionFailedError(RefusedError):
    """A conditional change was based on a version that is no longer current."""

    code = ErrorCode.PRECONDITION_FAILED


class ValidationError(RefusedError):
    """An input value, such as a date, is invalid."""

    code = ErrorCode.BAD_VALUE


class InvalidNameError(ValidationError):
    """A name is empty or too long, or contains forbidden characters."""

    code = ErrorCode.INVALID_NAME


class StoreError(CodedError):
    """The database could not be read or written."""

    code = ErrorCode.STORE_FAILED


class DataCorruptionError(StoreError):
    """Stored data is corrupt, as opposed to busy, full, newer or under another key."""

    code = ErrorCode.STORE_DAMAGED
