"""Client, the class through which users change what the reference engine does, and its Report."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from pbbackend._util import seeds
from pbbackend.config import Config
from pbbackend.log import get_logger
from pbbackend.training import evaluator
from pbbackend.training._own_optimizer import check_steps_model
from pbbackend.training._samples import Samples, as_samples
from pbbackend.training._stepper import Stepper
from pbbackend.training._trainer import Trainer, needs_two_samples
from pbbackend.training.batch import Batch
from pbbackend.training.callbacks import Callbacks, Context
from pbbackend.training.components import Components
from pbbackend.training.task import FIRST_LOSS, Link

_DEFAULTS = Config()

TRAINED = "trained on %d samples: loss %.4f"


@dataclass
class Report:
    """What a client sends back. `weights` is the model's whole state_dict; `accuracy` is on its own test split.

    `delay` is the task's virtual seconds, or 0 for those that the server drew. `values` go to the strategy.
    """

    client_id: int
    num_samples: int
    weights: Mapping[str, Tensor]
    loss: float = FIRST_LOSS
    delay: float = 0.0
    accuracy: float | None = None
    values: dict[str, Any] = field(default_factory=dict, kw_only=True)
    metrics: dict[str, float] = field(default_factory=dict, kw_only=True)  # If empty, the client's own are sent.


@dataclass(kw_only=True)
class EngineSetup:
    """What the reference engine gives a client. The defaults are for a client that is used outside a run."""

    components: Components | None = None
    callbacks: Callbacks = field(default_factory=Callbacks)
    stepper: Stepper | None = None
    out: Path = Path()
    selection_losses: dict[float, float | None] = field(default_factory=dict)  # By the loss that `train` set.
    data: Samples | None = None  # What `set_data` is called with.
    model: nn.Module | None = None  # What `configure` made the optimizer for.
    testset: Samples | None = None  # If the user gave one for this client.


class Client:
    """One client, for one task. Subclass it and override what you need.

    Each task makes a new object and calls, in this order: `set_link`, `set_delay`, `set_bias` or `set_shard` if the
    partition has them, `set_data`, `configure` or `async_configure`, `run` and `get_report`. What must last until the
    client's next task goes into `state`, which is kept only if the task succeeds.
    """

    # Set after `__init__`, unless that has set them.
    device: torch.device = torch.device("cpu")  # Where the model and the batches are.
    instructions: Mapping[str, Any] = MappingProxyType({})  # From the strategy, for this task.

    def __init__(self, client_id: int) -> None:
        self.client_id = client_id
        self.config = _DEFAULTS
        self.round = 0
        self.state: dict[str, Any] = {}
        self.loss = FIRST_LOSS  # The mean over the last epoch that it trained, in this task or an earlier one.
        self.accuracy: float | None = None
        if not hasattr(type(self), "metrics"):
            self.metrics: dict[str, float] = {}  # Numbers for the run's tables, its trackers and its strategy.
        self.global_step = 0
        self.delay = 0.0
        self.log = get_logger("pbbackend.client")
        self._engine_setup = EngineSetup()

    def set_link(self, link: Link) -> None:
        self.link = link
        self.est_delay = link.est_delay

    def set_delay(self, delay: float) -> None:
        """Keeps this task's virtual seconds, which the server has drawn. Changing `delay` changes virtual time."""
        self.delay = delay

    def set_bias(self, pref: int, bias: float) -> None:
        self.pref = pref
        self.bias = bias

    def set_shard(self, shard: Sequence[int]) -> None:
        self.shard = shard

    def set_data(self, data: Samples) -> None:
        """Sets `trainset` and `testset`.

        With clients.do_test, `testset` is the one given for this client, or else the same tail of a fixed shuffle.
        """
        self.data = self.trainset = data = as_samples(data, self._engine_setup.data)
        self.testset = data._subset(slice(0))
        if self._engine_setup.testset is not None:
            self.testset = self._engine_setup.testset
        elif self.config.clients.do_test and len(data) > 1:
            order = torch.from_numpy(
                seeds.generator(self.config.data.seed, "holdout", self.client_id).permutation(len(data))
            )
            held_back = min(max(math.floor(len(data) * self.config.clients.test_partition + 1e-9), 1), len(data) - 1)
            self.trainset, self.testset = data._subset(order[:-held_back]), data._subset(order[-held_back:])

    def configure(self, model: nn.Module) -> None:
        """Takes a model that holds the global weights, and sets `loss_fn` and a fresh `optimizer`."""
        given = self._engine_setup.components
        components = given or Components(self.config, {})
        self.model = self._engine_setup.model = model
        self.loss_fn = components.loss()
        is_private = type(self) is Client and given is not None
        self.optimizer = components.optimizer(model.parameters(), lr=self.config.train.lr, is_private=is_private)

    def async_configure(self, model: nn.Module, version: int) -> None:
        """The model holds the version that this client downloaded, which may be old by the time that it reports."""
        self.version = version
        self.configure(model)

    def run(self) -> None:
        self.train()
        if len(self.testset):
            self.accuracy = self.test()

    def train(self, reg: float | None = None) -> None:
        """Runs train.epochs over `trainset`. `reg` adds (reg / 2) |w - w_start|^2 to what is minimised.

        A strategy's own proximal term or correction needs no help: it applies in the `step` of any optimizer.
        """
        if type(self) is not Client:
            check_steps_model(self.optimizer, self._engine_setup.model, self.model)
        context = Context(lambda: self.model, client_id=self.client_id, out=self._engine_setup.out)
        context.round, context.global_step = self.round, self.global_step
        components = self._engine_setup.components
        trainer = Trainer(
            model=self.model,
            loss_fn=self.loss_fn,
            optimizer=self.optimizer,
            step=self.__step,
            reg=reg or 0.0,
            callbacks=self._engine_setup.callbacks,
            context=context,
            log=self.log,
            loss=self.loss,
            only_with_gradient=components is not None and components.began_in_format_1,
        )
        try:
            trainer.train(self.config.train.epochs, self.__batches)
        finally:
            self.loss = trainer.loss
        self._engine_setup.selection_losses = {trainer.loss: trainer.loss_by_samples}
        self.__add_metrics({name: value for name, value in context.metrics.items() if name != "loss"})
        self.log.info(TRAINED, len(self.trainset), self.loss)

    def __batches(self) -> Iterable[Batch]:
        size = self.config.train.batch_size
        samples = as_samples(self.trainset, self._engine_setup.data)
        return samples.batches(size, shuffle=True, avoid_single=needs_two_samples(self.model))

    def __step(self, optimizer: Any) -> None:
        optimizer.step() if self._engine_setup.stepper is None else self._engine_setup.stepper.step(optimizer)
        self.global_step += 1

    def correct_gradients(self, model: nn.Module | None = None, *, lr: float) -> None:
        """Adds the strategy's term to the gradients, for one step at the rate `lr`.

        Call it just before each step that is taken by hand, or on a `model` that is a copy of the one that was given.
        """
        if self._engine_setup.stepper is not None:
            self._engine_setup.stepper.correct_by_hand(model, lr)

    def test(self) -> float | None:
        """The accuracy on `testset`, in 0..1, if it has one. Adds `test_loss` and the run's metrics to `metrics`."""
        metrics = (self._engine_setup.components or Components(self.config, {})).metrics
        batches = as_samples(self.testset, self._engine_setup.data)._batches_to_score(self.config.train.batch_size)
        score = evaluator.evaluate(self.model, self.loss_fn, batches, metrics)
        values = score.as_metrics(metrics, lambda failure: self.log.warning("%s", str(failure)))
        accuracy = values.pop("accuracy", math.nan)
        self.__add_metrics({"test_loss" if name == "loss" else name: value for name, value in values.items()})
        return accuracy if math.isfinite(accuracy) else None

    def __add_metrics(self, values: Mapping[str, float]) -> None:
        if isinstance(self.metrics, dict):  # A subclass may have its own use for the name.
            self.metrics.update(values)

    def get_report(self) -> Report:
        weights, metrics = self.model.state_dict(), self.metrics
        return Report(
            self.client_id, len(self.trainset), weights, self.loss, self.delay, self.accuracy, metrics=metrics
        )
