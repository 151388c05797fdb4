"""Schedules client tasks on the virtual clock, runs a few at a time, and retries one whose stub dies."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pbbackend._runfolder import state_files
from pbbackend._util import portable, seeds
from pbbackend.config import Config
from pbbackend.data.split import Split
from pbbackend.errors import RunError, StubDied, StubError, StubTimeout
from pbbackend.federation._client_store import ClientStore
from pbbackend.federation._clock import Links
from pbbackend.federation._global_model import GlobalModel, checked_instructions
from pbbackend.federation._schedule import Schedule
from pbbackend.federation._server_part import overrides
from pbbackend.federation._strategy import Strategy
from pbbackend.federation._traffic import bytes_in
from pbbackend.federation._versions import ArenaPool
from pbbackend.federation.executors import Executor
from pbbackend.ipc import Arena
from pbbackend.log import Logger
from pbbackend.training.exchange import Weights
from pbbackend.training.task import Failed, Task, TaskResult, Trained, result_from_message
from pbbackend.training.transform import UpdateTransform

_WINDOW_BYTES = 128 << 20


class ScheduledTask(NamedTuple):
    """A task on the virtual clock. These sort in the order in which asynchronous updates apply."""

    finish_s: float
    client: int
    number: int
    round: int  # In which it was handed out.
    draw: int  # Its random numbers derive from the run's seed, the client and this.
    version: int
    start_s: float
    delay_s: float  # As it was drawn. The client may report another, which moves `finish_s`.
    plan: str  # "runs"; or "dropped" or "late", which are known beforehand and so cost no training.
    download_bytes: int
    proximal: float  # The strategy's, when it was handed out.
    instructions: bytes | None  # The strategy's for this client alone, as a state file.

    @property
    def runs(self) -> bool:
        return self.plan == "runs"


class Completion(NamedTuple):
    """The last attempt at a task."""

    attempt: int
    result: TaskResult
    update: Weights  # Of a task that succeeded. It is in shared memory that the next task uses again.
    upload_bytes: int


class Tasks:
    def __init__(
        self,
        config: Config,
        *,
        executor: Executor,
        model: GlobalModel,
        split: Split,
        links: Links,
        schedule: Schedule,
        clients: ClientStore,
        transforms: Sequence[UpdateTransform],
        upload_bytes: int,
        log: Logger,
    ) -> None:
        self.count = 0
        self._config = config
        self._executor = executor
        self._model = model
        self._split = split
        self._links = links
        self._schedule = schedule
        self._clients = clients
        self._transforms = transforms
        self._model_bytes, self._upload_bytes = model.exchange.model_bytes, upload_bytes
        self._log = log
        self._described_half = portable.describe(model.strategy.client_half())
        self._described_transforms = portable.describe(list(transforms))
        self._slots = ArenaPool()  # Each running task writes its update into one.
        self._running: dict[int, tuple[Arena, Callable[[], Any]]] = {}
        self._postponed: dict[int, Completion] = {}
        self._has_instructions = overrides(model.strategy, Strategy, "instructions_for")

    @property
    def window(self) -> int:
        """How many tasks may run at once. It exceeds the workers, so that none idles while a slow task is awaited."""
        workers, affordable = self._executor.workers, _WINDOW_BYTES // self._model.weights.parameters.nbytes
        return max(workers + 1, min(self._executor.tasks_per_worker * workers, affordable))

    def schedule(self, client: int, *, round: int, now_s: float, is_profiling: bool = False) -> ScheduledTask:
        """A task that profiles a client is never dropped or late."""
        self.count += 1
        config, dropout = self._config, self._config.clients.dropout
        draw = 0 if is_profiling else round if self._model.strategy.buffer is None else self.count
        delay_s = self._links.draw_delay(client, self._split.size(client), draw)
        plan = "runs"
        if is_profiling:
            pass
        elif dropout and seeds.generator(config.seed, "dropout", draw, client).random() < dropout:
            plan = "dropped"
        elif config.train.deadline_s is not None and delay_s > config.train.deadline_s:
            plan = "late"
        version = self._model.versions.hold() if plan == "runs" else self._model.version
        self._model.versions.shared(version)  # A client that will not report downloads it too.
        proximal, own = float(self._model.strategy.proximal), self._instructions(client, round)
        download_bytes = self._model_bytes + self._model.versions.instruction_bytes + bytes_in(own)
        from_strategy = download_bytes, proximal, state_files.dumps(own) if own else None
        return ScheduledTask(
            now_s + delay_s, client, self.count, round, draw, version, now_s, delay_s, plan, *from_strategy
        )

    def _instructions(self, client: int, round: int) -> dict[str, Any]:
        if not self._has_instructions:
            return {}
        with self._model.seeded("strategy.instructions_for", self.count):
            instructions = self._model.strategy.instructions_for(client, round)
        return checked_instructions(instructions, "instructions_for") if instructions else {}

    def start_ahead(self, upcoming: Iterable[ScheduledTask]) -> None:
        for task in upcoming:
            if len(self._running) >= self.window:
                return
            if task.runs and task.number not in self._running and task.number not in self._postponed:
                self._start(task)

    def _start(self, task: ScheduledTask) -> None:
        self._model.versions.start(task.version)
        slot, is_new = self._slots.take()
        if is_new:
            slot.reserve(self._model.weights)  # Not `put`: the stubs fault its pages in, side by side.
        self._running[task.number] = slot, self._submit(task, slot, attempt=1)

    def _submit(self, scheduled: ScheduledTask, slot: Arena, *, attempt: int) -> Callable[[], Any]:
        client, split = scheduled.client, self._split
        lr = self._schedule.rate(scheduled.round)
        task = Task(
            number=scheduled.number,
            attempt=attempt,
            client=client,
            round=scheduled.round,
            draw=scheduled.draw,
            version=scheduled.version,
            is_asynchronous=self._model.strategy.buffer is not None,
            client_half=self._described_half,
            lr=None if lr == self._config.train.lr else lr,
            proximal=scheduled.proximal,
            instructions=scheduled.instructions,
            transforms=self._described_transforms,
            rows=split.indices(client, scheduled.draw).tobytes(),
            preferred_label=split.preferred(client),
            shards=split.shards(client, scheduled.draw),
            link=self._links.link(client, split.size(client)),
            delay_s=scheduled.delay_s,
            loss=float(self._clients.losses[client]),
            global_step=int(self._clients.global_steps[client]),
            state=self._clients.state_of(client),
        )
        version = self._model.versions.shared(scheduled.version)
        return self._executor.train(task.to_message(), version, slot, timeout_s=self._config.clients.timeout_s)

    @contextlib.contextmanager
    def complete(self, task: ScheduledTask) -> Iterator[Completion]:
        """Waits for the task. Its update and its version are valid inside the block."""
        if task.number in self._postponed:
            self._model.versions.start(task.version)
            self._model.versions.shared(task.version)
            yield self._postponed.pop(task.number)
            self._model.versions.release(task.version)
            return
        if task.number not in self._running:
            self._start(task)
        slot, wait = self._running.pop(task.number)
        attempt, result = self._await_result(task, slot, wait)
        update = Weights(*slot.view())
        for transform in reversed(self._transforms) if isinstance(result, Trained) else ():
            transform.on_server(update)
        upload_bytes = self._upload_bytes + bytes_in(result.values) if isinstance(result, Trained) else 0
        yield Completion(attempt, result, update, upload_bytes)
        self._slots.give_back(slot)
        self._model.versions.release(task.version)

    def postpone(self, task: ScheduledTask, completion: Completion) -> None:
        """Inside `complete`: keeps the completion, in this process's own memory, for a second `complete`."""
        self._model.versions.readers[task.version] += 1
        update = Weights(*(vector.clone() for vector in completion.update))
        self._postponed[task.number] = completion._replace(update=update)

    def _await_result(self, task: ScheduledTask, slot: Arena, wait: Callable[[], Any]) -> tuple[int, TaskResult]:
        attempt = 1
        while True:
            try:
                return attempt, result_from_message(wait())
            except (StubDied, StubTimeout) as error:
                if not self._executor.has_workers():
                    raise RunError(str(error)) from None
                cause = str(error).partition("\n")[0]
                log = self._log.bind(client=task.client, round=task.round)
                if isinstance(error, StubTimeout) or attempt > self._config.clients.retries:
                    log.error("client %d failed in round %d: %s", task.client, task.round, cause)
                    return attempt, Failed(reason=cause)
                log.warning("trying client %d again, because %s", task.client, cause)
                attempt += 1
                wait = self._submit(task, slot, attempt=attempt)
            except StubError as error:
                raise RunError(f"client {task.client} cannot be run: {error}") from error

    def close(self) -> None:
        self._slots.close()
