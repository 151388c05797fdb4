"""Sees which of torch's loss functions a loss calls, and with what.

An output's shape cannot say which axis has the classes, which targets are padding, or whether a number is a logit or a
probability. The arguments of `cross_entropy` or `binary_cross_entropy` do, wherever in the user's code the call is.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pbbackend.errors import BadValue

OVER_CLASSES = frozenset({functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss})
THRESHOLDS: Mapping[object, float] = {  # Above which an output means yes.
    functional.binary_cross_entropy: 0.5,
    functional.binary_cross_entropy_with_logits: 0.0,
    functional.multilabel_soft_margin_loss: 0.0,
}
_BROADCASTING = frozenset(
    {functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss}
    | {functional.poisson_nll_loss, functional.kl_div}
)
_LOSSES = OVER_CLASSES | THRESHOLDS.keys() | _BROADCASTING
_ARITHMETIC = frozenset(getattr(owner, name) for owner in (torch, Tensor) for name in ("add", "sub", "mul", "div"))
_ELEMENTWISE = _ARITHMETIC | {
    functional.gaussian_nll_loss,
    functional.soft_margin_loss,
    functional.hinge_embedding_loss,
}
_NEGLIGIBLE = 1e-3  # A focal loss gives a target with a loss below this no weight, though it is not padding.


@dataclass
class Term:
    """One call of one of torch's loss functions."""

    function: Callable[..., Tensor]
    scores: Tensor
    targets: Tensor
    options: Mapping[str, Any]  # In a compiled model, without those left at their defaults.
    result: Tensor
    gradient: Tensor | None = None  # Of the whole loss by `result`, if that has a value for each target.

    @property
    def has_class_numbers(self) -> bool:
        return self.function in OVER_CLASSES and not self.targets.is_floating_point()

    @property
    def is_mean(self) -> bool:
        reduction = "sum" if self.options.get("size_average") is False else self.options.get("reduction", "mean")
        return not self.result.ndim and reduction == "mean"

    @cached_property
    def shares(self) -> Tensor:
        """What each target adds to the divisor of torch's mean."""
        if not self.has_class_numbers:
            shape = self.targets.shape
            shape = shape[:1] + shape[2:] if self.function in OVER_CLASSES else shape
            return torch.ones(shape, dtype=torch.bool, device=self.result.device)
        used, weight = self.targets != self.options.get("ignore_index", -100), self.options.get("weight")
        if weight is None or self.function is functional.multi_margin_loss:
            return used  # type: ignore[no-any-return]
        return weight[self.targets.long() * used] * used  # type: ignore[no-any-return]

    @cached_property
    def unmasked(self) -> Tensor | None:
        """Which targets are left after any mask that the caller laid over `result`. None if that cannot be told."""
        used, gradient = self.shares != 0, self.gradient
        if gradient is None or gradient.shape != used.shape:
            return used
        if gradient.isnan().all() and self.result.isfinite().all():  # The mask left nothing to divide by.
            return torch.zeros_like(used)
        dropped, kept = self.result[used & (gradient == 0)], self.result[used & (gradient != 0)]
        if not len(dropped) or dropped.max() < _NEGLIGIBLE:
            return used
        if len(kept) and dropped.max() <= kept.min():  # As when a loss trains on the hardest targets only.
            return None
        return used & (gradient != 0)

    def keep_gradient(self, gradient: Tensor) -> None:
        self.gradient = gradient


class LossWatch(TorchFunctionMode):
    """Inside `with`, collects `terms`, and raises BadValue for a loss whose shapes would broadcast.

    `paired` is the output and the targets, which are also checked in plain arithmetic. Without `is_training`, a term
    with a value for each target turns gradients on, and `leaves` gets the tensor to take them by.
    """

    def __init__(self, *, is_training: bool) -> None:
        super().__init__()
        self.terms: list[Term] = []
        self.leaves: list[Tensor] = []
        self.last_result: Tensor | None = None
        self.paired: list[Tensor] = []
        self._is_training = is_training
        self._made_from: dict[int, tuple[Tensor, int]] = {}  # By id. Holding the tensor keeps that id its own.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LOSSES and len(args) == 2:
            return self._call_loss(func, args[0], args[1], kwargs or {})
        if self.paired and func in _ELEMENTWISE and len(args) >= 2:
            self._check_operands(*args[:2])
        result = func(*args, **(kwargs or {}))
        if self.paired and isinstance(result, Tensor):
            sources = [each for each in args if isinstance(each, Tensor) and each.ndim]
            if len(sources) == 1 and len(sources[0]) == result.numel() and (origin := self._origin_of(*sources)):
                self._made_from[id(result)] = result, origin
        return result

    def _origin_of(self, tensor: Tensor) -> int | None:
        """The id of the one of `paired` that it was computed from, value by value."""
        if any(each is tensor for each in self.paired):
            return id(tensor)
        return self._made_from.get(id(tensor), (None, None))[1]

    def _call_loss(self, function: Any, scores: Tensor, targets: Tensor, options: Mapping[str, Any]) -> Tensor:
        if function in THRESHOLDS:  # These take neither whole numbers nor a row for a column, which is how labels come.
            targets = targets if targets.is_floating_point() else targets.to(scores.dtype)
            if (*targets.shape, 1) == scores.shape or (*scores.shape, 1) == targets.shape:
                targets = targets.reshape(scores.shape)
        elif function in _BROADCASTING and _repeats_values(scores, targets):
            raise _broadcast_error(function.__name__, scores, targets)
        result: Tensor = function(scores, targets, **options)
        term = Term(function, scores.detach(), targets.detach(), options, result.detach().clone())
        self.terms.append(term)
        if result.ndim and not self._is_training:
            torch.set_grad_enabled(True)
            self.leaves.append(result.detach().requires_grad_())
            result = self.leaves[-1].clone()  # A leaf could not be changed in place.
        if result.ndim and result.requires_grad:
            result.register_hook(term.keep_gradient)  # type: ignore[no-untyped-call]
        self.last_result = result
        return result

    def _check_operands(self, first: object, second: object) -> None:
        """A column against a row. A tensor against itself is left alone: that is how pairs are ranked."""
        if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
            return
        row, column = (first, second) if first.ndim < second.ndim else (second, first)
        if row.ndim != 1 or len(row) < 2 or column.shape != (len(row), 1) or row.data_ptr() == column.data_ptr():
            return
        origins = {self._origin_of(row), self._origin_of(column)} - {None}
        if len(origins) == 2 or any(each is row or each is column for each in self.paired):
            raise _broadcast_error("the loss", first, second)


def _repeats_values(first: Tensor, second: Tensor) -> bool:
    """Broadcasting a constant, or adding axes of length 1, is no mistake."""
    if first.shape == second.shape or not first.ndim or not second.ndim:
        return False
    return math.prod(np.broadcast_shapes(first.shape, second.shape)) > min(first.numel(), second.numel())


def _broadcast_error(who: str, first: Tensor, second: Tensor) -> BadValue:
    both = np.broadcast_shapes(first.shape, second.shape)
    return BadValue(
        f"{who} compares shapes {tuple(first.shape)} and {tuple(second.shape)}, which would broadcast to {both}: "
        "give the output and the targets one shape, as with output.squeeze(-1), or use expand if you mean it"
    )
