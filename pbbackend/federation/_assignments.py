"""Hands tasks to the executor in assignments, tries again where a stub dies, and adds up the stubs' sums."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pbbackend._util import portable
from pbbackend.config import Config
from pbbackend.data.split import Split
from pbbackend.errors import RunError, StubDied, StubError, StubTimeout
from pbbackend.federation._client_store import ClientStore
from pbbackend.federation._clock import Links
from pbbackend.federation._cohorts import Branch, plant
from pbbackend.federation._global_model import GlobalModel
from pbbackend.federation._schedule import Schedule
from pbbackend.federation._tasks import ScheduledTask
from pbbackend.federation._traffic import bytes_in
from pbbackend.federation._versions import ArenaPool
from pbbackend.federation.executors import Executor
from pbbackend.ipc import Arena
from pbbackend.log import Logger
from pbbackend.training.correction import ClientHalf
from pbbackend.training.exchange import Weights, add_weights, rows_like, rows_of
from pbbackend.training.task import Assignment, Failed, Task, TaskResult, Trained, result_from_message
from pbbackend.training.transform import UpdateTransform

_WINDOW_BYTES = 128 << 20
_SLOT_UPDATES, _SLOT_BYTES = 256, 4 << 20  # The most single updates that an assignment brings back.
_PARTS = 4  # Of a stub's share of a long round, at least, so that a slow stub or one that joins matters less.
_ENOUGH_SAMPLES, _ENOUGH_MULTIPLICATIONS = 500, 1 << 29


class Completion(NamedTuple):
    """The last attempt at a task."""

    attempt: int
    result: TaskResult
    update: Weights | None  # None if it is in a sum. It is in shared memory that a later task uses again.
    upload_bytes: int


class Assigner:
    """What all the assignments of a run have in common. `cohort_size` is None for the reference engine."""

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
        cohort_size: int | None,
        log: Logger,
    ) -> None:
        self.config, self.executor, self.model, self.split, self.log = config, executor, model, split, log
        self.transforms, self.upload_bytes, self.cohort_size = transforms, upload_bytes, cohort_size
        self.slots = ArenaPool()  # Each assignment writes its updates into one.
        self._links, self._schedule, self._clients = links, schedule, clients
        half = model.strategy.client_half()
        self._half = None if type(half) is ClientHalf else portable.describe(half)
        self._transforms = portable.describe(list(transforms)) if transforms else None
        self._slot_rows: dict[Arena, int] = {}

    @property
    def can_sum(self) -> bool:
        """Whether the server needs nothing of a single update, as far as the engine and the transforms go."""
        has_server_part = any(type(each).on_server is not UpdateTransform.on_server for each in self.transforms)
        return self.cohort_size is not None and self._half is None and not has_server_part

    @property
    def window(self) -> int:
        """How many assignments may run at once. It exceeds the workers, so that none idles behind a slow one."""
        workers, affordable = self.executor.workers, _WINDOW_BYTES // self.model.weights.parameters.nbytes
        return max(workers + 1, min(self.executor.calls_per_worker * workers, affordable))

    def cut(self, tree: Branch, *, is_summed: bool) -> Iterator[Branch]:
        workers, parameters = self.executor.workers, self.model.weights.parameters
        most_tasks = self.executor.tasks_per_sum if is_summed else min(_SLOT_UPDATES, _SLOT_BYTES // parameters.nbytes)
        share = tree.samples / workers
        # With so many samples, handing an assignment out and adding its sum cost about a hundredth of its training.
        enough = max(_ENOUGH_SAMPLES, _ENOUGH_MULTIPLICATIONS / len(parameters)) / self.config.train.epochs
        # Halving gives equal shares only to a power of two.
        if self.cohort_size is None or share >= _PARTS * enough or workers.bit_count() > 1:
            share = min(share / _PARTS, _PARTS * enough)
        return tree.cut(most_tasks=most_tasks if self.config.clients.timeout_s is None else 1, most_samples=1.1 * share)

    def submit(
        self, tasks: Sequence[ScheduledTask], branch: Branch, weighting: str | None, attempt: int
    ) -> tuple[Arena, Callable[[], Any]]:
        slot, rows = self.slots.take(), 1 if weighting else len(tasks)
        if self._slot_rows.get(slot) != rows:
            slot.reserve(rows_like(self.model.weights, rows))  # Not `put`: the stubs fault its pages in, side by side.
            self._slot_rows[slot] = rows
        first = tasks[0]
        assignment = Assignment(
            tasks=self._describe(tasks),
            cohorts=branch.outline(),
            is_fused=self.cohort_size is not None,
            weighting=weighting,
            attempt=attempt,
            round=first.round,
            draw=first.draw,
            version=first.version,
            is_asynchronous=self.model.strategy.buffer is not None,
            lr=self._schedule.rate(first.round),
            client_half=self._half,
            transforms=self._transforms,
        )
        version, timeout_s = self.model.versions.shared(first.version), self.config.clients.timeout_s
        return slot, self.executor.train(
            assignment.to_message(), version, slot, timeout_s=timeout_s, is_summed=bool(weighting)
        )

    def _describe(self, tasks: Sequence[ScheduledTask]) -> list[Task]:
        clients, draw, store = [task.client for task in tasks], tasks[0].draw, self._clients
        numbers, delays = [task.number for task in tasks], [task.delay_s for task in tasks]
        proximals, instructions = [task.proximal for task in tasks], [task.instructions for task in tasks]
        columns = (
            *(numbers, clients, self.split.packed_indices(clients, draw), proximals, instructions),
            *self.split.hints(clients, draw),
            *self._links.links(clients, self.split.sizes(clients)),
            *(delays, store.losses[clients].tolist(), store.global_steps[clients].tolist(), store.states_of(clients)),
        )
        return list(map(Task._make, zip(*columns, strict=True)))

    def close(self) -> None:
        self.slots.close()


@dataclass
class _Attempt:
    number: int = 1
    deaths: int = 0  # Of this very assignment, and not of a larger one that it was cut from.
    running: tuple[Arena, Callable[[], Any]] | None = None


class Work:
    """Tasks of one round and one version. Making it starts them, as far as the window allows.

    With a `weighting`, their updates are added into `sum`.
    """

    def __init__(self, assigner: Assigner, tasks: Sequence[ScheduledTask], *, weighting: str | None = None) -> None:
        self.weighting = weighting
        self._assigner, self._tasks = assigner, tasks
        self._sizes = assigner.split.sizes([task.client for task in tasks]).tolist()
        self._tree = plant(self._sizes, assigner.cohort_size or 1)
        self._waiting = deque(assigner.cut(self._tree, is_summed=weighting is not None) if tasks else ())
        self._attempts = {branch: _Attempt() for branch in self._waiting}
        self._sum_slot: Arena | None = None
        self._running = 0
        self._start_waiting()

    def completions(self) -> Iterator[Completion]:
        """In the order of the tasks. An update is valid until the next is asked for."""
        if self._tasks:
            self._sum_slot = yield from self._collect(self._tree)

    @property
    def sum(self) -> Weights:
        """From the end of `completions` until `release`."""
        assert self._sum_slot is not None
        return self._rows(self._sum_slot)[0]

    def release(self) -> None:
        if self._sum_slot is not None:
            self._assigner.slots.give_back(self._sum_slot)

    def _rows(self, slot: Arena) -> list[Weights]:
        return rows_of(Weights(*slot.view()), self._assigner.model.weights)

    def _start_waiting(self) -> None:
        while self._waiting and self._running < self._assigner.window:
            self._start(self._waiting.popleft())

    def _start(self, branch: Branch) -> None:
        attempt, tasks = self._attempts[branch], self._tasks[branch.start : branch.stop]
        attempt.running = self._assigner.submit(tasks, branch, self.weighting, attempt.number)
        self._running += 1

    def _collect(self, branch: Branch) -> Generator[Completion, None, Arena | None]:
        """Returns the slot that holds the branch's sum."""
        while branch in self._attempts:
            self._start_waiting()
            if (done := self._await(branch)) is not None:
                slot, results = done
                yield from self._complete(results, slot, self._attempts.pop(branch).number)
                if self.weighting is not None:
                    return slot
                self._assigner.slots.give_back(slot)
                return None
        assert branch.halves is not None
        first = yield from self._collect(branch.halves[0])
        second = yield from self._collect(branch.halves[1])
        if first is not None and second is not None:
            add_weights(self._rows(first)[0], self._rows(second)[0])
            self._assigner.slots.give_back(second)
        return first

    def _complete(self, results: Sequence[TaskResult], slot: Arena, attempt: int) -> Iterator[Completion]:
        assigner = self._assigner
        updates: Sequence[Weights | None] = [None] * len(results) if self.weighting else self._rows(slot)
        for result, update in zip(results, updates, strict=True):
            if not isinstance(result, Trained):
                yield Completion(attempt, result, None, 0)
                continue
            if update is not None:
                for transform in reversed(assigner.transforms):
                    transform.on_server(update)
            yield Completion(
                attempt, result, update, assigner.upload_bytes + (bytes_in(result.values) if result.values else 0)
            )

    def _await(self, branch: Branch) -> tuple[Arena, list[TaskResult]] | None:
        """None if it has been started again, whole or in halves."""
        attempt = self._attempts[branch]
        assert attempt.running is not None
        (slot, wait), first = attempt.running, self._tasks[branch.start]
        self._running -= 1
        try:
            return slot, list(map(result_from_message, wait()))
        except (StubDied, StubTimeout) as error:
            if not self._assigner.executor.has_workers():
                raise RunError(str(error)) from None
            cause = str(error).partition("\n")[0]
            attempt.deaths += 1
            is_final = isinstance(error, StubTimeout) or attempt.deaths > self._assigner.config.clients.retries
        except StubError as error:
            raise RunError(f"{self._name(branch)} cannot be run: {error}") from error
        log = self._assigner.log.bind(round=first.round, **({"client": first.client} if len(branch) == 1 else {}))
        if is_final and len(branch) == 1:
            log.error("client %d failed in round %d: %s", first.client, first.round, cause)
            for vector in self._rows(slot)[0]:
                vector.zero_()
            return slot, [Failed(cause)]
        log.warning("trying %s again, because %s", self._name(branch), cause)
        self._assigner.slots.give_back(slot)
        if is_final and branch.halves is None:  # Only now is a cohort broken up, which changes its clients' last bits.
            branch.halves = plant(self._sizes[branch.start : branch.stop], 1, start=branch.start).halves
        del self._attempts[branch]
        for part in branch.halves or [branch]:  # Halving finds a client that kills its stub each time.
            self._attempts[part] = _Attempt(attempt.number + 1, attempt.deaths if part is branch else 0)
            self._start(part)
        return None

    def _name(self, branch: Branch) -> str:
        client = self._tasks[branch.start].client
        return f"client {client}" if len(branch) == 1 else f"client {client} and {len(branch) - 1} more"
