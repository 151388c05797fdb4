"""Client and Report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pbbackend._util import seeds
from pbbackend.config import Config
from pbbackend.log import get_logger
from pbbackend.training._callbacks import Callbacks, Context, Event
from pbbackend.training._links import Link
from pbbackend.training._samples import Samples
from pbbackend.training.components import Components, Loss

FIRST_LOSS = 10.0  # High, so that selection by loss tries unseen clients first.
_TEST_BATCH = 500
_DEFAULTS = Config()


@dataclass
class Report:
    """What a client sends back. `weights` is the model's whole state_dict; `accuracy` is on its own test split."""

    client_id: int
    num_samples: int
    weights: Mapping[str, Tensor]
    loss: float = FIRST_LOSS
    delay: float = 0.0
    accuracy: float | None = None


def measure(model: nn.Module, loss_fn: Loss, samples: Samples) -> tuple[float, float | None]:
    """Sums over the samples: of the loss, and of right answers if the targets are classes."""
    model.eval()
    loss, right = 0.0, None
    with torch.no_grad():
        for x, y in samples.batches(_TEST_BATCH):
            output = model(x)
            loss += float(loss_fn(output, y)) * len(y)
            if isinstance(output, Tensor) and not y.is_floating_point():
                if output.numel() == y.numel():  # One logit for two classes.
                    guesses = output.reshape(y.shape) > 0
                else:
                    guesses = output.argmax(1 if output.shape[2:] == y.shape[1:] else -1)
                right = (right or 0.0) + int((guesses == y).sum()) * len(y) / y.numel()
    return loss, right


class Client:
    """One client, for one task. Subclass it and override what you need.

    Each task makes a new object and calls, in this order: `set_link`, `set_delay`, `set_bias` or `set_shard` if the
    partition has them, `set_data`, `configure` or `async_configure`, `run` and `get_report`. What must last until the
    client's next task goes into `state`, which is kept only if the task succeeds.
    """

    def __init__(self, client_id: int) -> None:
        self.client_id = client_id
        self.config = _DEFAULTS
        self.round = 0
        self.state: dict[str, Any] = {}
        self.loss = FIRST_LOSS  # The mean over the last epoch that it trained, in this task or an earlier one.
        self.accuracy: float | None = None
        self.global_step = 0
        self.delay = 0.0
        self.log = get_logger("pbbackend.client")
        self._parts: Components | None = None
        self._callbacks = Callbacks()
        self._out = Path()

    def set_link(self, link: Link) -> None:
        self.link = link
        self.est_delay = link.est_delay

    def set_delay(self, delay: float) -> None:
        """Is told this task's virtual seconds, which the server has drawn."""
        self.delay = delay

    def set_bias(self, pref: int, bias: float) -> None:
        self.pref = pref
        self.bias = bias

    def set_shard(self, shard: Sequence[int]) -> None:
        self.shard = shard

    def set_data(self, data: Samples) -> None:
        """Sets `trainset` and `testset`. With clients.do_test, the same tail of a fixed shuffle is always held back."""
        self.data = self.trainset = data
        self.testset = data._part(slice(0))
        if self.config.clients.do_test and len(data) > 1:
            order = torch.from_numpy(
                seeds.generator(self.config.seed, "holdout", self.client_id).permutation(len(data))
            )
            held_back = min(max(math.floor(len(data) * self.config.clients.test_partition + 1e-9), 1), len(data) - 1)
            self.trainset, self.testset = data._part(order[:-held_back]), data._part(order[-held_back:])

    def configure(self, model: nn.Module) -> None:
        """Takes a model that holds the global weights, and sets `loss_fn` and a fresh `optimizer`."""
        parts = self._parts or Components(self.config, {})
        self.model = model
        self.loss_fn = parts.loss()
        self.optimizer = parts.optimizer(model.parameters(), unseen=type(self) is Client and self._parts is not None)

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
        context = Context(lambda: self.model, client_id=self.client_id, out=self._out)
        context.round, context.global_step = self.round, self.global_step
        start = [parameter.detach().clone() for parameter in self.model.parameters()] if reg else []
        try:
            self._callbacks.fire(Event.ON_TRAIN_START, context)
            while context.epoch < self.config.train.epochs and context._stop_reason is None:
                context.epoch += 1
                self._train_epoch(context, reg or 0.0, start)
        except Exception as error:
            context.exception = error
            self._callbacks.fire(Event.ON_EXCEPTION, context)
            raise
        self._callbacks.fire(Event.ON_TRAIN_END, context)
        self.log.info("trained on %d samples: loss %.4f", len(self.trainset), self.loss)

    def _train_epoch(self, context: Context, reg: float, start: list[Tensor]) -> None:
        model, optimizer, callbacks = self.model, self.optimizer, self._callbacks
        callbacks.fire(Event.ON_EPOCH_START, context)
        model.train()
        # Batch normalisation cannot train on one sample, so a last batch of one joins the batch before it.
        normalises = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
        total, seen = 0.0, 0
        for x, y in self.trainset._batches(self.config.train.batch_size, shuffle=True, avoid_single=normalises):
            context.batch = x, y
            callbacks.fire(Event.ON_BATCH_START, context)
            optimizer.zero_grad()
            loss = self.loss_fn(model(x), y)
            loss.backward()  # type: ignore[no-untyped-call]
            for parameter, origin in zip(model.parameters(), start, strict=True) if start else ():
                if parameter.grad is not None:
                    parameter.grad.add_(parameter.detach() - origin, alpha=reg)
            optimizer.step()
            context.global_step = self.global_step = self.global_step + 1
            context.metrics = {"loss": loss.item()}
            total, seen = total + context.metrics["loss"] * len(y), seen + len(y)
            callbacks.fire(Event.ON_BATCH_END, context)
            if context._stop_reason is not None:
                break
        self.loss = total / seen
        context.metrics = {"loss": self.loss}
        self.log.debug("epoch %d: loss %.4f", context.epoch, self.loss)
        callbacks.fire(Event.ON_EPOCH_END, context)

    def test(self) -> float | None:
        """The accuracy on `testset`, in 0..1. None if it is empty, or the targets are not classes."""
        _, right = measure(self.model, self.loss_fn, self.testset)
        return None if right is None else right / len(self.testset)

    def get_report(self) -> Report:
        return Report(self.client_id, len(self.trainset), self.model.state_dict(), self.loss, self.delay, self.accuracy)
