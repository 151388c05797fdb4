"""A timeout that several waits share."""

import math
import threading
import time

from pbbackend.errors import BadValue


class Deadline:
    def __init__(self, timeout_s: float | None) -> None:
        self._end = math.inf if timeout_s is None else time.monotonic() + timeout_s
        if math.isnan(self._end):  # It would never pass, and yet no wait would sleep.
            raise BadValue("a timeout must be a number of seconds or None, not NaN")

    @property
    def left_s(self) -> float:
        """Never negative, and never more than a wait in `threading` accepts."""
        return min(max(self._end - time.monotonic(), 0.0), threading.TIMEOUT_MAX)

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end
