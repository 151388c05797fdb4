"""One call, from when it is made until its stub is free again."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from pbbackend.errors import BadValue, Error, StubTimeout
from pbbackend.ipc import codec
from pbbackend.log.fields import current_fields
from pbbackend.pool._stub import Stub


class Call:
    """While it waits, the roster ends the wait: it sets `stub` or `refusal`, then calls `wake` with its lock held."""

    wake: Callable[[], None]
    stub: Stub | None = None
    refusal: Error | None = None
    thread = 0  # That is blocked in the call, if one is.
    ends_at = math.inf  # When its caller stops waiting.
    kill_at = math.inf  # When its stub has had the whole of `timeout_s`.
    is_unanswered = False  # The stub may be at work on it.

    def __init__(
        self, method: str, args: Sequence[object], kwargs: Mapping[str, object], timeout_s: float | None
    ) -> None:
        if timeout_s is not None:
            if not isinstance(timeout_s, int | float) or math.isnan(timeout_s):
                raise BadValue(f"timeout_s is {timeout_s!r}, but must be a number of seconds or None")
            self.ends_at = time.monotonic() + timeout_s
        self.method = method
        self.timeout_s = timeout_s
        self.fields = current_fields()
        self.request = codec.Packed([method, list(args), kwargs, self.fields])

    def never_started(self) -> StubTimeout:
        return StubTimeout(f"{self.method}() passed its deadline of {self.timeout_s:g} s before a stub could start it")
