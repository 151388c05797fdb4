"""What every engine is given, and what it must do."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from pbbackend._util.raised import Raised
from pbbackend.config import Config
from pbbackend.log import Logger, Record, context
from pbbackend.log.routing import Forward, Route
from pbbackend.tracking.runs import scope
from pbbackend.training._reusable_model import ReusableModel
from pbbackend.training._shared_data import SharedData
from pbbackend.training.components import Components
from pbbackend.training.exchange import Download, Weights
from pbbackend.training.task import Failed, Incompatible, Rejected, Task, TaskResult, Trained


class Job(NamedTuple):
    task: Task
    update: Weights  # Shared memory, for the engine to fill.


class Engine(Protocol):
    def train(self, cohort: Sequence[Job], download: Download, *, out: Path) -> list[TaskResult]:
        """Returns a result for each job, in order. A client that fails does so alone. `out` is the run's folder."""


@dataclass(frozen=True, kw_only=True)
class Workspace:
    """What a stub keeps from task to task."""

    config: Config
    components: Components
    model: ReusableModel
    data: SharedData
    device: torch.device
    route: Route
    log: Logger

    def attempt(self, task: Task, work: Callable[[], Trained]) -> TaskResult:
        """Labels what `work` logs and tracks with the task. If it raises, logs one error and returns the failure."""
        client, round = task.client, task.round
        fields = {"client": client, "round": round} | ({"attempt": task.attempt} if task.attempt > 1 else {})
        points = scope(round=round, client=client, task=task.number, attempt=task.attempt, route=self.route)
        with context(**fields), points:
            try:
                return work()
            except Incompatible as error:
                self.log.error("the strategy cannot run with client %d: %s", client, str(error))
                return Failed(reason=str(error), ends_run=True)
            except Rejected as error:
                self.log.error("client %d is left out of round %d: %s", client, round, str(error))
                return Failed(reason=str(error))
            except (Exception, SystemExit) as error:
                raised = Raised.of(error)
                message = f"client {client} failed in round {round}: {raised.type_name}: {raised.text}"
                record = Record(raised.file, raised.line, logging.ERROR, message, logger=self.log.name, fields=fields)
                record.exception = raised.traceback
                Forward(self.route).emit([record])  # Not a log call, whose file and line would be this one.
                return Failed(reason=str(raised))
