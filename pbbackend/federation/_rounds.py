"""A round: clients are chosen, work on the virtual clock, and their updates go to the strategy."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass

from pbbackend._runfolder.checkpoints import IN_FLIGHT_EXTRAS, IN_FLIGHT_KEYS, RoundsState
from pbbackend._runfolder.tables import CLIENTS, Outcome
from pbbackend.config import Config
from pbbackend.errors import ConfigError, RunError
from pbbackend.federation._chooser import Chooser
from pbbackend.federation._client_store import ClientStore
from pbbackend.federation._global_model import GlobalModel
from pbbackend.federation._history_writer import HistoryWriter
from pbbackend.federation._strategy import Update
from pbbackend.federation._tasks import ScheduledTask, Tasks
from pbbackend.training.exchange import Weights
from pbbackend.training.task import Failed, Trained

_TASK_KEYS = IN_FLIGHT_KEYS + IN_FLIGHT_EXTRAS
_PROFILING_ROUND = 0


@dataclass
class RoundTotals:
    round: int
    clients: int  # How many tasks end in it.
    reports: int = 0
    failed: int = 0
    samples: float = 0.0
    loss_sum: float = 0.0
    last_failure: str = ""

    @property
    def train_loss(self) -> float | None:
        return self.loss_sum / self.samples if self.samples else None


class Rounds:
    def __init__(
        self,
        config: Config,
        *,
        model: GlobalModel,
        tasks: Tasks,
        chooser: Chooser,
        clients: ClientStore,
        history: HistoryWriter,
    ) -> None:
        self.clock_s = 0.0
        self._config = config
        self._model = model
        self._tasks = tasks
        self._chooser = chooser
        self._clients = clients
        self._history = history
        self._in_flight: list[ScheduledTask] = []  # A heap. Empty between synchronous rounds.
        self._busy: set[int] = set()  # The clients of those tasks.

    @property
    def busy(self) -> set[int]:
        return self._busy

    def run(self, round: int) -> RoundTotals:
        if round == 1 and self._chooser.selection.profiling:
            self._profile()
        totals = RoundTotals(round, self._config.clients.per_round)
        if self._model.strategy.buffer is None:
            self._run_synchronously(totals)
        else:
            self._run_asynchronously(totals, self._model.strategy.buffer)
        if privacy := self._model.privacy:
            privacy.check_failures(round, reports=totals.reports, failed=totals.failed, last=totals.last_failure)
            return totals
        if totals.failed and not totals.reports:
            raise self._too_few_reports(totals)
        if not totals.reports:
            message = "round %d has no update to use: see the outcomes in %s"
            self._history.log.warning(message, round, CLIENTS.name, extra={"round": round})
        return totals

    def _too_few_reports(self, totals: RoundTotals) -> RunError:
        clients = self._config.clients
        return RunError(
            f"round {totals.round} cannot get the {clients.min_reports} reports that clients.min_reports asks for: "
            f"{totals.failed} of {totals.clients} clients failed. The last was {totals.last_failure}"
        )

    def _run_synchronously(self, totals: RoundTotals) -> None:
        chosen = self._chooser.choose(self._config.clients.per_round, round=totals.round, draw=totals.round)
        totals.clients = len(chosen)
        tasks = [self._tasks.schedule(client, round=totals.round, now_s=self.clock_s) for client in chosen]
        self._finish_all(tasks, totals)
        # The round lasts until its slowest client has finished, or until the deadline if a client does not report.
        deadline_s = self._config.train.deadline_s
        everyone_reports = deadline_s is None or all(task.runs for task in tasks)
        self.clock_s += max((task.delay_s for task in tasks), default=0.0) if everyone_reports else deadline_s or 0.0

    def _profile(self) -> None:
        """Every client trains once, in what the tables call round 0. The clients themselves are told round 1."""
        everyone = range(self._config.clients.total)
        tasks = [self._tasks.schedule(client, round=1, now_s=self.clock_s, is_profiling=True) for client in everyone]
        self._finish_all(tasks, RoundTotals(_PROFILING_ROUND, len(tasks)))
        self.clock_s += max(task.delay_s for task in tasks)

    def _finish_all(self, tasks: list[ScheduledTask], totals: RoundTotals) -> None:
        """Replaces each task by what `_finish` returns, and makes a version of their updates."""
        for position, task in enumerate(tasks):
            self._tasks.start_ahead(tasks[position : position + 2 * self._tasks.window])
            tasks[position] = self._finish(task, totals)
        if self._model.pending or self._model.privacy:  # Skipping the noise would tell that nobody reported.
            self._model.step()

    def _run_asynchronously(self, totals: RoundTotals, buffer: int) -> None:
        per_round, done = self._config.clients.per_round, 0
        while done < per_round:
            if len(self._in_flight) < per_round:
                self._hand_out(per_round - len(self._in_flight), totals.round)
            left = (self._config.train.rounds - totals.round + 1) * per_round - done
            self._tasks.start_ahead(_first_of(self._in_flight, min(self._tasks.window, left)))
            task = heapq.heappop(self._in_flight)
            finish_s = self._finish(task, totals).finish_s
            if finish_s > task.finish_s:
                heapq.heappush(self._in_flight, task._replace(finish_s=finish_s))
                continue
            self._busy.remove(task.client)
            self.clock_s, done = task.finish_s, done + 1
            if self._model.pending >= buffer:
                self._model.step()

    def _hand_out(self, count: int, round: int) -> None:
        for client in self._chooser.choose(count, round=round, draw=self._tasks.count + 1, busy=self._busy):
            self._busy.add(client)
            heapq.heappush(self._in_flight, self._tasks.schedule(client, round=round, now_s=self.clock_s))

    def _finish(self, scheduled: ScheduledTask, totals: RoundTotals) -> ScheduledTask:
        """Returns the task as its client timed it. In an asynchronous run, one that now ends later is postponed."""
        task, staleness = scheduled, self._model.version - scheduled.version
        if not task.runs:
            self._history.add_task(task, Outcome(task.plan), None, round=totals.round, staleness=staleness)
            return task
        with self._tasks.complete(task) as completion, self._model.seeded("strategy.add", task.number):
            result, outcome = completion.result, Outcome.FAILED
            if isinstance(result, Trained):
                task = task if result.delay_s is None else self._timed(task, result.delay_s, totals.round)
                if task.finish_s > scheduled.finish_s and self._model.strategy.buffer is not None:
                    self._tasks.postpone(task, completion)
                    return task
                outcome = self._use(task, result, completion.update, staleness, totals) if task.runs else Outcome.LATE
        self._history.add_task(task, outcome, completion, round=totals.round, staleness=staleness)
        if isinstance(result, Failed):
            self._count_failure(task, result, totals)
        return task

    def _timed(self, task: ScheduledTask, delay_s: float, round: int) -> ScheduledTask:
        """The task, with the delay that its client reported."""
        if self._model.strategy.buffer is not None:
            if delay_s < task.delay_s:
                raise ConfigError(
                    f"client {task.client} reports a delay of {delay_s:g} s where {task.delay_s:g} s were drawn, but "
                    "in an asynchronous run it can only add to its delay: raise link.min_speed and link.max_speed"
                )
            return task._replace(finish_s=max(task.finish_s, task.start_s + delay_s))
        is_late = round != _PROFILING_ROUND and delay_s > (self._config.train.deadline_s or math.inf)
        return task._replace(finish_s=task.start_s + delay_s, delay_s=delay_s, plan="late" if is_late else "runs")

    def _count_failure(self, task: ScheduledTask, result: Failed, totals: RoundTotals) -> None:
        if result.ends_run:
            raise ConfigError(f"the strategy {type(self._model.strategy).__name__} cannot run: {result.reason}")
        totals.failed += 1
        totals.last_failure = f"client {task.client}: {result.reason}"
        clients = self._config.clients
        if not self._model.privacy and totals.failed > max(totals.clients, clients.per_round) - clients.min_reports:
            raise self._too_few_reports(totals)

    def _use(
        self, task: ScheduledTask, result: Trained, weights: Weights, staleness: int, totals: RoundTotals
    ) -> Outcome:
        strategy = self._model.strategy
        shared = self._model.versions.parameters_of(task.version), weights.parameters, weights.buffers
        start, delta, buffers = shared if strategy._is_pure else (tensor.clone() for tensor in shared)
        update = Update(
            client_id=task.client,
            num_samples=result.num_samples,
            loss=result.loss,
            accuracy=result.accuracy,
            metrics=dict(result.metrics),
            staleness=staleness,
            start=start,
            delta=delta,
            buffers=buffers,
            values=result.values,
        )
        self._chooser.observe(update, task=task.number)
        if totals.round == _PROFILING_ROUND and self._chooser.selection.profiling == "discard":
            return Outcome.PROFILED  # As if it had not trained: SCAFFOLD's c_i, for one, must not run ahead of c.
        weight = float(strategy.weight(update))
        self._clients.commit(task.client, task.number, result)
        if not 0 < weight < math.inf:
            log = self._history.log.bind(client=task.client, round=totals.round)
            log.warning("client %d is left out of round %d: its weight is %s", task.client, totals.round, weight)
            return Outcome.UNWEIGHTED
        self._model.add(update, weight)
        totals.reports += 1
        if result.has_loss:
            totals.samples += update.num_samples
            totals.loss_sum += update.loss * update.num_samples
        return Outcome.USED

    def state_dict(self) -> RoundsState:
        return {
            "clock_s": self.clock_s,
            "tasks": self._tasks.count,
            "in_flight": [dict(zip(_TASK_KEYS, task, strict=True)) for task in self._in_flight],
            "selection": self._chooser.selection.state_dict(),
        }

    def load_state_dict(self, state: RoundsState) -> None:
        """Call it after the strategy's state is loaded."""
        self.clock_s, self._tasks.count = state["clock_s"], state["tasks"]
        self._chooser.selection.load_state_dict(state.get("selection", {}))
        in_format_1 = {"download_bytes": 0, "proximal": self._model.strategy.proximal, "instructions": None}
        tasks = (in_format_1 | task for task in state["in_flight"])
        self._in_flight = [ScheduledTask._make(task[key] for key in _TASK_KEYS) for task in tasks]
        self._busy = {task.client for task in self._in_flight}


def _first_of(heap: list[ScheduledTask], count: int) -> Iterator[ScheduledTask]:
    """The smallest `count`, in order. Unlike `heapq.nsmallest`, it looks only at them and their children."""
    candidates = [(heap[0], 0)] if heap else []
    while candidates and (count := count - 1) >= 0:
        task, place = heapq.heappop(candidates)
        yield task
        for child in range(2 * place + 1, min(2 * place + 3, len(heap))):
            heapq.heappush(candidates, (heap[child], child))
