"""The plain training loop: epochs of batches, with callbacks around each."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from pbbackend.errors import BadValue
from pbbackend.log import Logger
from pbbackend.training._batch_loss import BatchLoss, EpochSums
from pbbackend.training._gradient_terms import add_term, takes_terms
from pbbackend.training.batch import Batch, Loss, as_batch
from pbbackend.training.callbacks import Callbacks, Context, Event

_BATCH_NORMS = nn.BatchNorm1d.__bases__  # Every kind of batch normalisation derives from these.

EPOCH_ENDED = "epoch %d: loss %.4f"


def needs_two_samples(model: nn.Module) -> bool:
    """Batch normalisation cannot train on a batch of one."""
    return any(isinstance(module, _BATCH_NORMS) for module in model.modules())


def _replacement(value: object, size: int) -> Batch:
    if value is None:
        raise BadValue("a callback set context.batch to None, but it must be a batch to train on")
    return as_batch(value, size)


@dataclass(kw_only=True)
class Trainer:
    """Counts epochs and steps in `context`. `loss` is the mean over the last epoch that it completed."""

    model: nn.Module
    loss_fn: Loss
    optimizer: Any
    step: Callable[[Any], None]  # Steps the optimizer.
    reg: float  # Adds (reg / 2) |w - w_start|^2 to what is minimised.
    callbacks: Callbacks
    context: Context
    log: Logger
    loss: float
    loss_by_samples: float | None = None  # The same, but with each batch counted by its samples.
    only_with_gradient: bool = False  # For `reg`, as in `Stepper`.

    def train(self, epochs: int, batches: Callable[[], Iterable[Batch]]) -> None:
        context = self.context
        start = [parameter.detach().clone() for parameter in self.model.parameters()] if self.reg else []
        try:
            self.callbacks.fire(Event.ON_TRAIN_START, context)
            while context.epoch < epochs and context.stop_reason is None:
                context.epoch += 1
                self.callbacks.fire(Event.ON_EPOCH_START, context)
                self._train_epoch(batches(), start)
                self.callbacks.fire(Event.ON_EPOCH_END, context)
        except Exception as error:
            context.exception = error
            self.callbacks.fire(Event.ON_EXCEPTION, context)
            raise
        self.callbacks.fire(Event.ON_TRAIN_END, context)

    def _train_epoch(self, batches: Iterable[Batch], start: list[Tensor]) -> None:
        model, context = self.model, self.context
        model.train()
        losses = EpochSums()
        is_watched = any(map(self.callbacks.listening_to, (Event.ON_BATCH_START, Event.ON_BATCH_END)))
        for batch in batches:
            context.batch = batch
            self.callbacks.fire(Event.ON_BATCH_START, context)
            if context.batch is not batch:
                batch = _replacement(context.batch, batch.size)
                context.batch = batch
            self.optimizer.zero_grad()
            scored = BatchLoss(batch, model, self.loss_fn, is_training=True)
            scored.loss.backward()  # type: ignore[no-untyped-call]
            for parameter, origin in zip(model.parameters(), start, strict=True) if start else ():
                if takes_terms(parameter, only_with_gradient=self.only_with_gradient):
                    add_term(parameter, parameter.detach() - origin, self.reg)
            self.step(self.optimizer)
            context.global_step += 1
            if (value := scored.loss.item() if is_watched or scored.loss.is_cpu else None) is not None:
                context.metrics = {**context.metrics, "loss": value}
            losses.add(scored, value)
            del scored  # Its output would stay in memory beside the next batch's.
            self.callbacks.fire(Event.ON_BATCH_END, context)
            if context.stop_reason is not None:
                break
        sums = losses.total()
        self.loss, self.loss_by_samples = math.nan if sums.mean is None else sums.mean, sums.mean_by_samples
        context.metrics = {**context.metrics, "loss": self.loss}
        self.log.debug(EPOCH_ENDED, context.epoch, self.loss)
