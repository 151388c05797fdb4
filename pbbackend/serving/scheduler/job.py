"""A request from when a model accepts it until its last response, and the table of one model's jobs."""

from __future__ import annotations

import asyncio
import itertools
from typing import TYPE_CHECKING, Any

from pbbackend._util.deadline import running_time
from pbbackend.serving._errors import ErrorCode, RequestError, brief
from pbbackend.serving._messages import SEQUENCE_END, SEQUENCE_START, InferRequest, InferResult, Reply
from pbbackend.serving._statistics import Statistics
from pbbackend.serving.scheduler.alarm import Alarm

if TYPE_CHECKING:
    from pbbackend.serving.scheduler.base import Scheduler
    from pbbackend.serving.scheduler.instance import Instance

_MAX_SEQUENCE_ID_CHARACTERS = 128
# How far a model may run ahead of a client that has stopped reading. Its other requests may wait once it has to.
_SLACK_BYTES = 1 << 20

_next_id = itertools.count(1).__next__


class Job:
    """A front end keeps it to cancel the request, or to slow its responses. Raises RequestError for a bad parameter."""

    __slots__ = (
        "_resumed", "_unread_bytes", "due_at", "flags", "id", "instance", "is_paused", "parent", "place", "priority",
        "queued_at", "reply", "request", "rows", "sequence_id", "table", "timeout_us",
    )  # fmt: skip

    def __init__(self, request: InferRequest, reply: Reply | None, rows: int, table: JobTable) -> None:
        self.id = _next_id()
        self.request = request
        self.reply = reply  # None once it has ended.
        self.rows = rows
        self.table = table
        self.queued_at = now = running_time()
        self.due_at = now + table.timeout_s  # Each response of a decoupled model moves it on.
        self.instance: Instance | None = None  # The one that holds it, until that has given its last response.
        self.place: Any = None  # Its scheduler's note of where it is.
        self.parent: Job | None = None  # The ensemble's job that it is a step of.
        self.is_paused = False
        self._unread_bytes = 0
        self._resumed: asyncio.Event | None = None
        self.flags = self.priority = self.timeout_us = 0
        self.sequence_id: int | str = 0
        if request.parameters:
            self._read_parameters(request.parameters)

    def _read_parameters(self, parameters: dict[str, Any]) -> None:
        for key, flag in ("sequence_start", SEQUENCE_START), ("sequence_end", SEQUENCE_END):
            if not isinstance(value := parameters.get(key, False), bool):
                raise RequestError(f"the parameter {key!r} is {brief(value)}, but must be true or false")
            self.flags |= flag * value
        self.priority, self.timeout_us = _whole_number(parameters, "priority"), _whole_number(parameters, "timeout")
        if not isinstance(sequence_id := parameters.get("sequence_id"), str):
            self.sequence_id = _whole_number(parameters, "sequence_id")
        elif len(sequence_id) <= _MAX_SEQUENCE_ID_CHARACTERS:
            self.sequence_id = sequence_id
        else:
            raise RequestError(f"the parameter 'sequence_id' is longer than {_MAX_SEQUENCE_ID_CHARACTERS} characters")

    def cancel(self) -> None:
        """No reply follows. A waiting job never runs, and for a running one the model's `is_cancelled` turns true."""
        if self.reply is not None:
            self.end(has_failed=True)
            if self.instance is not None:
                self.instance.cancel(self)
            self.table.scheduler.withdraw(self)

    def pause(self) -> None:
        """The client is not reading. Until `resume`, the model's `send` soon blocks."""
        self.is_paused = True
        self.table.scheduler.on_paused(self)

    def resume(self) -> None:
        self.is_paused, self._unread_bytes = False, 0
        if self._resumed is not None:
            self._resumed.set()
        self.table.scheduler.on_paused(self)

    async def wait_for_room(self, sent_bytes: int) -> None:
        """`sent_bytes` is what the model has sent since it last asked."""
        if self.is_paused and self.reply is not None:
            self._unread_bytes += sent_bytes
            if self._unread_bytes > _SLACK_BYTES:
                self._resumed = self._resumed or asyncio.Event()
                self._resumed.clear()
                await self._resumed.wait()

    def answer(self, result: InferResult | None, is_final: bool) -> None:
        if (reply := self.reply) is not None:
            if is_final:
                self.end(has_failed=type(result) is RequestError)
            else:
                self.due_at = running_time() + self.table.timeout_s
            reply(result, is_final)

    def fail(self, error: RequestError) -> None:
        """Ends it wherever it is."""
        if (reply := self.reply) is not None:
            self.cancel()
            reply(error, True)

    def end(self, *, has_failed: bool) -> None:
        """Takes it out of its table, with no reply."""
        table, seconds = self.table, running_time() - self.queued_at
        self.reply = None
        del table.jobs[self.id]
        if has_failed:
            table.statistics.add_failure(seconds)
        else:
            table.statistics.add_success(self.rows, seconds)
        if self._resumed is not None:
            self._resumed.set()
        if table.is_watched and not table.jobs:
            table.changed.set()

    def leave_instance(self) -> None:
        """For one that was rescheduled and will not run again: its stub must let go of it."""
        if self.instance is not None:
            self.instance.cancel(self)
            self.instance.release(self)


def _whole_number(parameters: dict[str, Any], key: str) -> int:
    if type(value := parameters.get(key, 0)) is not int or not 0 <= value < 1 << 64:
        raise RequestError(f"the parameter {key!r} is {brief(value)}, but must be a whole number from 0 up")
    return value


class JobTable:
    """The jobs of one model that have not ended. It fails those that pass their deadline."""

    scheduler: Scheduler  # Set once the model has loaded.

    def __init__(self, title: str, timeout_s: float) -> None:
        self.title = title
        self.timeout_s = timeout_s
        self.jobs: dict[int, Job] = {}
        self.statistics = Statistics()
        self.changed = asyncio.Event()  # Set when a sequence ends, and if `is_watched`, when the last job does.
        self.is_watched = False
        self._alarm = Alarm(self._fail_overdue)

    def submit(self, job: Job) -> None:
        """Raises RequestError if the scheduler refuses it."""
        self.jobs[job.id] = job
        try:
            self.scheduler.submit(job)
        except RequestError:
            job.end(has_failed=True)
            raise
        if job.due_at < self._alarm.at:
            self._alarm.set(job.due_at)

    def close(self, error: RequestError) -> None:
        for job in list(self.jobs.values()):
            job.fail(error)
        self._alarm.cancel()

    def _fail_overdue(self, now: float) -> None:
        for job in [job for job in self.jobs.values() if job.due_at <= now]:
            if job.is_paused:
                code, what = ErrorCode.DEADLINE_EXCEEDED, "gave up on a client that read nothing"
            elif self.scheduler.is_waiting(job):
                code, what = ErrorCode.UNAVAILABLE, "is busy: no stub became free"
            else:
                code, what = ErrorCode.DEADLINE_EXCEEDED, "did not answer"
            job.fail(RequestError(f"{self.title} {what} in {self.timeout_s:g} s", code))
        if self.jobs:
            self._alarm.set(min(job.due_at for job in self.jobs.values()))
