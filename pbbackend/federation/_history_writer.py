"""Records each task and each round in the run's tables, its log and its trackers."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pbbackend._runfolder.checkpoints import TableSizes
from pbbackend._runfolder.tables import CLIENTS, HISTORY, TRAFFIC, Outcome, RoundRow, TaskRow
from pbbackend.federation._assignments import Completion
from pbbackend.federation._spread import spread
from pbbackend.federation._tasks import ScheduledTask
from pbbackend.log import LogHub
from pbbackend.tracking import TBWriter, runs
from pbbackend.training.task import Trained


class EndedTask(NamedTuple):
    task: ScheduledTask
    outcome: Outcome
    completion: Completion | None  # None if it was never run.
    staleness: int = 0


class HistoryWriter:
    def __init__(
        self, folder: Path, hub: LogHub, *, is_asynchronous: bool, counts_bytes: bool, sizes: TableSizes | None
    ) -> None:
        """`sizes` is what `sync` returned for the checkpoint that the run resumes from."""
        self.log = hub.get_logger("pbbackend.federation")
        self._route = hub.route
        self._is_asynchronous = is_asynchronous
        self._writer = TBWriter()
        self._task_points = runs.TaskPoints(hub.route)
        self._reported: dict[str, dict[int, float]] = {}  # In this round, by name and client.
        self._counts_bytes = counts_bytes
        self._bytes_up = self._bytes_down = 0  # In this round.
        with contextlib.ExitStack() as opened:
            self._rounds = HISTORY.writer(folder, keep_bytes=sizes["history"] if sizes else None)
            opened.callback(self._rounds.close)
            self._tasks = CLIENTS.writer(folder, keep_bytes=sizes["clients"] if sizes else None)
            opened.callback(self._tasks.close)
            self.close = opened.pop_all().close

    def scope(self, round: int) -> contextlib.AbstractContextManager[object]:
        """Inside it, tracking writers send to this run, as the server."""
        return runs.scope(round=round, route=self._route)

    def add_resume(self, round: int) -> None:
        runs.resumed(self._route, round=round)
        self.log.info("resuming after round %d", round)

    def add_end(self, *, finished: bool) -> None:
        runs.ended(self._route, state="finished" if finished else "stopped")

    def add_tasks(self, ended: Iterable[EndedTask], *, round: int) -> None:
        """`round` is the one in which they ended."""
        rows = []
        for task, outcome, completion, staleness in ended:
            report: tuple[Any, ...] = ()
            self._bytes_down += task.download_bytes
            if completion is None:
                fields = {"client": task.client, "round": round}
                self.log.info("client %d is %s", task.client, outcome.value, extra=fields)
            elif isinstance(result := completion.result, Trained):
                self._bytes_up += 0 if outcome is Outcome.LATE else completion.upload_bytes
                metrics = result.metrics and CLIENTS.with_free_names(result.metrics)
                report = result.num_samples, result.loss if result.has_loss else None, result.accuracy, metrics
                self._track(task, result, metrics, attempt=completion.attempt, round=round)
            else:
                runs.settle(self._route, round=round, task=task.number, attempt=None)
            rows.append(
                TaskRow(task.number, round, task.client, task.start_s, task.finish_s, staleness, outcome, *report)
            )
        self._tasks.extend(rows)

    def _track(
        self, task: ScheduledTask, result: Trained, metrics: Mapping[str, float], *, attempt: int, round: int
    ) -> None:
        scalars = {"client/loss": result.loss} if result.has_loss else {}
        for name, value in (metrics if result.accuracy is None else {"accuracy": result.accuracy, **metrics}).items():
            scalars[f"client/{name}"] = self._reported.setdefault(name, {})[task.client] = value
        labels = {"client": task.client, "round": task.round, "task": task.number, "attempt": attempt}
        # An asynchronous client can report twice in a round, and a curve takes one value a step.
        self._task_points.send(labels, scalars, step=task.number if self._is_asynchronous else round, ended_in=round)

    def take_client_spreads(self) -> dict[str, float]:
        """How the clients' accuracy and metrics are spread, in their latest reports since the last call."""
        reported, self._reported = self._reported, {}
        spreads = (spread(f"client_{name}", by_client.values()) for name, by_client in reported.items())
        return {name: value for each in spreads for name, value in each.items()}

    def add_round(self, row: RoundRow, *, of: int) -> None:
        traffic = dict(zip(TRAFFIC, (self._bytes_up, self._bytes_down), strict=True)) if self._counts_bytes else {}
        self._bytes_up = self._bytes_down = 0
        self._rounds.extend([row._replace(metrics={**traffic, **row.metrics})])
        self._rounds.flush()
        self._tasks.flush()
        with self.scope(row.round):
            for name, value in (row.measures | dict(row.metrics)).items():
                self._writer.add_scalar(f"server/{name}", value, row.round)
        text = ", ".join(f"{name} {value:.4f}" for name, value in row.measures.items())
        text = text or ("no scores" if row.reports else "no updates")
        self.log.info("round %d of %d: %s", row.round, of, text, extra={"round": row.round})

    def sync(self) -> TableSizes:
        return {"history": self._rounds.sync(), "clients": self._tasks.sync()}
