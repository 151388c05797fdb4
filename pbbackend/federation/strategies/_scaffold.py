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
    """y -= lr * (g - c_i + c) in each of K steps, then c_i += -c + (x - y) / (K * lr)."""

    def begin(self, start: Tensor, instructions: Mapping[str, Tensor], state: dict[str, Any]) -> Correction:
        self.c = instructions["c"]
        self.c_i = state.setdefault("c_i", torch.zeros_like(start))
        return Correction(proximal=self.proximal, shift=self.c - self.c_i)

    def end(self, delta: Tensor, *, steps: int, lr: float) -> dict[str, Tensor]:
        change = -self.c - delta / (steps * lr) if steps else torch.zeros_like(delta)
        self.c_i += change
        return {"c_i_change": change}


class Scaffold(Strategy, pure=True):
    """x += server_lr * mean(y - x), and c += the sum of the changes of c_i over the number of all clients."""

    weighting = "uniform"

    def __init__(self, *, server_lr: float = 1.0) -> None:
        self.server_lr = server_lr

    def start(self, weights: Tensor, config: Config) -> None:
        if config.train.momentum or config.train.optimizer != "sgd":
            raise ConfigError('Scaffold needs train.optimizer = "sgd" with no train.momentum')
        self._clients = config.clients.total
        self.c = torch.zeros_like(weights)

    def add(self, update: Update, weight: float) -> None:
        super().add(update, weight)
        self.c.add_(update.values["c_i_change"], alpha=1 / self._clients)  # This round's clients use a copy of c.

    def apply(self, weights: Tensor, mean_delta: Tensor) -> None:
        weights.add_(mean_delta, alpha=self.server_lr)

    def client_half(self) -> ClientHalf:
        return ControlVariate(proximal=self.proximal)

    def client_instructions(self) -> dict[str, Tensor]:
        return {"c": self.c}
