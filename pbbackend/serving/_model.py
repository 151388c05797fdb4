"""One version of one model, from when it begins to load until it is closed."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from pbbackend.errors import ConfigError
from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._messages import InferRequest, InferResponse, InferResult, Reply
from pbbackend.serving._signature import Signature
from pbbackend.serving._source import Config, Source
from pbbackend.serving._threads import in_thread
from pbbackend.serving.scheduler.base import InstanceScheduler
from pbbackend.serving.scheduler.dynamic import DynamicScheduler
from pbbackend.serving.scheduler.ensemble import EnsembleScheduler
from pbbackend.serving.scheduler.ensemble_plan import FindModel, Plan
from pbbackend.serving.scheduler.fifo import FifoScheduler
from pbbackend.serving.scheduler.instances import Instances, Shared
from pbbackend.serving.scheduler.job import Job, JobTable
from pbbackend.serving.scheduler.sequence import SequenceScheduler
from pbbackend.serving.triton.config import read_labels
from pbbackend.serving.triton.unsupported import without_effect


class ModelHealth(NamedTuple):
    ready: int  # Stubs that are idle or busy.
    queued: int  # Requests that wait for one.
    restarts: int


class Model:
    """Use it only on the server's event loop."""

    # These are set once it has loaded, since `auto_complete_config` can add to the config.
    config: Config
    signature: Signature
    is_decoupled: bool
    labels: dict[str, list[str]]  # By output, from its `label_filename`.
    capacity: int  # The most requests that can be waiting or in `execute`.

    def __init__(self, source: Source, shared: Shared) -> None:
        self.name, self.version = source.name, source.version
        self.platform = "ensemble" if source.is_ensemble else "python"
        self.instance_count = len(source.instance_args)
        self.jobs = JobTable(str(source), shared.limits.timeout_s)
        self.is_closed = False
        self._source, self._shared = source, shared
        self._instances = None if source.is_ensemble else Instances(source, self.jobs.statistics, shared)
        self._refusal: str | None = None  # Why it takes no more requests from clients.
        self._successor: Model | None = None
        self._predecessors: list[Model] = []  # Those that it has replaced, while they may hold sequences.

    def __str__(self) -> str:
        return self.jobs.title

    async def start(self, find: FindModel, on_step: Callable[[Job], object]) -> None:
        """Raises ConfigError if it cannot be served. The arguments are for an ensemble, whose steps must be loaded."""
        instances, source = self._instances, self._source
        try:
            self.config = config = source.config if instances is None else await instances.start()
            self.signature = Signature(config, takes_rows=source.takes_rows)
            self.labels = await in_thread(lambda: read_labels(source.folder, config))
            if instances is None:
                self._start_ensemble(find, on_step)
            else:
                self.is_decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
                self.jobs.scheduler = instances.scheduler = self._scheduler_for(instances)
        except ConfigError as error:
            raise ConfigError(f"{self} cannot be served: {error}") from error
        self.capacity = self.jobs.scheduler.capacity
        if ignored := without_effect(config):
            self._shared.log.warning("%s: no effect here: %s", self, ", ".join(ignored))
        stubs = f", on {self.instance_count} stub{'' if self.instance_count == 1 else 's'}"
        self._shared.log.info("%s is ready%s", str(self), "" if instances is None else stubs)

    def _scheduler_for(self, instances: Instances) -> InstanceScheduler:
        max_queue = self._shared.limits.max_queue
        if (section := self.config.get("sequence_batching")) is not None:
            return SequenceScheduler(section, self.signature, instances, max_queue=max_queue, changed=self.jobs.changed)
        if (section := self.config.get("dynamic_batching")) is not None:
            return DynamicScheduler(section, self.signature, instances, max_queue=max_queue)
        return FifoScheduler(instances, max_queue=max_queue)

    def _start_ensemble(self, find: FindModel, on_step: Callable[[Job], object]) -> None:
        plan = Plan(self.config, self.signature, find)
        self.is_decoupled, self.labels = plan.is_decoupled, plan.labels | self.labels
        self.config = self.config | {"model_transaction_policy": {"decoupled": plan.is_decoupled}}
        capacity = max(find(step.model_name, step.model_version).capacity for step in plan.steps)
        self.jobs.scheduler = EnsembleScheduler(plan, self.signature, find, capacity=capacity, on_step=on_step)

    def infer(self, request: InferRequest, reply: Reply) -> Job:
        """Raises RequestError if the request is refused. Otherwise `reply` is called later, and must not raise."""
        if self._successor is not None:
            return self._successor.infer(request, reply)
        if self._refusal is not None:
            raise RequestError(f"{self} cannot take the request: {self._refusal}", ErrorCode.UNAVAILABLE)
        return self.submit(request, reply)

    def infer_one(self, request: InferRequest) -> asyncio.Future[InferResponse]:
        """For a model that is not decoupled. Cancelling the future cancels the request."""
        future: asyncio.Future[InferResponse] = asyncio.get_running_loop().create_future()

        def reply(result: InferResult | None, is_final: bool) -> None:
            if future.cancelled():
                return
            if isinstance(result, RequestError):
                future.set_exception(RequestError(str(result), result.code))  # Other requests may share `result`.
            elif result is not None:
                future.set_result(result)

        if self.is_decoupled:
            raise RequestError(f"{self} is decoupled, so it needs a stream for its responses", ErrorCode.UNSUPPORTED)
        job = self.infer(request, reply)
        future.add_done_callback(lambda _: job.cancel())
        return future

    def submit(self, request: InferRequest, reply: Reply) -> Job:
        """Like `infer`, for ensembles and BLS, which go on while the server finishes its requests."""
        for model in self._predecessors:
            if model.jobs.scheduler.continues(request) and not self.jobs.scheduler.continues(request):
                return model.submit(request, reply)
            model.jobs.scheduler.give_up(request)
        if self.is_closed:
            raise RequestError(f"{self} cannot take the request: it is closed", ErrorCode.UNAVAILABLE)
        job = Job(request, reply, self.signature.check(request), self.jobs)
        self.jobs.submit(job)
        return job

    async def why_unready(self) -> str | None:
        """None if it is ready."""
        if self._refusal is not None:
            return self._refusal
        scheduler = self.jobs.scheduler
        if isinstance(scheduler, EnsembleScheduler):
            return await scheduler.why_unready()
        assert self._instances is not None
        return await self._instances.why_unready()

    async def is_ready(self) -> bool:
        return await self.why_unready() is None

    def health(self) -> ModelHealth:
        """Any thread may call it."""
        if self._instances is None:
            return ModelHealth(0, 0, 0)
        health = self._instances.pool.health()
        return ModelHealth(health.ready, self.jobs.scheduler.queued, sum(stub.restarts for stub in health.stubs))

    def hand_over(self, successor: "Model", *, with_sequences: bool) -> None:
        """Its requests go to `successor` from now on. With `with_sequences`, those of its open sequences come back.

        Each version has its own sequence ids, so only one may hand its sequences to a successor.
        """
        self._successor = successor
        if with_sequences:
            successor._predecessors = [
                model for model in (self, *self._predecessors) if model.jobs.scheduler.holds_state()
            ]
        self._predecessors = []

    def refuse(self, why: str) -> None:
        self._successor, self._refusal = None, why
        self.jobs.changed.set()

    async def wait_until_idle(self) -> None:
        """Until it has no request, nor a sequence whose next request it would take."""
        self.jobs.is_watched = True
        while self.jobs.jobs or (self._successor is not None and self.jobs.scheduler.holds_state()):
            self.jobs.changed.clear()
            await self.jobs.changed.wait()

    async def close(self, *, timeout_s: float | None) -> None:
        """Fails the requests that it still has, and lets the instances finalize. It may be called again."""
        self.is_closed = True
        self.jobs.close(RequestError(f"{self} was closed before it answered", ErrorCode.UNAVAILABLE))
        if self._instances is not None:
            await self._instances.close(timeout_s=timeout_s)
