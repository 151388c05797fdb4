"""One timer for many deadlines."""

import asyncio
import contextvars
import math
from collections.abc import Callable

from pbbackend._util.deadline import running_time

_LONGEST_S = 86400.0


class Alarm:
    """Calls `check` with the `running_time()`, by the earliest time that it was set for. It may be early.

    `check` must set it again for whatever is not yet due. So a deadline that was met needs no cancelling.
    """

    def __init__(self, check: Callable[[float], object]) -> None:
        self.at = math.inf
        self._check = check
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def set(self, when: float) -> None:
        if when < self.at:
            self.cancel()
            wait_s = min(when - running_time(), _LONGEST_S)
            self.at, self._timer = when, self._loop.call_later(wait_s, self._ring, context=contextvars.Context())

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.at, self._timer = math.inf, None

    def _ring(self) -> None:
        self.at, self._timer = math.inf, None
        self._check(running_time())
