"""Client tasks, from their place on the virtual clock to their update: a few at a time, and again if a stub dies."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from pbbackend._util import portable, seeds
from pbbackend.config import Config
from pbbackend.data.split import Split
from pbbackend.errors import RunError, StubDied, StubError, StubTimeout
from pbbackend.federation._global_model import Arenas, GlobalModel
from pbbackend.federation._ledger import Ledger
from pbbackend.federation.executors import Executor
from pbbackend.ipc import Arena
from pbbackend.log import Logger
from pbbackend.training._layout import Weights
from pbbackend.training._links import Links

_WINDOW_BYTES = 128 << 20


class Task(NamedTuple):
    """Sorts in the order in which asynchronous updates apply."""

    finish_s: float
    client: int
    number: int
    round: int  # In which it was handed out.
    draw: int  # With the client, what its random draws derive from.
    version: int
    start_s: float
    delay_s: float
    fate: str  # "runs"; or "dropped" or "late", which are known beforehand and so cost no training.


@dataclass
class Outcome:
    attempt: int
    failure: str | None = None
    reply: Any = None
    update: Any = None  # Weights: the parameters' change and the buffers' values, in a slot that is used again.


class Tasks:
    def __init__(
        self,
        config: Config,
        *,
        executor: Executor,
        model: GlobalModel,
        split: Split,
        links: Links,
        ledger: Ledger,
        log: Logger,
    ) -> None:
        self.count = 0
        self._config = config
        self._executor = executor
        self._model = model
        self._split = split
        self._links = links
        self._ledger = ledger
        self._log = log
        self._correction = portable.describe(model.strategy._correction())
        self._slots = Arenas()
        self._running: dict[int, tuple[Arena, Callable[[], Any]]] = {}

    @property
    def window(self) -> int:
        """Updates are used in a fixed order, so spare slots keep stubs busy behind a slow one."""
        workers, affordable = self._executor.workers, _WINDOW_BYTES // self._model.weights.parameters.nbytes
        return max(workers + 1, min(self._executor.tasks_a_worker * workers, affordable))

    def plan(self, client: int, *, round: int, now_s: float) -> Task:
        self.count += 1
        config = self._config
        draw = round if self._model.strategy.buffer is None else self.count
        delay_s = self._links.draw_delay(client, self._split.size(client), draw)
        fate = "runs"
        if (
            config.clients.dropout
            and seeds.generator(config.seed, "dropout", draw, client).random() < config.clients.dropout
        ):
            fate = "dropped"
        elif config.train.deadline_s is not None and delay_s > config.train.deadline_s:
            fate = "late"
        version = self._model.hold() if fate == "runs" else self._model.version
        return Task(now_s + delay_s, client, self.count, round, draw, version, now_s, delay_s, fate)

    def start_ahead(self, upcoming: Iterable[Task]) -> None:
        for task in upcoming:
            if len(self._running) >= self.window:
                return
            if task.fate == "runs" and task.number not in self._running:
                self._start(task)

    def _start(self, task: Task) -> None:
        slot, is_new = self._slots.take()
        if is_new:
            slot.reserve(self._model.weights)  # The stubs touch its pages, side by side.
        self._running[task.number] = slot, self._submit(task, slot, attempt=1)

    def _submit(self, task: Task, slot: Arena, *, attempt: int) -> Callable[[], Any]:
        client, split = task.client, self._split
        order = {
            "task": task.number,
            "attempt": attempt,
            "client": client,
            "round": task.round,
            "draw": task.draw,
            "version": task.version,
            "asynchronous": self._model.strategy.buffer is not None,
            "correction": self._correction,
            "rows": split.indices(client, task.draw).tobytes(),
            "preferred": split.preferred(client),
            "shards": split.shards(client, task.draw),
            "link": astuple(self._links.link(client, split.size(client))),
            "delay": task.delay_s,
            "loss": float(self._ledger.losses[client]),
            "global_step": int(self._ledger.global_steps[client]),
            "state": self._ledger.state_of(client),
        }
        version = self._model.published(task.version)
        return self._executor.train(order, version, slot, timeout_s=self._config.clients.timeout_s)

    @contextlib.contextmanager
    def finish(self, task: Task) -> Iterator[Outcome]:
        """Waits for the task. Its update and its version are valid inside the block."""
        if task.number not in self._running:
            self._start(task)
        slot, wait = self._running.pop(task.number)
        yield self._outcome(task, slot, wait)
        self._slots.give_back(slot)
        self._model.release(task.version)

    def _outcome(self, task: Task, slot: Arena, wait: Callable[[], Any]) -> Outcome:
        attempt = 1
        while True:
            try:
                reply = wait()
            except (StubDied, StubTimeout) as error:
                if not self._executor.has_workers():
                    raise RunError(str(error)) from None
                cause = str(error).partition("\n")[0]
                log = self._log.bind(client=task.client, round=task.round)
                if isinstance(error, StubTimeout) or attempt > self._config.clients.retries:
                    log.error("client %d failed in round %d: %s", task.client, task.round, cause)
                    return Outcome(attempt, failure=cause)
                log.warning("trying client %d again, because %s", task.client, cause)
                attempt += 1
                wait = self._submit(task, slot, attempt=attempt)
            except StubError as error:
                raise RunError(f"client {task.client} cannot be run: {error}") from error
            else:
                if isinstance(reply, str):
                    return Outcome(attempt, failure=reply)
                return Outcome(attempt, reply=reply, update=Weights(*slot.view()))

    def close(self) -> None:
        self._slots.close()
