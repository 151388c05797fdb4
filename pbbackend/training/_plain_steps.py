"""Checks that an optimizer's steps are `w -= lr * gradient`, for a strategy that infers gradients from an update."""

from typing import Any

import torch
from torch import Tensor

from pbbackend.training._sgd import PlainSgd
from pbbackend.training.task import Incompatible

_ROUNDING_ERRORS = 8


class PlainStepCheck:
    """torch's SGD is judged by its settings, and any other optimizer by what each step does."""

    def __init__(self) -> None:
        self._expected: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # A parameter, its old value and its step.
        self._kind = ""

    def before_step(self, optimizer: Any, group: dict[str, Any], parameter: Tensor, scale: float) -> None:
        """`scale` is the factor by which the gradient is still too large."""
        self._kind = type(optimizer).__name__
        for setting in "momentum", "maximize":
            if group.get(setting):
                raise self._refusal(f"has {setting}={group[setting]}")
        if group.get("lr") is None:
            raise self._refusal('has no "lr" in its param_groups')
        if type(optimizer) not in (PlainSgd, torch.optim.SGD) and parameter.grad is not None:
            step = (parameter * group.get("weight_decay", 0.0) + parameter.grad / scale) * group["lr"]
            self._expected[id(parameter)] = parameter, parameter.clone(), step

    @torch.no_grad()
    def after_step(self) -> None:
        while self._expected:
            parameter, before, step = self._expected.popitem()[1]
            precision = torch.finfo(parameter.dtype)
            allowed = _ROUNDING_ERRORS * precision.eps * (before.abs() + step.abs()) + precision.tiny
            if ((before - step - parameter).abs() > allowed).any():
                raise self._refusal("takes other steps")

    def _refusal(self, what: str) -> Incompatible:
        return Incompatible(f"it needs plain SGD, w -= lr * gradient, but the client's optimizer {self._kind} {what}")
