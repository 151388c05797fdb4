"""Sweep: hands a plan's runs to a pool, with the data that they share, and writes the table of their results."""

import concurrent.futures
import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import writing
from pbbackend._runfolder.sweep import Row, read_grid, tabulate, write_grid, write_table
from pbbackend._util import gpus, portable
from pbbackend._util.machine import usable_cpus
from pbbackend.config import Config
from pbbackend.data import Dataset
from pbbackend.errors import Error, HubError, RunError
from pbbackend.federation._flower import is_flower
from pbbackend.federation._loading import info_of_first_weights, load_data, loading_key
from pbbackend.federation.executors import PoolSettings
from pbbackend.federation.sweep._plan import Plan, PlannedRun
from pbbackend.federation.sweep._queue import RunQueue
from pbbackend.federation.sweep._worker import finished_result
from pbbackend.ipc import Arena
from pbbackend.log import FileSink, LogHub
from pbbackend.pool.managed import ManagedPool

_POLL_S = 0.1
_WORKER = "pbbackend.federation.sweep._worker"


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a run ended. With no `error`, one that has not finished was stopped."""

    is_finished: bool = False
    error: str | None = None
    accuracy: float | None = None
    loss: float | None = None
    warnings: Sequence[str] = ()


class SweepObserver:
    def on_data(self, notes: Sequence[str]) -> None:
        """A data set has been read."""

    def on_progress(self, rounds: int) -> None:
        """Called a few times a second, with the rounds done so far. A run that has ended counts as whole."""

    def on_outcome(self, run: PlannedRun, outcome: Outcome) -> None:
        pass


class Sweep:
    def __init__(self, plan: Plan, out: Path) -> None:
        self.plan = plan
        self.out = out.expanduser().absolute()
        self.outcomes: dict[str, Outcome] = {}  # By the run's name.
        self._stop_asked = False
        self._shared: tuple[object, Arena | Error | None] = None, None  # The last data set, with its `loading_key`.

    def stop(self) -> None:
        """Stops the runs that are going as `Federation.stop` does, and starts no other. Safe in a signal handler."""
        self._stop_asked = True

    def run(self, observer: SweepObserver) -> list[Row]:
        """Resumes what the folder has of the plan, runs the rest, and returns the table. `outcomes` has failures."""
        runs, configs = self.plan.runs, [run.config for run in self.plan.runs]
        threads = max(config.runtime.threads for config in configs)
        workers = configs[0].runtime.stubs or gpus.count(configs[0].runtime.device) or max(usable_cpus() // threads, 1)
        workers = 1 if any(config.runtime.executor == "ray" for config in configs) else workers
        preload = {module for config in configs for module in PoolSettings.of(config, {}).preload}
        settings = PoolSettings(threads, [*sorted(preload), "pbbackend.federation._setup", _WORKER], len(runs))
        with self._claimed() as hub, Arena() as board:
            board.put({"rounds": np.zeros(len(runs), np.int64), "stop": np.zeros(1, np.int64)})
            pool = settings.launch(f"{_WORKER}:Worker", stubs=min(workers, len(runs)), hub=hub, args={"board": board})
            try:
                self._run_all(pool, board.view(), observer, workers)
            finally:
                pool.abort()  # The stubs hold nothing: each run has closed its own files.
            # A run that was refused or not reached may have left a result that this plan would not give.
            unfinished = [run.name for run in runs if not self.outcomes.get(run.name, Outcome()).is_finished]
            rows = tabulate(self.out, self.plan.grid, without=set(unfinished))
            write_table(self.out, rows, self.plan.grid)
        return rows

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[LogHub]:
        """The hub's hold on its file keeps a second sweep out of the folder."""
        if names.is_run(self.out):
            raise RunError(f"{self.out} holds a run, and a sweep needs a folder of its own")
        with writing(self.out):
            self.out.mkdir(parents=True, exist_ok=True)
        try:
            hub = LogHub([FileSink(self.out / names.SWEEP_LOG)], export=False).start(attach=False)
        except HubError as error:
            raise RunError(f"cannot start a sweep in {self.out}: {error}") from None
        with hub:
            if names.is_sweep(self.out) and any(self.out.glob(f"*/{names.HISTORY}")):
                self.plan.check_continues(read_grid(self.out), self.out)
            write_grid(self.out, self.plan.grid)
            self._log = hub.get_logger("pbbackend.sweep")
            yield hub

    def _run_all(self, pool: ManagedPool, board: Any, observer: SweepObserver, workers: int) -> None:
        runs, keys = self.plan.runs, [loading_key(run.config) for run in self.plan.runs]
        finished = {number for number, run in enumerate(runs) if finished_result(self.out / run.name, run.config)}
        queue, began_at = RunQueue(keys, finished, workers=workers), time.monotonic()
        going: dict[concurrent.futures.Future[Any], int] = {}

        def record(number: int, outcome: Outcome) -> None:
            run = runs[number]
            self.outcomes[run.name], board["rounds"][number] = outcome, run.config.train.rounds
            if outcome.error is not None:
                self._log.error("%s failed: %s", run.name, outcome.error)
            observer.on_outcome(run, outcome)

        while going or (queue.has_next(0) and not self._stop_asked):
            while queue.has_next(len(going)) and not self._stop_asked:
                number, cpus = queue.take(time.monotonic() - began_at)
                run = runs[number]
                if isinstance(data := self._data_of(run.config, keys[number], observer), Error):
                    record(number, Outcome(error=str(data)))
                else:
                    sections = _as_swept(run.config, cpus).to_dict()
                    going[pool.begin("run", [number, sections, self.out / run.name, data])] = number
            board["stop"][0] = self._stop_asked
            for future in concurrent.futures.wait(going, _POLL_S, concurrent.futures.FIRST_COMPLETED).done:
                error = future.exception()
                record(going.pop(future), Outcome(**future.result()) if error is None else Outcome(error=str(error)))
            observer.on_progress(int(board["rounds"].sum()))

    def _data_of(self, config: Config, key: object, observer: SweepObserver) -> Arena | Error | None:
        """None for a lazy data set or for Flower clients, where there is nothing to load ahead."""
        if is_flower(config, ()):
            return None
        if self._shared[0] != key:
            self._shared = None, None  # Its memory is free once the runs that use it have ended.
            try:
                dataset = load_data(config, None, {}, info_of_first_weights(config))
            except Error as error:
                self._shared = key, error
                return error
            if isinstance(dataset, Dataset):
                observer.on_data(dataset.notes)
                (arena := Arena()).put(portable.describe(dataset))
                self._shared = key, arena
            else:
                self._shared = key, None
        return self._shared[1]


def _as_swept(config: Config, stubs: int) -> Config:
    """A run's clients train in its own process, unless there are cores to spare or only a stub can limit their time."""
    if config.runtime.executor != "stubs":
        return config
    is_inline = stubs == 1 and config.clients.timeout_s is None
    change = {"executor": "inline"} if is_inline else {"stubs": min(stubs, config.clients.per_round)}
    return config.model_copy(update={"runtime": config.runtime.model_copy(update=change)})
