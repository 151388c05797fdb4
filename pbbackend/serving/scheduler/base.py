"""What a model, and its instances, ask of a scheduler."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._messages import InferRequest, InferResult
from pbbackend.serving.scheduler.job import Job

if TYPE_CHECKING:
    from pbbackend.serving.scheduler.instance import Instance


class Scheduler(abc.ABC):
    """Each model has one. `submit` and `withdraw` call no job's reply, so a front end is never entered twice."""

    capacity: int  # The most requests that can be waiting or in `execute`.

    @property
    def queued(self) -> int:
        """How many jobs are waiting."""
        return 0

    @abc.abstractmethod
    def submit(self, job: Job) -> None:
        """Takes a job whose request fits the model's signature, or raises RequestError."""

    @abc.abstractmethod
    def withdraw(self, job: Job) -> None:
        """The job has ended early. If it is waiting, it must not run."""

    def is_waiting(self, job: Job) -> bool:
        return job.instance is None

    def on_paused(self, job: Job) -> None:  # noqa: B027
        """The job's `is_paused` may have changed."""

    def steps_of(self, job: Job) -> Sequence[Job]:
        """The jobs of other models that it is waiting for."""
        return ()

    def answered_before(self, job: Job) -> Sequence[Job]:
        """The jobs that must end before its responses are passed on."""
        return ()

    def candidates_for(self, job: Job) -> Sequence[Instance | None]:
        """The instances that could run a waiting job. None stands for one that is restarting."""
        return [None]

    def continues(self, request: InferRequest) -> bool:
        """Whether the request needs state that this model's instances hold."""
        return False

    def give_up(self, request: InferRequest) -> None:  # noqa: B027
        """The model that has replaced this one takes the request, so any state for its sequence here is stale."""

    def holds_state(self) -> bool:
        return False


class InstanceScheduler(Scheduler):
    """One whose model has instances of its own."""

    @abc.abstractmethod
    def on_free(self, instance: Instance) -> None:
        """The instance has started, or has finished a call."""

    @abc.abstractmethod
    def on_lost(self, instance: Instance, unstarted: Sequence[Job], error: RequestError) -> None:
        """Its stub has died, before it began `unstarted`. The other jobs that it held fail after this call."""

    def on_result(self, job: Job, result: InferResult | None, is_final: bool) -> None:
        job.answer(result, is_final)

    def on_rescheduled(self, job: Job) -> None:
        """The model wants to be given the request again."""
        message = "released a request with RESCHEDULE, which needs sequence_batching { iterative_sequence: true }"
        job.fail(RequestError(f"{job.table.title} {message}"))
        job.leave_instance()


def queue_is_full(title: str, limit: str) -> RequestError:
    return RequestError(f"{title} cannot take the request: its queue is full, with {limit}", ErrorCode.UNAVAILABLE)
