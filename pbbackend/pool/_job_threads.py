"""Threads that are started when needed, and begin jobs in the order given.

Not a ThreadPoolExecutor: at exit that waits for every job, however stuck, before the pool can be closed.
"""

import contextlib
import math
import queue
import threading
from collections.abc import Callable

from pbbackend._util.deadline import Deadline


class JobThreads:
    """Without `max_threads`, no job waits for another."""

    def __init__(self, name: str, *, max_threads: float = math.inf) -> None:
        self._name = name
        self._max_threads = max_threads
        self._threads: list[threading.Thread] = []
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._is_closed = False
        self._unfinished = 0

    def add_thread(self) -> None:
        """Unless there are `max_threads` already. Raises RuntimeError if the system refuses."""
        with self._lock:
            if len(self._threads) < self._max_threads and not self._is_closed:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)

    def run(self, job: Callable[[], object]) -> None:
        """The job must not raise. After `close`, or if no thread can be started, it runs on the calling thread."""
        with self._lock:
            if len(self._threads) <= self._unfinished and len(self._threads) < self._max_threads:
                with contextlib.suppress(RuntimeError):
                    self.add_thread()
            if self._threads and not self._is_closed:
                self._unfinished += 1
                self._jobs.put(job)
                return
        job()

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
            del job  # Or an idle thread would keep its last call's arrays.
            with self._lock:
                self._unfinished -= 1
        self._jobs.put(None)

    def close(self, deadline: Deadline) -> None:
        """Waits for the jobs that it has."""
        with self._lock:
            self._is_closed = True
            self._jobs.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():  # A future's callback may close the pool.
                deadline.join(thread)
