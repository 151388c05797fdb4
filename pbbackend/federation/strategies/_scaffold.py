"""SCAFFOLD (Karimireddy et al., 2020, algorithm 1 with option II)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pbbackend.config import Config
from pbbackend.errors import ConfigError
from pbbackend.federation import Strategy, Update
from pbbackend.training import ClientHalf, Correction


class ControlVariate(ClientHalf):
    """y -= lr * (g - c_i + c) in each of K steps, then c_i += -c + (x - y) / (K * lr), with lr their mean rate."""

    def begin(self, start: Tensor, instructions: Mapping[str, Any], state: dict[str, Any]) -> Correction:
        self.c, self.assumed_lr = instructions["c"], instructions.get("assumed_lr")
        self.c_i = state.setdefault("c_i", torch.zeros_like(start))
        return Correction(shift=self.c - self.c_i, needs_plain_sgd=self.assumed_lr is None)

    def end(self, delta: Tensor, *, steps: int, lr: float | Tensor) -> dict[str, Tensor]:
        span = steps * (self.assumed_lr or lr)
        change = -self.c - delta / span
        if isinstance(span, Tensor) or not span:  # Nothing is known of the gradient of a parameter that took no step.
            change.masked_fill_(torch.as_tensor(span == 0), 0)
        self.c_i += change
        return {"c_i_change": change}


class Scaffold(Strategy, pure=True):
    """x += server_lr * mean(y - x), and c += the sum of the changes of c_i over the number of all clients."""

    weighting = "uniform"

    def __init__(self, *, server_lr: float = 1.0) -> None:
        self.server_lr = server_lr

    def start(self, weights: Tensor, config: Config) -> None:
        if config.train.momentum or config.train.optimizer in ("adam", "adamw"):
            raise ConfigError('Scaffold needs train.optimizer = "sgd" with no train.momentum')
        self._clients, self._train_lr = config.clients.total, config.train.lr
        self._assumed_lr: float | None = None
        self.c = torch.zeros_like(weights)

    def add(self, update: Update, weight: float) -> None:
        super().add(update, weight)
        self.c.add_(update.values["c_i_change"], alpha=1 / self._clients)  # This round's clients use a copy of c.

    def apply(self, weights: Tensor, mean_delta: Tensor) -> None:
        weights.add_(mean_delta, alpha=self.server_lr)

    def client_half(self) -> ClientHalf:
        return ControlVariate()

    def client_instructions(self) -> dict[str, Any]:
        return {"c": self.c} | ({"assumed_lr": self._assumed_lr} if self._assumed_lr else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A run of format 1 took every step to be at train.lr, and must end as it began."""
        super().load_state_dict({"_assumed_lr": self._train_lr, **state})
