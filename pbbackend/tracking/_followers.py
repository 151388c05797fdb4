"""Threads that keep receivers up to date while a hub is open. Nothing that writes a point ever waits for them."""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from pbbackend._util.deadline import Deadline
from pbbackend._util.text import safely
from pbbackend.errors import Error
from pbbackend.tracking._delivery import Abandoned, Delivery
from pbbackend.tracking._receiver import Receiver

_POLL_S = 0.5
_MAX_BACKOFF_S = 30.0
_GLANCE_S = 0.01


def _describe(error: BaseException) -> str:
    text = safely(str, error).strip().partition("\n")[0][:400]
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"


class Follower:
    def __init__(self, path: Path, receiver: Receiver, report: Callable[[str], None], *, once: bool = False) -> None:
        self.receiver = receiver
        self._path = path
        self._report = report
        self._delivery = Delivery(path, receiver, report)
        self._outage = threading.Lock()  # Taken by whichever thread notices an outage first, and so reports it.
        self._wake = threading.Event()
        self._asked = self._answered = 0
        self._is_ending = once
        self._thread = threading.Thread(target=self._run, name=f"pbbackend-{type(receiver).__name__}", daemon=True)
        self._thread.start()

    def ask(self, *, to_end: bool = False) -> None:
        self._is_ending |= to_end
        self._asked += 1
        self._wake.set()

    def wait(self, deadline: Deadline) -> None:
        """Until the receiver has tried all that was in the file at `ask`, or is silent for too long."""
        self._wait_for_answer(self._asked, deadline)

    def _wait_for_answer(self, asked: float, deadline: Deadline) -> None:
        while self._answered < asked and self._thread.is_alive() and not deadline.passed and not self.check_silence():
            self._thread.join(min(_GLANCE_S, deadline.left_s))

    def end(self, deadline: Deadline) -> int | None:
        """Waits for the last try. Returns how many points were sent, or None if the receiver is still short."""
        self._wait_for_answer(math.inf, deadline)
        if self._thread.is_alive():
            self._delivery.abandon()
            self._fail("was still behind when the hub closed")
        return None if self._outage.locked() else self._delivery.sent

    def check_silence(self) -> bool:
        if is_silent := self._delivery.is_silent():
            self._fail(f"has had no answer for {self.receiver._timeout_s:.3g} s")
        return is_silent

    def _fail(self, what: str) -> None:
        if self._outage.acquire(blocking=False):
            self._report(
                f"{self.receiver!r} {what}. Its points wait in {self._path}, and `pbbackend replay` sends them"
            )

    def _run(self) -> None:
        with contextlib.suppress(Abandoned):
            is_complete = False
            try:
                is_complete = self._follow()
            finally:
                try:
                    self._delivery.close(is_complete=is_complete)
                except Exception as error:
                    self._fail(f"failed to finish: {_describe(error)}")

    def _follow(self) -> bool:
        pause_s = _POLL_S
        while True:
            self._wake.clear()
            asked, is_last = self._asked, self._is_ending
            is_complete = self._catch_up()
            self._answered = asked
            if is_last:
                return is_complete
            pause_s = _POLL_S if is_complete else min(pause_s * 2, _MAX_BACKOFF_S)
            self._wake.wait(pause_s)

    def _catch_up(self) -> bool:
        try:
            while self._delivery.step():
                pass
        except Exception as error:
            self._fail(f"failed: {_describe(error)}")
            return False
        if self._outage.locked():
            self._outage.release()
        return True


class Followers:
    """A thread for each receiver, and one that notices when any of them hangs."""

    def __init__(self, path: Path, receivers: Sequence[Receiver], report: Callable[[str], None]) -> None:
        self._followers = [Follower(path, receiver, report) for receiver in receivers]
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="pbbackend-receivers", daemon=True)
        self._watcher.start()

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_S):
            for follower in self._followers:
                follower.check_silence()

    def flush(self, deadline: Deadline, *, closing: bool) -> None:
        awaited = [follower for follower in self._followers if closing or follower.receiver._is_local]
        for follower in awaited:
            follower.ask()
        for follower in awaited:
            follower.wait(deadline)

    def close(self, deadline: Deadline) -> None:
        self._closed.set()
        for follower in self._followers:
            follower.ask(to_end=True)
        for follower in self._followers:
            follower.end(deadline)
        self._watcher.join(deadline.left_s)


def replay(path: Path, receivers: Sequence[Receiver], report: Callable[[str], None]) -> list[int | None]:
    """Gives each receiver one try. Returns how many points each was sent, or None for one that failed."""
    followers = [Follower(path, receiver, report, once=True) for receiver in receivers]
    return [follower.end(Deadline(None)) for follower in followers]
