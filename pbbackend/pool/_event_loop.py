"""A loop for one thread: it waits for descriptors, for jobs from other threads, and for the time of its next check."""

import contextlib
import math
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from pbbackend._util.deadline import POLL_S, running_time, watching

Job = Callable[[], object]

_ONCE = select.EPOLLIN | select.EPOLLONESHOT
_LONGEST_TIMER_S = 5.0  # While a timer is set the loop polls, so one that is not needed any more must run out soon.


class EventLoop:
    """Any thread may use `post`, `check_at` and `watch_again`, the last not during `close`. None of them waits."""

    def __init__(self) -> None:
        with contextlib.ExitStack() as undo:
            self._epoll = undo.enter_context(select.epoll())
            self._wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            undo.pop_all()
        self._on_readable: dict[int, Job] = {}
        self._jobs: deque[Job] = deque()
        self.next_check_at = 0.0  # Only the loop's thread changes it.
        self._thread = 0
        self._is_stopped = False
        self._closing = threading.RLock()  # Nothing else is locked under it, so even a `__del__` may post.
        self.watch(self._wake_fd, partial(os.eventfd_read, self._wake_fd))

    def watch(self, fd: int, on_readable: Job, *, once: bool = False) -> None:
        """With `once`, each call of `on_readable` after the first takes a `watch_again`."""
        self._epoll.register(fd, _ONCE if once else select.EPOLLIN)
        self._on_readable[fd] = on_readable

    def watch_again(self, fd: int) -> None:
        self._epoll.modify(fd, _ONCE)

    def unwatch(self, fd: int) -> None:
        """Does nothing if it is not watched."""
        if self._on_readable.pop(fd, None) is not None:
            self._epoll.unregister(fd)

    def post(self, job: Job) -> None:
        """Jobs run in order. One that is posted after `close` is dropped."""
        if not self._epoll.closed:
            self._jobs.append(job)
            if threading.get_ident() != self._thread:
                with self._closing:
                    if not self._epoll.closed:
                        os.eventfd_write(self._wake_fd, 1)

    def check_at(self, when: float) -> None:
        """Asks for a check at this `running_time()` or sooner. A check must ask again for what is not yet due."""
        if when < self.next_check_at:
            if threading.get_ident() == self._thread:
                self.next_check_at = min(when, running_time() + _LONGEST_TIMER_S)
            else:
                self.post(partial(self.check_at, when))

    def is_due(self, when: float, now: float) -> bool:
        """If it is not, asks for a check when it is."""
        if when > now:
            self.check_at(when)
        return when <= now

    def run(self, check: Callable[[float], object]) -> None:
        """Until `stop`. `check` gets a time from before the last poll, so a reply that came in time is never late."""
        self._thread = threading.get_ident()
        while not self._is_stopped:
            if self.next_check_at == math.inf:
                self._poll(-1)
                self.run_jobs()
                continue
            with watching():
                while self.next_check_at < math.inf and not self._is_stopped:
                    now = running_time()
                    wait_s = self.next_check_at - now
                    self._poll(POLL_S if wait_s > POLL_S else max(wait_s, 0))
                    if self.next_check_at <= now:
                        self.next_check_at = math.inf
                        check(now)
                    self.run_jobs()

    def _poll(self, wait_s: float) -> None:
        watched = self._on_readable
        for fd, _ in self._epoll.poll(0 if self._jobs else wait_s, 64):  # A `__del__` may have posted one just now.
            if fd in watched:  # An earlier event may have closed it.
                watched[fd]()

    def run_jobs(self) -> None:
        while self._jobs:
            self._jobs.popleft()()

    def stop(self) -> None:
        self._is_stopped = True

    def close(self) -> None:
        with self._closing:
            self._epoll.close()
        os.close(self._wake_fd)
        self._on_readable.clear()
        self._jobs.clear()
