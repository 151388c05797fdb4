"""The host's federation, on a thread of its own, which can be held between rounds, stopped and resumed."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import pbbackend as pb
from pbbackend.federation import Federation
from pbbackend.serving import LiveModel
from pbbackend.training import Callback
from soakbench import workload
from soakbench.plan import ROUNDS_A_SECOND, Plan

if TYPE_CHECKING:
    from pbbackend.training import Context


class Pace(Callback):
    """Holds the rounds to a timetable, which begins with the first `go`."""

    def __init__(self) -> None:
        self.go = threading.Event()
        self.is_held = threading.Event()
        self.has_begun = threading.Event()
        self._began_at: float | None = None

    def on_round_start(self, context: "Context") -> None:
        self.has_begun.set()
        if not self.go.is_set():
            self.is_held.set()
            self.go.wait()
        self._began_at = self._began_at or time.monotonic()
        time.sleep(max(self._began_at + context.round / ROUNDS_A_SECOND - time.monotonic(), 0))


class Training:
    def __init__(self, plan: Plan, hub: pb.LogHub, live: LiveModel, thread: ThreadPoolExecutor) -> None:
        """Starts the run, which waits before its first round until `release`."""
        self._plan, self._hub, self._live, self._thread = plan, hub, live, thread
        self._pace = Pace()
        self._start(resume=False)

    def _start(self, *, resume: bool) -> None:
        self._federation = Federation(
            workload.config(self._plan, disturbed=True),
            out=self._plan.folder / "run",
            hub=self._hub,
            resume=resume,
            model=workload.Net,
            client=workload.StatefulClient,
            callbacks=[self._live, self._pace],
        )
        self._running = self._thread.submit(self._run)

    def _run(self) -> None:
        try:
            self._federation.run()
        finally:
            self._plan.training_ended.touch()

    def _wait_for(self, event: threading.Event) -> None:
        """Or for the run's end. Raises what the run raised."""
        while not event.wait(0.02):
            if self._running.done():
                return self._running.result()

    def wait_until_begun(self) -> None:
        self._wait_for(self._pace.has_begun)

    def release(self) -> None:
        self._pace.go.set()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Inside the block, the run is between two rounds or has ended."""
        self._pace.is_held.clear()
        self._pace.go.clear()
        try:
            self._wait_for(self._pace.is_held)
            yield
        finally:
            self.release()

    def wait(self) -> None:
        self._running.result()

    def stop(self) -> None:
        self._federation.stop()
        self.release()
        self.wait()

    def resume(self) -> None:
        """Returns once the first round has begun."""
        self._plan.training_ended.unlink()
        self._pace.has_begun.clear()
        self._start(resume=True)
        self.wait_until_begun()
