"""A round: clients are chosen, work on the virtual clock, and their updates go to the strategy."""

import contextlib
import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pbbackend._runfolder.checkpoints import IN_FLIGHT_EXTRAS, IN_FLIGHT_KEYS, RoundsState
from pbbackend._runfolder.tables import CLIENTS, Outcome
from pbbackend.config import Config
from pbbackend.errors import ConfigError, RunError
from pbbackend.federation._assignments import Assigner, Completion, Work
from pbbackend.federation._chooser import Chooser
from pbbackend.federation._client_store import ClientStore
from pbbackend.federation._global_model import GlobalModel
from pbbackend.federation._history_writer import EndedTask, HistoryWriter
from pbbackend.federation._in_flight import InFlight
from pbbackend.federation._server_part import overrides
from pbbackend.federation._strategy import Strategy, Update
from pbbackend.federation._tasks import ScheduledTask, Tasks
from pbbackend.training.exchange import Weights
from pbbackend.training.task import Failed, Trained, weight_of

_TASK_FIELDS = {key: key for key in IN_FLIGHT_KEYS + IN_FLIGHT_EXTRAS} | {"fate": "plan"}  # By a checkpoint's key.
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
    rates: list[tuple[float, float]] = field(default_factory=list)  # As in `Trained`.
    dropped: list[Sequence[str]] = field(default_factory=list)  # Likewise.

    def add_report(self, result: Trained) -> None:
        self.reports += 1
        if result.rates:
            self.rates.append(result.rates)
        if result.dropped is not None:
            self.dropped.append(result.dropped)
        if result.has_loss:
            self.samples += result.num_samples
            self.loss_sum += result.loss * result.num_samples

    @property
    def train_loss(self) -> float | None:
        return self.loss_sum / self.samples if self.samples else None


class _Begun(NamedTuple):
    """A synchronous round whose clients are at work."""

    tasks: list[ScheduledTask]
    work: Work


class Rounds:
    def __init__(
        self,
        config: Config,
        *,
        model: GlobalModel,
        tasks: Tasks,
        assigner: Assigner,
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
        self._assigner = assigner
        self._in_flight = InFlight(assigner)  # Empty in a synchronous run.
        self._busy: set[int] = set()  # The clients of those tasks.
        self._next: tuple[_Begun, RoundsState] | None = None  # A round that has begun early, and the state before it.
        self._unrecorded: list[EndedTask] = []

    @property
    def can_begin_early(self) -> bool:
        """Whether beginning a round changes nothing that `state_dict` cannot leave out."""
        strategy = self._model.strategy
        asks_strategy = overrides(strategy, Strategy, "instructions_for") or self._model.download_may_change_strategy
        has_own_selection = not self._chooser.selection._is_pure or self._chooser.observes
        return strategy.buffer is None and not asks_strategy and not has_own_selection

    def begin_early(self, round: int) -> None:
        """Gives the stubs the next round's work, which they do while this one is scored and recorded."""
        state = copy.deepcopy(self.state_dict())
        self._next = self._begin(round), state

    def record(self, round: int) -> None:
        """Call it after `run`, however that ended. Summed tasks wait for it, so as not to hold up the next."""
        unrecorded, self._unrecorded = self._unrecorded, []
        self._history.add_tasks(unrecorded, round=round)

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

    def _begin(self, round: int) -> _Begun:
        chosen = self._chooser.choose(self._config.clients.per_round, round=round, draw=round)
        tasks = self._tasks.hand_out(chosen, round=round, draw=round, now_s=self.clock_s)
        can_sum = self._assigner.can_sum and not self._chooser.observes
        weighting = self._model.weighting_of_sums if can_sum else None
        # Drawing many delays takes long, so where no client's work can depend on them, the stubs start first.
        starts_first = weighting is not None and self._config.train.deadline_s is None
        tasks = tasks if starts_first else self._tasks.with_drawn_delays(tasks)
        work = Work(self._assigner, [task for task in tasks if task.runs], weighting=weighting)
        return _Begun(self._tasks.with_drawn_delays(tasks) if starts_first else tasks, work)

    def _run_synchronously(self, totals: RoundTotals) -> None:
        begun, self._next = self._next[0] if self._next else self._begin(totals.round), None
        totals.clients = len(begun.tasks)
        tasks = self._finish_all(begun, totals)
        # The round lasts until its slowest client has finished, or until the deadline if a client does not report.
        deadline_s = self._config.train.deadline_s
        everyone_reports = deadline_s is None or all(task.runs for task in tasks)
        self.clock_s += max((task.delay_s for task in tasks), default=0.0) if everyone_reports else deadline_s or 0.0

    def _profile(self) -> None:
        """Every client trains once, in what the tables call round 0. The clients themselves are told round 1."""
        everyone = range(self._config.clients.total)
        tasks = self._tasks.with_drawn_delays(self._tasks.hand_out(everyone, round=1, draw=0, now_s=self.clock_s))
        tasks = self._finish_all(_Begun(tasks, Work(self._assigner, tasks)), RoundTotals(_PROFILING_ROUND, len(tasks)))
        self.clock_s += max(task.delay_s for task in tasks)

    def _finish_all(self, begun: _Begun, totals: RoundTotals) -> list[ScheduledTask]:
        """Makes a version of the updates, and returns the tasks as their clients timed them."""
        tasks, work = begun
        completions = work.completions()
        if work.weighting is None:
            tasks = [self._finish(task, next(completions) if task.runs else None, totals) for task in tasks]
        else:
            weight = 0.0
            for task in tasks:
                weight += self._finish_summed(task, next(completions) if task.runs else None, work.weighting, totals)
        next(completions, None)  # Adds the last sums.
        if work.weighting is not None and totals.reports:
            self._model.take_sum(work.sum, weight, count=totals.reports)
        if self._model.pending or self._model.privacy:  # Skipping the noise would tell that nobody reported.
            self._model.step()
        work.release()
        return tasks

    def _finish_summed(
        self, task: ScheduledTask, completion: Completion | None, weighting: str, totals: RoundTotals
    ) -> float:
        """Returns its weight in the sum."""
        if completion is None:
            self._unrecorded.append(EndedTask(task, Outcome(task.plan), None))
            return 0.0
        if isinstance(result := completion.result, Failed):
            self._unrecorded.append(EndedTask(task, Outcome.FAILED, completion))
            self._count_failure(task, result, totals)
            return 0.0
        self._clients.commit(task.client, task.number, result)
        totals.add_report(result)
        if result.state is not None:  # It may be as large as the model.
            completion = completion._replace(result=result._replace(state=None))
        self._unrecorded.append(EndedTask(task, Outcome.USED, completion))
        return weight_of(result, weighting)

    def _run_asynchronously(self, totals: RoundTotals, buffer: int) -> None:
        per_round, done = self._config.clients.per_round, 0
        while done < per_round:
            if len(self._in_flight.heap) < per_round:
                self._hand_out(per_round - len(self._in_flight.heap), totals.round)
            task = self._in_flight.take_first(at_most=(self._config.train.rounds - totals.round + 1) * per_round - done)
            with self._in_flight.complete(task) if task.runs else contextlib.nullcontext() as completion:
                if self._finish(task, completion, totals).finish_s > task.finish_s:
                    continue
            self._busy.remove(task.client)
            self.clock_s, done = task.finish_s, done + 1
            if self._model.pending >= buffer:
                self._model.step()

    def _hand_out(self, count: int, round: int) -> None:
        for client in self._chooser.choose(count, round=round, draw=self._tasks.count + 1, busy=self._busy):
            self._busy.add(client)
            tasks = self._tasks.hand_out([client], round=round, draw=self._tasks.count + 1, now_s=self.clock_s)
            self._in_flight.add(*self._tasks.with_drawn_delays(tasks))

    def _finish(self, scheduled: ScheduledTask, completion: Completion | None, totals: RoundTotals) -> ScheduledTask:
        """Returns the task as its client timed it. In an asynchronous run, one that now ends later is postponed."""
        task, staleness = scheduled, self._model.version - scheduled.version
        if completion is None:
            self._history.add_tasks([EndedTask(task, Outcome(task.plan), None, staleness)], round=totals.round)
            return task
        result, outcome = completion.result, Outcome.FAILED
        if isinstance(result, Trained):
            assert completion.update is not None
            delay_s = self._tasks.true_delay_s(task, result)
            task = task if delay_s is None else self._with_reported_delay(task, delay_s, totals.round)
            if task.finish_s > scheduled.finish_s and self._model.strategy.buffer is not None:
                self._in_flight.postpone(task, completion)
                return task
            with self._model.seeded("strategy.add", task.number):
                outcome = self._use(task, result, completion.update, staleness, totals) if task.runs else Outcome.LATE
        self._history.add_tasks([EndedTask(task, outcome, completion, staleness)], round=totals.round)
        if isinstance(result, Failed):
            self._count_failure(task, result, totals)
        return task

    def _with_reported_delay(self, task: ScheduledTask, delay_s: float, round: int) -> ScheduledTask:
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
        totals.add_report(result)
        return Outcome.USED

    def state_dict(self) -> RoundsState:
        if self._next is not None:
            return self._next[1]
        return {
            "clock_s": self.clock_s,
            "tasks": self._tasks.count,
            "in_flight": [
                {key: getattr(task, name) for key, name in _TASK_FIELDS.items()} for task in self._in_flight.heap
            ],
            "selection": self._chooser.selection.state_dict(),
        }

    def load_state_dict(self, state: RoundsState) -> None:
        """Call it after the strategy's state is loaded."""
        self.clock_s, self._tasks.count = state["clock_s"], state["tasks"]
        self._chooser.selection.load_state_dict(state.get("selection", {}))
        in_format_1: dict[str, Any] = {
            "download_bytes": 0,
            "proximal": self._model.strategy.proximal,
            "instructions": None,
        }
        tasks = (in_format_1 | task for task in state["in_flight"])
        self._in_flight.heap = [
            ScheduledTask(**{name: task[key] for key, name in _TASK_FIELDS.items()}) for task in tasks
        ]
        self._busy = {task.client for task in self._in_flight.heap}
