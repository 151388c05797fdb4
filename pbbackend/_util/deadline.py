"""Timeouts that leave out the time in which this process was suspended: by SIGSTOP, Ctrl-Z or a frozen cgroup.

The kernel does not tell a process for how long it was suspended. So a thread that waits reads the clock every
`POLL_S`, and a much longer gap between two readings is taken for a suspension. Wait in one of two ways:

    deadline.wait(event.wait)

    with watching():  # For a loop with timers of its own, and only while one is set.
        while timers:
            handle(selector.select(min(timers[0] - running_time(), POLL_S)))

While no thread waits like that, nothing runs, and all time counts.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from pbbackend.errors import BadValue

POLL_S = 0.1
_LONGEST_GAP_S = 0.3  # This much of any gap counts, so an overloaded machine can slow the clock but not stop it.
_ENDLESS_WAIT_S = 86400.0  # Every kind of wait accepts it.

_Result = TypeVar("_Result")

_watchers: set[object] = set()
_reading = (time.monotonic(), 0.0)  # When the clock was last read, and the seconds left out until then.
os.register_at_fork(after_in_child=_watchers.clear)


def running_time() -> float:
    """Seconds on a monotonic clock, less the suspensions that a waiting thread saw. Only for use in this process."""
    global _reading
    while True:
        read_at, suspended_s = previous = _reading
        now = time.monotonic()
        if _watchers and now - read_at > _LONGEST_GAP_S:
            suspended_s += now - read_at - _LONGEST_GAP_S
        if _reading is previous:  # In place of a lock, on which a signal handler could wait for its own thread.
            _reading = now, suspended_s
            return now - suspended_s


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Suspensions inside the block are left out. The caller must call `running_time` every `POLL_S` meanwhile."""
    watcher = object()
    running_time()
    try:
        _watchers.add(watcher)
        yield
        running_time()
    finally:
        _watchers.discard(watcher)


class Deadline:
    """A timeout that several waits share."""

    def __init__(self, timeout_s: float | None) -> None:
        self._end = math.inf if timeout_s is None else running_time() + timeout_s
        if math.isnan(self._end):  # It would never pass, and yet no wait would sleep.
            raise BadValue("a timeout must be a number of seconds or None, not NaN")

    @property
    def left_s(self) -> float:
        """Never negative, and never more than a wait in `threading` accepts."""
        return min(max(self._end - running_time(), 0.0), threading.TIMEOUT_MAX)

    @property
    def passed(self) -> bool:
        return running_time() >= self._end

    def wait(self, attempt: Callable[[float], _Result]) -> _Result:
        """Calls `attempt(seconds)` until its result is true or the deadline has passed, and returns the last result.

        It is called at least once, and must block for no longer than it is told.
        """
        if self._end == math.inf:
            while not (result := attempt(_ENDLESS_WAIT_S)):
                pass
            return result
        watcher = object()
        running_time()
        try:  # Not `watching`: Ctrl-C can keep a context manager's exit from running.
            _watchers.add(watcher)
            while True:
                result = attempt(min(self.left_s, POLL_S))
                if self.passed or result:
                    return result
        finally:
            _watchers.discard(watcher)

    def join(self, thread: threading.Thread) -> bool:
        """Returns whether the thread has ended."""

        def has_ended(wait_s: float) -> bool:
            thread.join(wait_s)
            return not thread.is_alive()

        return self.wait(has_ended)
