"""Hands jobs from any thread to an asyncio loop, in order, and wakes the loop once for all that pile up."""

import contextvars
from collections import deque
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio


class LoopQueue:
    def __init__(self, loop: "asyncio.AbstractEventLoop") -> None:
        self.loop = loop
        self.is_scheduled = False  # `run_jobs` will run without another wake-up.
        self.has_run = True  # Whoever clears it can tell later whether the loop has been here since.
        self._jobs: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_new_task = False

    def put(self, job: Callable[..., object], *args: object) -> None:
        """It is dropped if the loop has closed."""
        self._jobs.append((job, args))
        if not self.is_scheduled:
            self.is_scheduled = True
            try:
                self._schedule()
            except BaseException:
                self._schedule()
                raise

    def _schedule(self) -> None:
        try:  # In a new context, or every job would see the `pb.context` of whoever came first.
            self.loop.call_soon_threadsafe(self.run_jobs, context=contextvars.Context())
        except RuntimeError:
            self.is_scheduled = False
            self._jobs.clear()

    def start_task(self, work: Coroutine[Any, Any, None], context: contextvars.Context) -> None:
        """For a job. The task takes its first step before the next job runs."""
        task = self.loop.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        self._has_new_task = True

    def run_jobs(self) -> None:
        """Runs only those that are there now, so that a busy thread cannot keep the loop from its other work."""
        jobs = self._jobs
        self.has_run, self._has_new_task = True, False
        try:
            for _ in range(len(jobs)):
                job, args = jobs.popleft()
                job(*args)
                if self._has_new_task:
                    break
        finally:
            self.is_scheduled = False
            if jobs or self._has_new_task:
                self.is_scheduled = True
                self.loop.call_soon(self.run_jobs, context=contextvars.Context())
