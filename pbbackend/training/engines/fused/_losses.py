"""The gradient of each client's loss in a step, and the clients' mean losses over an epoch."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pbbackend._util import seeds
from pbbackend.training._batch_loss import IGNORED, BatchLoss, EpochSums
from pbbackend.training.batch import Loss, Pair
from pbbackend.training.engines.fused._batches import Layout
from pbbackend.training.engines.fused._program import Step
from pbbackend.training.engines.fused._purity import PureCall
from pbbackend.training.engines.fused._trace import VALUE_READS, name_of

_NO_MODEL = nn.Identity()


class MeanLoss(NamedTuple):
    """As `Trainer` has them."""

    loss: float
    by_samples: float | None


class EpochLoss(Protocol):
    needs_autograd: bool

    def gradient(self, number: int, step: Step, output: Tensor) -> Tensor:
        """`number` counts the epoch's steps from 0."""

    def means(self) -> list[MeanLoss]: ...


def loss_for_epoch(loss_fn: Loss, layout: Layout, targets: Tensor, output_shape: tuple[int, ...]) -> EpochLoss:
    """`targets` has an element for each row of each step. `output_shape` is that of a sample."""
    takes_logits = _is_default(loss_fn, functional.cross_entropy, nn.CrossEntropyLoss)
    if (
        (takes_logits or _is_default(loss_fn, functional.nll_loss, nn.NLLLoss))
        and (len(output_shape), targets.ndim, targets.dtype) == (1, 1, torch.int64)
        and all(0 <= each < output_shape[0] for each in torch.stack(targets.aminmax()).tolist())
    ):
        return _ClassLoss(layout, targets, takes_logits=takes_logits)
    return _AnyLoss(loss_fn, layout, targets)


def _is_default(loss_fn: Any, function: Loss, kind: type[nn.Module]) -> bool:
    if type(loss_fn) is not kind:
        return loss_fn is function
    settings = loss_fn.reduction, loss_fn.ignore_index, getattr(loss_fn, "label_smoothing", 0)
    return loss_fn.weight is None and settings == ("mean", IGNORED, 0)


def _take_next(tensors: Iterator[Tensor], out: Tensor | None = None) -> Tensor:
    return next(tensors) if out is None else out.copy_(next(tensors))


class _ClassLoss:
    """Plain cross entropy, for all clients at once."""

    needs_autograd = False

    def __init__(self, layout: Layout, targets: Tensor, *, takes_logits: bool) -> None:
        self._layout = layout
        self._takes_logits = takes_logits
        self._classes = iter(targets.unsqueeze(1).split_with_sizes(layout.rows))
        self._log_likelihoods: list[Tensor] = []

    def gradient(self, number: int, step: Step, output: Tensor) -> Tensor:
        shares, negated_shares = self._layout.shares_like(output)[number]
        classes = step.compute(_take_next, self._classes)
        logs = step.compute(torch.log_softmax, output, 1) if self._takes_logits else output
        step.change(lambda: self._log_likelihoods.append(logs.gather(1, classes)))
        gradient = logs if self._takes_logits else torch.empty_like(output)
        step.change(gradient.exp_ if self._takes_logits else gradient.zero_)
        step.change(gradient.mul_, shares)
        step.change(gradient.scatter_add_, 1, classes, negated_shares)
        return gradient

    def means(self) -> list[MeanLoss]:
        owners, clients = self._layout.owners, len(self._layout.steps)
        sums = np.bincount(owners, torch.cat(self._log_likelihoods).cpu().numpy().ravel())[:clients]
        return [MeanLoss(mean, mean) for mean in (0 - sums / np.bincount(owners)[:clients]).tolist()]


class _AnyLoss:
    """Calls the loss on each client's batch, as the reference does."""

    needs_autograd = True

    def __init__(self, loss_fn: Loss, layout: Layout, targets: Tensor) -> None:
        self._loss_fn = loss_fn
        self._targets = targets.split_with_sizes(layout.rows)
        self._sums = [EpochSums() for _ in layout.steps]

    def gradient(self, number: int, step: Step, output: Tensor) -> Tensor:
        gradient = torch.zeros_like(output)
        by_client = map(step.by_client, (output, self._targets[number], gradient))
        for sums, (rows, targets, place) in zip(self._sums, zip(*by_client, strict=True), strict=False):
            leaf = rows.detach().requires_grad_()
            with torch.enable_grad():
                batch = Pair(leaf.clone(memory_format=torch.contiguous_format), targets.clone())
                scored = BatchLoss(batch, _NO_MODEL, self._loss_fn, is_training=True)
                place.copy_(torch.autograd.grad(scored.loss, leaf)[0])
            sums.add(scored)
        return gradient

    def means(self) -> list[MeanLoss]:
        totals = map(EpochSums.total, self._sums)
        return [MeanLoss(math.nan if each.mean is None else each.mean, each.mean_by_samples) for each in totals]


def check_loss(loss_fn: Loss, output: Tensor, targets: Tensor) -> None:
    """Raises Unsupported unless it depends on its arguments alone, since the clients of a stack take turns with it."""
    _LossWatcher(output, targets).run(loss_fn, output, targets)


class _LossWatcher(PureCall):
    def __init__(self, *arguments: Tensor) -> None:
        super().__init__("the loss")
        self._made = {id(tensor): tensor for tensor in arguments}

    def on_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, is_in_place = name_of(function)
        if name in VALUE_READS:
            self.refuse("reads a tensor's value in Python, as control flow does")
        if any(isinstance(each, nn.Parameter) for each in (*args, *kwargs.values())):
            self.refuse("uses a parameter")
        if is_in_place and id(args[0]) not in self._made:
            self.refuse("changes a tensor that it keeps")
        drawn = seeds.torch_states()
        result = function(*args, **kwargs)
        if not all(map(torch.equal, drawn, seeds.torch_states())):
            seeds.set_torch_states(drawn)
            self.refuse("draws random numbers")
        if (
            isinstance(result, Tensor)
            and result.is_leaf == (not result.requires_grad)
            and name not in ("getitem", "data")
        ):
            self._made[id(result)] = result
        return result
