"""One stub of a model, from when it is ready until it has died: the batch that it runs, and the jobs that it holds."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pbbackend._util.deadline import running_time
from pbbackend.errors import Error, StubDied, StubError
from pbbackend.pool.managed import NotStarted, Stub
from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._messages import InferRequest, unpack_result
from pbbackend.serving._stub_calls import cause_of
from pbbackend.serving.scheduler.job import Job

if TYPE_CHECKING:
    from pbbackend.serving.scheduler.instances import Instances

_NO_REQUEST = InferRequest([])


class Instance:
    """It makes one call at a time. A job can outlast its call, since a model may respond from another thread."""

    def __init__(self, stub: Stub, owner: Instances) -> None:
        self.stub = stub
        self.index = int(stub.name.rpartition("-")[2])
        self.title = owner.title
        self.is_free = True
        self.method = ""  # Of the call that it is in.
        self.due_at = math.inf  # When it is killed, unless its call has ended.
        self.batch: Sequence[Job] = ()  # Those in `execute`.
        self.blocked_on: list[Job] = []  # The jobs of other models without which that call cannot end.
        self._owner = owner
        self._jobs: dict[int, Job] = {}
        self._cancelled: set[int] = set()  # The ids that the stub has been told of.
        self._log_settings: dict[str, Any] | None = None  # As the stub has them.
        self._started_at = 0.0
        self._unstarted: Sequence[Job] = ()
        self._is_dead = False

    def execute(self, batch: Sequence[Job], extra_inputs: Sequence[list[list[Any]]] = ()) -> None:
        """It must be free. `extra_inputs` has, for each job, packed tensors to go with the request's own."""
        jobs = self._jobs
        entries: list[list[Any]] = []
        for job in batch:
            job.instance, jobs[job.id] = self, job
            entries.append([job.id, job.flags, job.sequence_id, job.timeout_us, *job.request.pack()])
        if extra_inputs:
            for entry, tensors in zip(entries, extra_inputs, strict=True):
                entry[4] += tensors
        settings = None
        if self._log_settings != self._owner.log_settings:
            settings = self._log_settings = dict(self._owner.log_settings)
        self.batch = batch
        self._begin("execute", [entries, settings], self._on_executed)

    def ask_is_ready(self) -> asyncio.Future[bool | str]:
        """It must be free. The future gets the model's answer, or why there is none."""
        future: asyncio.Future[bool | str] = asyncio.get_running_loop().create_future()

        def on_done(is_ready: bool, error: BaseException | None) -> None:
            future.set_result(is_ready if error is None else _describe(error))
            self._end_call(error)

        self._begin("is_ready", [], on_done)
        return future

    def _begin(self, method: str, args: list[Any], on_done: Callable[[Any, BaseException | None], None]) -> None:
        owner = self._owner
        self.is_free, self.method = False, method
        self._started_at = now = running_time()
        self.due_at = now + owner.timeout_s
        if self.due_at < owner.alarm.at:
            owner.alarm.set(self.due_at)
        try:
            owner.log_context.run(owner.pool.begin_on_loop, method, args, on_done, stub=self.stub)
        except Error as error:
            asyncio.get_running_loop().call_soon(on_done, None, error)

    def _on_executed(self, outcome: list[Any], error: BaseException | None) -> None:
        """A result is packed, or True for a request to be run again, or None for one left to its response sender."""
        batch, scheduler = self.batch, self._owner.scheduler
        if error is not None:
            self._on_failed(batch, error)
            return
        results, input_s, infer_s = outcome
        started_at, rows, computed, queue_s = self._started_at, 0, 0, 0.0
        output_s = max(running_time() - started_at - input_s - infer_s, 0.0)
        answers = []
        for job, packed in zip(batch, results, strict=True):
            rows += job.rows
            if packed is True:
                scheduler.on_rescheduled(job)
            elif packed is None:
                job.request = _NO_REQUEST  # A stream may last for long, and its inputs are not needed again.
            else:
                self.release(job)
                answers.append((job, result := unpack_result(packed)))
                if type(result) is RequestError:
                    continue
            computed += job.rows > 0
            queue_s += (started_at - job.queued_at) * (job.rows > 0)
        self._owner.statistics.add_execution(rows, computed, queue_s, input_s, infer_s, output_s)
        self._end_call(None)  # First, so that the stub works on the next batch while these responses are written.
        for job, result in answers:
            scheduler.on_result(job, result, True)

    def _on_failed(self, batch: Sequence[Job], error: BaseException) -> None:
        if isinstance(error, NotStarted):
            self._unstarted = batch
        elif not isinstance(error, StubDied):  # A dead stub's jobs fail once its last responses have been read.
            self._log_settings = None
            code = ErrorCode.INTERNAL if isinstance(error, StubError) else ErrorCode.UNAVAILABLE
            for job in batch:
                self.release(job)
                job.fail(RequestError(f"{self.title} failed: {_describe(error)}", code))
        self._end_call(error)

    def _end_call(self, error: BaseException | None) -> None:
        self.method, self.batch, self.due_at = "", (), math.inf
        if self.blocked_on:
            self.blocked_on = []
        if not self._is_dead and not isinstance(error, StubDied):
            self.is_free = True
            self._owner.scheduler.on_free(self)

    def on_death(self, death: StubDied) -> None:
        self.is_free, self._is_dead = False, True
        if self.method:  # It was called after the stub had gone. The replacement may be here before that call's error.
            self._unstarted, self.batch = self.batch, ()
        cause = f"{self.title} lost a stub, which is being replaced: {cause_of(death)}"
        error, scheduler = RequestError(cause, ErrorCode.UNAVAILABLE), self._owner.scheduler
        for job in self._unstarted:
            self.release(job)
        scheduler.on_lost(self, [job for job in self._unstarted if job.reply is not None], error)
        for job in list(self._jobs.values()):
            self.release(job)
            scheduler.on_result(job, error, True)

    # For what the stub sends outside the result of a call.

    def respond(self, job_id: int, packed: list[Any] | None, is_final: bool) -> None:
        if (job := self._jobs.get(job_id)) is not None:
            if job.reply is not None:
                self._note_progress(job)
            if is_final:
                self.release(job)
            self._owner.scheduler.on_result(job, unpack_result(packed), is_final)

    async def wait_for_room(self, job_id: int, sent_bytes: int) -> None:
        if (job := self._jobs.get(job_id)) is not None:
            if job in self.batch and job.reply is not None:
                self.due_at = max(self.due_at, job.due_at + self._owner.timeout_s)  # The client is slow, not the stub.
            await job.wait_for_room(sent_bytes)

    def _note_progress(self, job: Job) -> None:
        """`execute` may go on for as long as it keeps responding."""
        if job in self.batch:
            self.due_at = running_time() + self._owner.timeout_s

    def cancel(self, job: Job) -> None:
        if job.id not in self._cancelled:
            self._cancelled.add(job.id)
            self._owner.pool.tell(self.stub, "cancel", [job.id])

    def release(self, job: Job) -> None:
        """Nothing more is expected of the stub for this job."""
        job.instance = None
        self._jobs.pop(job.id, None)
        if self._cancelled and job.id in self._cancelled:
            self._cancelled.remove(job.id)
            self._owner.pool.tell(self.stub, "forget", [job.id])


def _describe(error: BaseException) -> str:
    return cause_of(error) if isinstance(error, StubError) else str(error)
