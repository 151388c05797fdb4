"""SGD without torch.optim, because making any torch optimizer imports torch's compiler, which is slow."""

from collections.abc import Iterable

import torch
from torch import Tensor


class PlainSgd:
    """torch.optim.SGD's arithmetic, to the bit."""

    def __init__(self, parameters: Iterable[Tensor], *, lr: float, momentum: float, weight_decay: float) -> None:
        self._parameters = list(parameters)
        self.param_groups = [{"params": self._parameters, "lr": lr, "momentum": momentum}]
        self._lr, self._momentum, self._weight_decay = lr, momentum, weight_decay
        self._velocities: dict[Tensor, Tensor] = {}

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        with torch.no_grad():
            for parameter in self._parameters:
                if (gradient := parameter.grad) is not None:
                    parameter.add_(self._direction(parameter, gradient), alpha=-self._lr)

    def _direction(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        if self._weight_decay:
            gradient = gradient.add(parameter, alpha=self._weight_decay)
        if not self._momentum:
            return gradient
        if parameter in self._velocities:
            return self._velocities[parameter].mul_(self._momentum).add_(gradient)
        self._velocities[parameter] = gradient.clone()
        return self._velocities[parameter]
