"""Ensembles: a request runs as requests to other models, each as soon as its inputs are there."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from pbbackend._util.deadline import running_time
from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._messages import InferRequest, InferResponse, InferResult, Tensor
from pbbackend.serving._signature import Signature, TensorSpec, fits
from pbbackend.serving.scheduler.base import Scheduler
from pbbackend.serving.scheduler.ensemble_plan import FindModel, Plan, Step
from pbbackend.serving.scheduler.job import Job

_MARKS = "sequence_id", "sequence_start", "sequence_end"
_MAX_BACKLOG = 64  # Of a decoupled step's responses that the next step has not taken, before the first is slowed.


class EnsembleScheduler(Scheduler):
    """`on_step` is told of a job each time that it may have begun to wait for another step."""

    def __init__(
        self, plan: Plan, signature: Signature, find: FindModel, *, capacity: int, on_step: Callable[[Job], object]
    ) -> None:
        self.plan, self.signature, self.find, self.on_step = plan, signature, find, on_step
        self.capacity = capacity

    def submit(self, job: Job) -> None:
        job.place = run = _Run(self, job)
        try:
            run.start_steps()
        except RequestError:
            run.close()
            raise

    def withdraw(self, job: Job) -> None:
        job.place.close()

    def is_waiting(self, job: Job) -> bool:
        return False

    def on_paused(self, job: Job) -> None:
        if job.reply is not None:
            job.place.set_pace()

    def steps_of(self, job: Job) -> Sequence[Job]:
        return list(job.place.running.values())

    async def why_unready(self) -> str | None:
        try:
            models = [self.find(step.model_name, step.model_version) for step in self.plan.steps]
        except RequestError as error:
            return f"a step cannot run: {error}"
        reasons = await asyncio.gather(*(model.why_unready() for model in models))
        for step, reason in zip(self.plan.steps, reasons, strict=True):
            if reason is not None:
                return f"its step {step.model_name!r} is not ready: {reason}"
        return None


class _Value(NamedTuple):
    """One value of one of the ensemble's tensors."""

    tensor: Tensor | None  # None if the request or the response left it out.
    marks: Mapping[str, Any]  # The sequence parameters of that response, which replace the request's in later steps.


class _Run:
    """One request. After a decoupled step, a step runs once for each response, one at a time to keep their order."""

    def __init__(self, scheduler: EnsembleScheduler, job: Job) -> None:
        request, signature = job.request, scheduler.signature
        self.running: dict[Step, Job] = {}
        self._scheduler, self._job = scheduler, job
        self._outputs = {name: name for name in request.output_names or signature.outputs}
        is_all = len(self._outputs) == len(signature.outputs)
        self._steps = scheduler.plan.steps if is_all else scheduler.plan.steps_for(self._outputs)
        # For each step, and None for the ensemble's outputs: by the ensemble's name, the values it has yet to take.
        self._waiting: dict[Step | None, dict[str, deque[_Value]]] = {None: {name: deque() for name in self._outputs}}
        self._takers: defaultdict[str, list[deque[_Value]]] = defaultdict(list)
        for step in self._steps:
            self._waiting[step] = {name: deque() for name in step.input_map.values()}
        for queues in self._waiting.values():
            for name, queue in queues.items():
                self._takers[name].append(queue)
        self._offer(request.inputs, {name: name for name in signature.inputs}, {})

    def close(self) -> None:
        self._job.place = None  # A cycle would keep the tensors until the next collection.
        while self.running:
            self.running.popitem()[1].cancel()

    def _offer(self, tensors: Iterable[Tensor], names: Mapping[str, str], marks: Mapping[str, Any]) -> None:
        given = {tensor.name: tensor for tensor in tensors}
        for own_name, name in names.items():
            for queue in self._takers.get(name, ()):
                queue.append(_Value(given.get(own_name), marks))

    def _take(
        self, taker: Step | None, names: Mapping[str, str], specs: Mapping[str, TensorSpec]
    ) -> tuple[list[Tensor], Mapping[str, Any]]:
        taken = {name: queue.popleft() for name, queue in self._waiting[taker].items()}
        tensors = {own_name: taken[name].tensor for own_name, name in names.items()}
        present = [_as(name, tensor, specs.get(name)) for name, tensor in tensors.items() if tensor is not None]
        return present, next((value.marks for value in taken.values() if value.marks), {})

    def start_steps(self) -> None:
        """Raises RequestError if a model refuses its step."""
        request = self._job.request
        for step in self._steps:
            if step in self.running or not all(self._waiting[step].values()):
                continue
            try:
                model = self._scheduler.find(step.model_name, step.model_version)
                if model.is_decoupled and not self._scheduler.plan.is_decoupled:
                    raise RequestError("it has become decoupled: load the ensemble again", ErrorCode.UNAVAILABLE)
                inputs, marks = self._take(step, step.input_map, model.signature.inputs)
                own = InferRequest(inputs, list(step.output_map), request.id, {**request.parameters, **marks})
                job = self.running[step] = model.submit(own, partial(self._on_reply, step, marks))
            except RequestError as error:
                raise self._in_step(step, error) from None
            job.parent = self._job

    def _on_reply(self, step: Step, marks: Mapping[str, Any], result: InferResult | None, is_final: bool) -> None:
        job = self._job
        if is_final:
            del self.running[step]
        try:
            if isinstance(result, RequestError):
                raise self._in_step(step, result)
            if result is not None:
                if own := {key: result.parameters[key] for key in _MARKS if key in result.parameters}:
                    marks = {**marks, "sequence_start": False, "sequence_end": False, **own}
                self._offer(result.outputs, step.output_map, marks)
            self.start_steps()
        except RequestError as error:
            job.fail(RequestError(str(error), error.code))  # A copy has no traceback to keep tensors alive.
            return
        outputs, is_decoupled = self._waiting[None].values(), self._scheduler.plan.is_decoupled
        while is_decoupled and outputs and all(outputs) and job.reply is not None:
            job.answer(self._response(), False)
        if self.running:
            self.set_pace()
            self._scheduler.on_step(job)
        elif job.reply is not None:
            job.table.statistics.add_execution(job.rows, 1, 0.0, 0.0, running_time() - job.queued_at, 0.0)
            self.close()
            job.answer(None if is_decoupled else self._response(), True)

    def _response(self) -> InferResponse:
        return InferResponse(self._take(None, self._outputs, self._scheduler.signature.outputs)[0])

    def set_pace(self) -> None:
        if not self._scheduler.plan.is_decoupled:
            return
        for step, job in self.running.items():
            # A later step of the same model may need the very instance that would be held up.
            takers = (self._waiting[later] for later in self.running if later.model_name != step.model_name)
            backlogs = (len(queues.get(name, ())) for queues in takers for name in step.output_map.values())
            must_wait = self._job.is_paused or max(backlogs, default=0) > _MAX_BACKLOG
            if must_wait != job.is_paused:
                (job.pause if must_wait else job.resume)()

    def _in_step(self, step: Step, error: RequestError) -> RequestError:
        return RequestError(f"in {self._job.table.title}, the step {step.model_name!r} failed: {error}", error.code)


def _as(name: str, tensor: Tensor, spec: TensorSpec | None) -> Tensor:
    """Between a model that takes batches and one that does not, a batch of one gains or loses its first dimension."""
    shape = tensor.shape
    if spec is not None and not fits(shape, spec.shape):
        choices = [[1, *shape], *([shape[1:]] if shape[0] == 1 else [])]
        shape = next((choice for choice in choices if fits(choice, spec.shape)), shape)
    return Tensor(name, tensor.datatype, shape, tensor.data)
