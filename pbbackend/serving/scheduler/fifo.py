"""The scheduler of a model whose config names none."""

from collections import OrderedDict
from collections.abc import Sequence

from pbbackend.serving._errors import RequestError
from pbbackend.serving.scheduler.base import InstanceScheduler, queue_is_full
from pbbackend.serving.scheduler.instance import Instance
from pbbackend.serving.scheduler.instances import Instances
from pbbackend.serving.scheduler.job import Job


class FifoScheduler(InstanceScheduler):
    """Each request runs alone, on the first instance that is free, in the order of arrival."""

    def __init__(self, instances: Instances, *, max_queue: int) -> None:
        self._instances = instances
        self._max_queue = max_queue
        self.capacity = max_queue + len(instances.slots)
        self._queue: OrderedDict[Job, None] = OrderedDict()  # Empty while an instance is free.

    @property
    def queued(self) -> int:
        return len(self._queue)

    def submit(self, job: Job) -> None:
        if not self._queue and (instance := self._instances.free_instance()) is not None:
            instance.execute([job])
        elif len(self._queue) < self._max_queue:
            self._queue[job] = None
        else:
            raise queue_is_full(job.table.title, f"max_queue={self._max_queue}")

    def withdraw(self, job: Job) -> None:
        self._queue.pop(job, None)

    def candidates_for(self, job: Job) -> Sequence[Instance | None]:
        return self._instances.slots

    def on_free(self, instance: Instance) -> None:
        if self._queue:
            instance.execute([self._queue.popitem(last=False)[0]])

    def on_lost(self, instance: Instance, unstarted: Sequence[Job], error: RequestError) -> None:
        for job in unstarted:
            self._queue[job] = None
            self._queue.move_to_end(job, last=False)
            if (other := self._instances.free_instance()) is not None:
                self.on_free(other)
