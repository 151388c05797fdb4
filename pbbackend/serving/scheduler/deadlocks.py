"""Finds calls between models that can never be answered, since each instance that could run one waits for another."""

import asyncio
from collections.abc import Collection

from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving.scheduler.instance import Instance
from pbbackend.serving.scheduler.job import Job


class Deadlocks:
    """A deadlock begins when a job begins to wait, so checking then finds all. That job fails, and the rest go on."""

    def __init__(self) -> None:
        self._callers: dict[Job, Instance] = {}

    def add(self, job: Job, caller: Instance) -> None:
        """The caller's `execute` cannot return until the job has ended."""
        self._callers[job] = caller
        caller.blocked_on.append(job)
        self.check(job)

    def remove(self, job: Job) -> None:
        if (caller := self._callers.pop(job, None)) is not None and job in caller.blocked_on:
            caller.blocked_on.remove(job)

    def check(self, job: Job) -> None:
        """For a job that has just begun to wait, itself or through a step."""
        while job.parent is not None:
            job = job.parent
        if job not in self._callers or job not in self._callers[job].blocked_on:
            return
        stuck = set(self._callers.values())
        while not _can_go_on(job, stuck):
            free = {instance for instance in stuck if all(_can_go_on(each, stuck) for each in instance.blocked_on)}
            if not free:
                self._break(job)
                return
            stuck -= free

    def _break(self, job: Job) -> None:
        message = (
            f"a call from {self._callers[job].title} to {job.table.title} would deadlock: every instance that could "
            "run it is itself waiting for a call. Give the models more instances, or remove the loop"
        )
        if job.table.scheduler.answered_before(job):
            message += ". With preserve_ordering, a call also waits for the model's earlier requests"
        self.remove(job)
        asyncio.get_running_loop().call_soon(job.fail, RequestError(message, ErrorCode.UNAVAILABLE))


def _can_go_on(job: Job, stuck: Collection[Instance]) -> bool:
    if job.reply is None:
        return True
    scheduler = job.table.scheduler
    if steps := scheduler.steps_of(job):
        return all(_can_go_on(step, stuck) for step in steps)
    if any(_is_held(earlier, stuck) for earlier in scheduler.answered_before(job)):
        return False
    if scheduler.is_waiting(job):
        return any(instance not in stuck for instance in scheduler.candidates_for(job))
    return not _is_held(job, stuck)


def _is_held(job: Job, stuck: Collection[Instance]) -> bool:
    return job.instance is not None and job.instance in stuck and job in job.instance.batch
