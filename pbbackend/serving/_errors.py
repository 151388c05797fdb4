"""Why a request failed, in terms that belong to no wire protocol."""

import enum
import reprlib

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120
_brief.maxlist = 16


class ErrorCode(enum.IntEnum):
    """Up to CANCELLED, the names and numbers are Triton's. Each front end maps them to its protocol's statuses."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7
    DEADLINE_EXCEEDED = 8


class RequestError(Exception):
    """A request cannot be answered. The client is sent the message."""

    def __init__(self, message: str, code: ErrorCode = ErrorCode.INVALID_ARG) -> None:
        super().__init__(message)
        self.code = code


def brief(value: object) -> str:
    """The repr of something that a client sent, shortened for an error message."""
    return _brief.repr(value)
