"""One task through the methods of `Client`: setting it up, and turning its report into an update."""

import contextlib
import copy
import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import torch

from pbbackend._runfolder import state_files
from pbbackend._runfolder.client_states import ClientState
from pbbackend._util import portable, seeds
from pbbackend.errors import BadType
from pbbackend.training import _devices
from pbbackend.training._client import TRAINED, Client, EngineSetup, Report
from pbbackend.training._own_optimizer import SettingsWatch, noting_rates
from pbbackend.training._stepper import Stepper
from pbbackend.training.correction import ClientHalf
from pbbackend.training.engines._workspace import Job, Workspace
from pbbackend.training.exchange import Weights
from pbbackend.training.metrics import reported_numbers
from pbbackend.training.task import Link, Rejected, Task, Trained
from pbbackend.training.transform import OutgoingUpdate

_LONGEST_DELAY_S = 1e30


class ClientRun:
    """Making it resets the workspace's model and seeds the global generators, for this client."""

    def __init__(self, workspace: Workspace, job: Job, task: Task) -> None:
        assignment, start = job.assignment, job.download.weights
        self._workspace, self._job, self._task = workspace, job, task
        self._half: ClientHalf = portable.restore(assignment.client_half) if assignment.client_half else ClientHalf()
        self._transforms = portable.restore(assignment.transforms) if assignment.transforms else []
        kept = self._kept = ClientState.from_bytes(task.state)
        self._is_on_gpu = workspace.device != _devices.CPU
        if self._is_on_gpu:
            parts = kept.state, kept.callbacks
            kept.state, kept.callbacks = _devices.state_on(workspace.device, parts, on_cpu=kept.on_cpu)
        model = workspace.model.reset_to(job.start, kept.local)
        seeds.reseed(workspace.config.seed, "train", assignment.draw, task.client)
        self._setup = EngineSetup(components=workspace.components, out=job.out)
        instructions = {
            **job.download.instructions,
            **(state_files.loads(task.instructions) if task.instructions else {}),
        }
        self._client = self._make_client(instructions)
        self.callbacks = self._setup.callbacks
        if assignment.is_asynchronous:
            self._client.async_configure(model, assignment.version)
        else:
            self._client.configure(model)

        correction = self._half.begin(start.parameters, instructions, self._kept.correction)
        if task.proximal:
            correction = dataclasses.replace(correction, proximal=correction.proximal + task.proximal)
        self.correction = correction
        self._rates: set[float] = set()
        self._stepper = self._setup.stepper = Stepper(
            correction,
            job.start.parameters,
            workspace.parameters,
            only_with_gradient=workspace.components.began_in_format_1,
        )
        self._settings = SettingsWatch(workspace.config, has_own_optimizer=workspace.components.has_own_optimizer())

    def _make_client(self, instructions: dict[str, Any]) -> Client:
        workspace, task, kept, setup = self._workspace, self._task, self._kept, self._setup
        workspace.on_client_class.remove()
        client: Client = (workspace.components.client_class() or Client)(task.client)
        client.config, client.round, client.log = workspace.config, self._job.assignment.round, workspace.log
        if (
            lr := self._job.assignment.lr
        ) != workspace.config.train.lr:  # A user's own loop looks for it in the config.
            train = workspace.config.train.model_copy(update={"lr": lr})
            client.config = workspace.config.model_copy(update={"train": train})
        vars(client).setdefault("device", workspace.device)
        if type(client) is not Client:  # A copy, since other clients read the same memory.
            own = copy.deepcopy(instructions)
            own = _devices.state_on(workspace.device, own, on_cpu=()) if self._is_on_gpu else own
            vars(client).setdefault("instructions", own)
        client.loss, client.global_step = task.loss, task.global_step
        client.state = client.state if kept.state is None else kept.state
        client._engine_setup, setup.callbacks = setup, workspace.components.client_callbacks()
        setup.callbacks.load_state_dict(kept.callbacks)
        client.set_link(Link(task.mean_speed, task.est_delay))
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

    def train(self) -> None:
        has_own_loop = type(self._client) is not Client
        runs_own_code = has_own_loop or self.callbacks or self._workspace.components.has_own_optimizer()
        with contextlib.ExitStack() as hooks:
            if runs_own_code:
                hooks.enter_context(self._stepper.in_every_step(has_own_loop=has_own_loop))
            if has_own_loop and self._workspace.config.train.lr_varies:
                hooks.enter_context(noting_rates(self._rates, self._workspace.parameters.names))
            if has_own_loop and self._job.assignment.round == 1:
                hooks.enter_context(self._settings.watching())
            self._client.run()

    @property
    def training_rows(self) -> torch.Tensor:
        return self._client.trainset._rows

    def take_training(
        self, loss: float, by_samples: float | None, metrics: Mapping[str, float], *, steps: int, names: Collection[str]
    ) -> None:
        """In place of `train`, once another engine has trained the model. `names` are the stepped parameters."""
        client = self._client
        client.loss, self._setup.selection_losses = loss, {loss: by_samples}
        client.global_step += steps
        client.metrics.update({name: value for name, value in metrics.items() if name != "loss"})
        client.log.info(TRAINED, len(client.trainset), loss)
        self._stepper.count_steps(names, steps, client.config.train.lr)
        if len(client.testset):
            client.accuracy = client.test()

    def finish(self, update: Weights) -> Trained:
        """Fills `update`. Raises Rejected if the report cannot be used."""
        workspace, client, kept, stepper = self._workspace, self._client, self._kept, self._stepper
        start, exchange = self._job.download.weights, workspace.model.exchange
        report = client.get_report()
        measures = _checked_measures(report)
        own = report.metrics or client.metrics
        measures["metrics"] = reported_numbers(own, source="the client's metrics", log=workspace.log)
        measures["selection_loss"] = self._setup.selection_losses.get(measures["loss"])
        # On a GPU it is put together there, and then fetched whole.
        written = Weights(*map(torch.empty_like, self._job.start)) if self._is_on_gpu else update
        exchange.write_update(dict(report.weights), self._job.start, written)
        for vector, on_gpu in zip(update, written, strict=True) if self._is_on_gpu else ():
            vector.copy_(on_gpu)
        kept.local = workspace.model.local_values(report.weights, getattr(client, "model", None))
        if not workspace.components.began_in_format_1:
            stepper.check_reached(update.parameters)
            measures["dropped"] = self._settings.dropped
            measures["delay_s"] = _checked_delay(report, self._task)
            measures["has_loss"] = report.loss is not self._task.loss and report.loss is not Report.loss
        if self._rates:
            measures["rates"] = self._job.assignment.lr, math.fsum(self._rates)
        lr = stepper.mean_rate() if stepper.steps else client.config.train.lr
        values = _checked_values(report) | self._half.end(update.parameters, steps=stepper.steps, lr=lr)
        exchange.check_finite(update, start)
        for transform in self._transforms:
            transform.on_client(OutgoingUpdate(update, start, exchange, kept.transforms))
        kept.state, kept.callbacks = client.state, self._setup.callbacks.state_dict()
        kept.on_cpu = _devices.places_on_cpu((kept.state, kept.callbacks)) if self._is_on_gpu else []
        return Trained(**measures, values=values, global_step=int(client.global_step), state=kept.to_bytes())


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
