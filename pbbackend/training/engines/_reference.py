"""The reference engine: one client at a time, through the methods of `Client`. It runs any model and any subclass."""

import contextlib
import copy
import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pbbackend._runfolder import state_files
from pbbackend._runfolder.client_states import ClientState
from pbbackend._util import portable, seeds
from pbbackend.errors import BadType
from pbbackend.training._client import Client, EngineSetup, Report
from pbbackend.training._stepper import Parameters, Stepper
from pbbackend.training.correction import ClientHalf
from pbbackend.training.engines._engine import Job, Workspace
from pbbackend.training.exchange import Download
from pbbackend.training.metrics import reported_numbers
from pbbackend.training.task import Rejected, Task, TaskResult, Trained
from pbbackend.training.transform import OutgoingUpdate

_LONGEST_DELAY_S = 1e30


class ReferenceEngine:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._client_class = workspace.components.client_class() or Client
        self._parameters = Parameters.of(workspace.model.exchange, workspace.model.tensors)

    def train(self, cohort: Sequence[Job], download: Download, *, out: Path) -> list[TaskResult]:
        try:
            return [self._workspace.attempt(job.task, partial(self._train, job, download, out)) for job in cohort]
        finally:
            self._workspace.model.drop_gradients()

    def _train(self, job: Job, download: Download, out: Path) -> Trained:
        task, start, workspace = job.task, download.weights, self._workspace
        half: ClientHalf = portable.restore(task.client_half)
        transforms = portable.restore(task.transforms)
        kept = ClientState.from_bytes(task.state)
        model = workspace.model.reset_to(start, kept.local)
        seeds.reseed(workspace.config.seed, "train", task.draw, task.client)
        setup = EngineSetup(components=workspace.components, out=out)
        instructions = {**download.instructions, **(state_files.loads(task.instructions) if task.instructions else {})}
        client = self._make_client(task, kept, setup, instructions)
        if task.is_asynchronous:
            client.async_configure(model, task.version)
        else:
            client.configure(model)

        correction = half.begin(start.parameters, instructions, kept.correction)
        if task.proximal:
            correction = dataclasses.replace(correction, proximal=correction.proximal + task.proximal)
        stepper = setup.stepper = Stepper(correction, start.parameters, self._parameters)
        has_own_loop = type(client) is not Client
        runs_own_code = has_own_loop or setup.callbacks or workspace.components.has_own_optimizer()
        with stepper.in_every_step(has_own_loop=has_own_loop) if runs_own_code else contextlib.nullcontext():
            client.run()
        report = client.get_report()

        measures = _checked_measures(report)
        own = report.metrics or client.metrics
        measures["metrics"] = reported_numbers(own, source="the client's metrics", log=workspace.log)
        measures["selection_loss"] = setup.selection_losses.get(measures["loss"])
        workspace.model.exchange.write_update(dict(report.weights), start, job.update)
        kept.local = workspace.model.local_values(report.weights, getattr(client, "model", None))
        if not workspace.components.began_in_format_1:
            stepper.check_reached(job.update.parameters)
            measures["delay_s"] = _checked_delay(report, task)
            measures["has_loss"] = report.loss is not task.loss and report.loss is not Report.loss
        lr = stepper.mean_rate() if stepper.steps else client.config.train.lr
        values = _checked_values(report) | half.end(job.update.parameters, steps=stepper.steps, lr=lr)
        for transform in transforms:
            transform.on_client(OutgoingUpdate(job.update, start, workspace.model.exchange, kept.transforms))
        kept.state, kept.callbacks = client.state, setup.callbacks.state_dict()
        return Trained(**measures, values=values, global_step=int(client.global_step), state=kept.to_bytes())

    def _make_client(self, task: Task, kept: ClientState, setup: EngineSetup, instructions: dict[str, Any]) -> Client:
        workspace = self._workspace
        client: Client = self._client_class(task.client)
        client.config, client.round, client.log = workspace.config, task.round, workspace.log
        if task.lr is not None:  # In the config, which is where a user's own loop looks for it.
            train = workspace.config.train.model_copy(update={"lr": task.lr})
            client.config = workspace.config.model_copy(update={"train": train})
        vars(client).setdefault("device", workspace.device)
        if type(client) is not Client:  # A copy, since other clients read the same memory.
            vars(client).setdefault("instructions", copy.deepcopy(instructions))
        client.loss, client.global_step = task.loss, task.global_step
        client.state = client.state if kept.state is None else kept.state
        client._engine_setup, setup.callbacks = setup, workspace.components.client_callbacks()
        setup.callbacks.load_state_dict(kept.callbacks)
        client.set_link(task.link)
        client.set_delay(task.delay_s)
        if task.preferred_label is not None:
            client.set_bias(task.preferred_label, workspace.config.data.primary)
        if task.shards is not None:
            client.set_shard(task.shards)
        setup.data = workspace.data.train_samples(task.rows, workspace.device)
        if workspace.config.clients.do_test:
            setup.testset = workspace.data.test_samples_of(task.client, workspace.device)
        client.set_data(setup.data)
        return client


def _checked_measures(report: object) -> dict[str, Any]:
    """The report's num_samples, loss and accuracy, as plain numbers."""
    if not isinstance(report, Report):
        raise Rejected(f"get_report() returned {type(report).__name__}, not a Report")
    values: dict[str, Any] = {}
    for name in "num_samples", "loss", "accuracy":
        value = getattr(report, name)
        value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
        is_number = isinstance(value, numbers.Real) and math.isfinite(value)
        if name == "num_samples" and not (is_number and value > 0):
            raise Rejected(f"its num_samples is {value!r}, but must be above 0")
        if not is_number and not (name == "accuracy" and value is None):
            raise Rejected(f"its {name} is {value!r}")
        values[name] = value if value is None else int(value) if isinstance(value, numbers.Integral) else float(value)
    return values


def _checked_delay(report: Report, task: Task) -> float | None:
    """None if the drawn delay stands."""
    delay = report.delay.item() if isinstance(report.delay, torch.Tensor) else report.delay
    if not delay or delay == task.delay_s:
        return None
    if not (isinstance(delay, numbers.Real) and 0 < delay < _LONGEST_DELAY_S):
        raise Rejected(f"its delay is {delay!r}, but must be from 0 to {_LONGEST_DELAY_S:g} seconds")
    return float(delay)


def _checked_values(report: Report) -> dict[str, Any]:
    """A copy, since the next task reuses the model's tensors."""
    if not isinstance(report.values, Mapping):
        raise Rejected(f"its values are {type(report.values).__name__}, not a dict")
    try:
        return dict(state_files.loads(state_files.dumps(report.values))) if report.values else {}
    except BadType as error:
        raise Rejected(f"its values cannot be sent: {error}") from None
