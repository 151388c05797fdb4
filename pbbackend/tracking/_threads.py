"""Threads that keep receivers up to date while a hub is open. Nothing that writes a point ever waits for them."""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from pbbackend._util.deadline import Deadline
from pbbackend.log.reader import is_being_written
from pbbackend.tracking._cursor import cursors_folder
from pbbackend.tracking._delivery import Abandoned, Delivery, describe
from pbbackend.tracking._lines import RunState
from pbbackend.tracking._receiver import Receiver

_FILE_POLL_S = 0.5
_MAX_BACKOFF_S = 30.0
_WAIT_POLL_S = 0.01


class ReceiverThread:
    """Makes passes over a metrics file, each of which sends one receiver what is new.

    For a replay, which makes one pass, `replayed` is the run's state.
    """

    def __init__(
        self, path: Path, receiver: Receiver, report: Callable[[str], None], *, replayed: RunState | None = None
    ) -> None:
        self.receiver = receiver
        self._path = path
        self._report = report
        self._delivery = Delivery(path, receiver, report, replayed=replayed)
        self._outage = threading.Lock()  # Locked during an outage. The thread that locks it reports the outage.
        self._wake = threading.Event()
        self._passes_requested = self._requests_served = 0
        self._is_ending = replayed is not None
        self._thread = threading.Thread(target=self._run, name=f"pbbackend-{type(receiver).__name__}", daemon=True)
        self._thread.start()

    def request_pass(self, *, is_last: bool = False) -> None:
        self._is_ending |= is_last
        self._passes_requested += 1
        self._wake.set()

    def wait_for_pass(self, deadline: Deadline) -> None:
        """Waits until a pass that began after `request_pass` has ended, or the tracker has timed out."""
        self._wait_until_served(self._passes_requested, deadline)

    def _wait_until_served(self, requests: float, deadline: Deadline) -> None:
        while self._requests_served < requests and self._thread.is_alive():
            if deadline.passed or self.check_timeout():
                return
            self._thread.join(min(_WAIT_POLL_S, deadline.left_s))

    def join(self, deadline: Deadline) -> int | None:
        """Waits for the last pass, or abandons it. Returns how many points were sent, or None if some were not."""
        self._wait_until_served(math.inf, deadline)
        if self._thread.is_alive():
            self._delivery.abandon()
            self._report_outage("was still behind when the hub closed")
        return None if self._outage.locked() else self._delivery.sent

    def check_timeout(self) -> bool:
        """Whether the current request has taken longer than the receiver allows. Reports it if so."""
        if has_timed_out := self._delivery.has_timed_out():
            self._report_outage(f"has had no answer for {self.receiver._timeout_s:.3g} s")
        return has_timed_out

    def _report_outage(self, what: str) -> None:
        if self._outage.acquire(blocking=False):
            self._report(
                f"{self.receiver!r} {what}. Its points wait in {self._path}, and `pbbackend replay` sends them"
            )

    def _run(self) -> None:
        with contextlib.suppress(Abandoned):
            is_complete = False
            try:
                is_complete = self._make_passes()
            finally:
                try:
                    self._delivery.close(is_complete=is_complete)
                except Exception as error:
                    self._report_outage(f"failed to finish: {describe(error)}")

    def _make_passes(self) -> bool:
        """Returns whether the last pass sent everything."""
        pause_s = _FILE_POLL_S
        while True:
            self._wake.clear()
            requests, is_last = self._passes_requested, self._is_ending
            is_complete = self._send_new_points()
            self._requests_served = requests
            if is_last:
                return is_complete
            pause_s = _FILE_POLL_S if is_complete else min(pause_s * 2, _MAX_BACKOFF_S)
            self._wake.wait(pause_s)

    def _send_new_points(self) -> bool:
        try:
            while self._delivery.send_batch():
                pass
        except Exception as error:
            self._report_outage(f"failed: {describe(error)}")
            return False
        if self._outage.locked():
            self._outage.release()
        return True


class ReceiverThreads:
    """A thread for each receiver, and one that notices when any of them hangs."""

    def __init__(self, path: Path, receivers: Sequence[Receiver], report: Callable[[str], None]) -> None:
        self._open_marker = _open_marker(path)
        if not all(receiver._is_local for receiver in receivers):
            with contextlib.suppress(OSError):  # Each receiver reports that it cannot save its cursor there.
                self._open_marker.parent.mkdir(exist_ok=True)
                self._open_marker.touch()
        self._threads = [ReceiverThread(path, receiver, report) for receiver in receivers]
        self._closed = threading.Event()
        self._watchdog = threading.Thread(target=self._check_timeouts, name="pbbackend-receivers", daemon=True)
        self._watchdog.start()

    def _check_timeouts(self) -> None:
        while not self._closed.wait(_FILE_POLL_S):
            for thread in self._threads:
                thread.check_timeout()

    def flush(self, deadline: Deadline, *, closing: bool) -> None:
        awaited = [thread for thread in self._threads if closing or thread.receiver._is_local]
        for thread in awaited:
            thread.request_pass()
        for thread in awaited:
            thread.wait_for_pass(deadline)

    def close(self, deadline: Deadline) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._open_marker.unlink()
        for thread in self._threads:
            thread.request_pass(is_last=True)
        for thread in self._threads:
            thread.join(deadline)
        self._watchdog.join(deadline.left_s)


def _open_marker(metrics: Path) -> Path:
    """A file that a hub removes when it closes, so that a replay can tell that it was killed."""
    return cursors_folder(metrics) / "open"


def replay(
    path: Path, receivers: Sequence[Receiver], report: Callable[[str], None], *, state: RunState | None = None
) -> list[int | None]:
    """Makes one pass for each receiver. Returns how many points each was sent, or None for one that failed.

    `state` is the run's, if the caller knows it. An end line in the file counts for more.
    """
    if state is None and is_being_written(path):
        state = RunState.RUNNING
    elif state is None:
        state = RunState.KILLED if _open_marker(path).exists() else RunState.FINISHED
    threads = [ReceiverThread(path, receiver, report, replayed=state) for receiver in receivers]
    return [thread.join(Deadline(None)) for thread in threads]
