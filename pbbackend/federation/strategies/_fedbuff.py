"""Buffered asynchronous aggregation (Nguyen et al., 2022)."""

import math

from torch import Tensor

from pbbackend.federation import Strategy, Update


class FedBuff(Strategy, pure=True):
    """Once `buffer` updates have arrived, w += server_lr * mean(delta / sqrt(1 + staleness))."""

    weighting = "uniform"

    def __init__(self, *, buffer: int = 10, server_lr: float = 1.0) -> None:
        self.buffer = buffer
        self.server_lr = server_lr

    def add(self, update: Update, weight: float) -> None:
        self.add_to_mean(update.delta, weight / math.sqrt(1 + update.staleness), weight=weight)

    def apply(self, weights: Tensor, mean_delta: Tensor) -> None:
        weights.add_(mean_delta, alpha=self.server_lr)
