"""Flushing a hub from another process. Requests are counted in the control, and one flush answers all before it."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

from pbbackend._core import native
from pbbackend._util.deadline import Deadline
from pbbackend.errors import IpcError
from pbbackend.log._control import Control
from pbbackend.log._results import Flushed

POLL_S = 0.002

_FIRST_POLL_S = 0.0001


def _packed(flushed: Flushed) -> int:
    return sum(flushed.unwritten.values()) << 1 | flushed.timed_out


def _unpacked(outcome: int) -> Flushed:
    return Flushed({"the hub's sinks": outcome >> 1} if outcome >> 1 else {}, timed_out=bool(outcome & 1))


def flush_remotely(control: Control, deadline: Deadline) -> Flushed:
    """As `LogHub.flush`, but `unwritten` has one sum for all sinks. A hub that dies first counts as timed out."""
    number, poll_s = control.native.ask_flush(), _FIRST_POLL_S
    while True:
        is_gone = not control.has_owner()  # Read first, so that the hub's last answer is seen.
        _, answered, outcome = control.native.flushes()
        if answered >= number:
            return _unpacked(outcome)
        if is_gone and control.native.is_closed():
            with contextlib.suppress(IpcError):
                if (renewed := Control.open(control.name)).is_live():  # Its name had been removed.
                    return flush_remotely(renewed, deadline)
                return Flushed(timed_out=True)  # It has left its records for recovery.
            return Flushed()
        if is_gone or deadline.passed:
            return Flushed(timed_out=True)
        time.sleep(poll_s)
        poll_s = min(2 * poll_s, POLL_S)


class RemoteFlushes:
    """The hub's side. A thread, started at the first request, waits for the sinks, which the hub's own must not."""

    def __init__(self, flush: Callable[[], Flushed]) -> None:
        self._flush = flush
        self._requests: queue.SimpleQueue[native.Control | None] = queue.SimpleQueue()
        self._taken: tuple[native.Control, int] | None = None
        self._thread: threading.Thread | None = None

    def take_requests(self, control: native.Control) -> None:
        """For the hub's thread. Returns at once."""
        asked, answered, _ = control.flushes()
        if asked == answered or self._taken == (control, asked):
            return
        self._taken = control, asked
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="pbbackend-flush", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # No thread can be started.
                control.answer_flushes(asked, _packed(Flushed(timed_out=True)))
                return
            self._thread = thread
        self._requests.put(control)

    def _run(self) -> None:
        while (control := self._requests.get()) is not None:
            asked, answered, _ = control.flushes()
            if asked != answered:
                control.answer_flushes(asked, _packed(self._flush()))

    def stop(self) -> None:
        self._taken = None
        self._requests.put(None)

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()
