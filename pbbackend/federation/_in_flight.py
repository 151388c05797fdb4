"""The tasks of an asynchronous run that have been handed out and have not ended. A few of the first are running."""

import contextlib
import heapq
from collections.abc import Iterator

from pbbackend.federation._assignments import Assigner, Completion, Work
from pbbackend.federation._tasks import ScheduledTask
from pbbackend.training.exchange import Weights


class InFlight:
    def __init__(self, assigner: Assigner) -> None:
        self.heap: list[ScheduledTask] = []
        self._assigner = assigner
        self._versions = assigner.model.versions
        self._running: dict[int, Work] = {}
        self._postponed: dict[int, Completion] = {}

    def add(self, task: ScheduledTask) -> None:
        if task.runs:
            self._versions.hold()
        heapq.heappush(self.heap, task)

    def take_first(self, *, at_most: int) -> ScheduledTask:
        """Starts that many of the first, as far as the window allows."""
        window = self._assigner.window
        for task in _first_of(self.heap, min(window, at_most)):
            is_new = task.number not in self._running and task.number not in self._postponed
            if task.runs and is_new and len(self._running) < window:
                self._start(task)
        return heapq.heappop(self.heap)

    def _start(self, task: ScheduledTask) -> None:
        self._versions.start(task.version)
        self._running[task.number] = Work(self._assigner, [task])

    @contextlib.contextmanager
    def complete(self, task: ScheduledTask) -> Iterator[Completion]:
        """Waits for a task that runs. Its update and its version are valid inside the block."""
        if task.number in self._postponed:
            self._versions.start(task.version)
            self._versions.shared(task.version)
            yield self._postponed.pop(task.number)
        else:
            if task.number not in self._running:
                self._start(task)
            yield from self._running.pop(task.number).completions()
        self._versions.release(task.version)

    def postpone(self, task: ScheduledTask, completion: Completion) -> None:
        """Inside `complete`: puts the task back, and keeps its completion in this process's own memory."""
        assert completion.update is not None
        self._versions.readers[task.version] += 1
        update = Weights(*(vector.clone() for vector in completion.update))
        self._postponed[task.number] = completion._replace(update=update)
        heapq.heappush(self.heap, task)


def _first_of(heap: list[ScheduledTask], count: int) -> Iterator[ScheduledTask]:
    """The smallest `count`, in order. Unlike `heapq.nsmallest`, it looks only at them and their children."""
    candidates = [(heap[0], 0)] if heap else []
    while candidates and (count := count - 1) >= 0:
        task, place = heapq.heappop(candidates)
        yield task
        for child in range(2 * place + 1, min(2 * place + 3, len(heap))):
            heapq.heappush(candidates, (heap[child], child))
