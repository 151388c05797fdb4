"""What every engine is given."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from pbbackend._util import gpus
from pbbackend._util.raised import Raised
from pbbackend.config import Config
from pbbackend.log import Logger, Record, context
from pbbackend.log.routing import Forward, Route
from pbbackend.tracking.runs import scope
from pbbackend.training._leftovers import Leftovers
from pbbackend.training._reusable_model import ReusableModel
from pbbackend.training._shared_data import SharedData
from pbbackend.training._stepper import Parameters
from pbbackend.training._trainer import EPOCH_ENDED
from pbbackend.training.components import Components
from pbbackend.training.exchange import Download, Weights
from pbbackend.training.task import Assignment, Failed, Incompatible, Rejected, Task

_Result = TypeVar("_Result")


class Job(NamedTuple):
    assignment: Assignment
    download: Download
    start: Weights  # The download's, on the device.
    out: Path  # The run's folder.

    def fields(self, task: Task) -> dict[str, int]:
        """Of the records that are logged for that task."""
        fields = {"client": task.client, "round": self.assignment.round}
        return fields | {"attempt": self.assignment.attempt} if self.assignment.attempt > 1 else fields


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
    on_client_class: Leftovers
    shares_process: bool  # With the server, and the user's program.

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters.of(self.model.exchange, self.model.tensors)

    @property
    def logs_epochs(self) -> bool:
        return self.log.isEnabledFor(logging.DEBUG)

    def log_epoch(self, job: Job, task: Task, epoch: int, loss: float) -> None:
        self.log.debug(EPOCH_ENDED, epoch, loss, extra=job.fields(task))

    @contextlib.contextmanager
    def labelled(self, job: Job, task: Task) -> Iterator[None]:
        """Labels what is logged and tracked with the task."""
        round, attempt = job.assignment.round, job.assignment.attempt
        points = scope(round=round, client=task.client, task=task.number, attempt=attempt, route=self.route)
        with context(**job.fields(task)), points:
            yield

    def attempt(self, job: Job, task: Task, work: Callable[[], _Result]) -> _Result | Failed:
        """Runs `work` under the task's labels. If it raises, logs one error and returns the failure."""
        client, round, fields = task.client, job.assignment.round, job.fields(task)
        with self.labelled(job, task):
            try:
                return work()
            except Incompatible as error:
                self.log.error("the strategy cannot run with client %d: %s", client, str(error))
                return Failed(reason=str(error), ends_run=True)
            except Rejected as error:
                self.log.error("client %d is left out of round %d: %s", client, round, str(error))
                return Failed(reason=str(error))
            except (Exception, SystemExit) as error:
                if gpus.fault():  # Every later client would fail too. The stub ends, and its work is tried again.
                    raise
                raised = Raised.of(error)
                message = f"client {client} failed in round {round}: {raised.type_name}: {raised.text}"
                record = Record(raised.file, raised.line, logging.ERROR, message, logger=self.log.name, fields=fields)
                record.exception = raised.traceback
                Forward(self.route).emit([record])  # Not a log call, whose file and line would be this one.
                return Failed(reason=str(raised))
