"""The coordinate-wise trimmed mean and median (Yin et al., 2018). Both hold a round's updates in memory."""

import math

import torch
from torch import Tensor

from pbbackend.config import Config
from pbbackend.errors import BadValue, ConfigError
from pbbackend.federation import Strategy, Update

_COLUMNS_AT_ONCE = 1 << 14  # Sorting takes several times the memory of what is sorted.


class TrimmedMean(Strategy):
    """w += the mean of each coordinate of the n updates, without its floor(trim * n) lowest and highest values."""

    weighting = "uniform"  # An attacker can claim any number of samples.
    trim = 0.0

    def __init__(self, *, trim: float = 0.2) -> None:
        if not 0 <= trim < 0.5:
            raise BadValue(f"trim is {trim!r}, but must be from 0 to under 0.5")
        self.trim = trim

    def start(self, weights: Tensor, config: Config) -> None:
        count = self.buffer or config.clients.per_round
        if self.trim and not self.cut(count):
            raise ConfigError(
                f"strategy.trim is {self.trim:g}, which trims none of {count} updates: raise it, or clients.per_round"
            )
        self._deltas: list[Tensor] = []
        self._buffers: list[Tensor] = []

    def cut(self, count: int) -> int:
        """How many values go at each end."""
        return min(math.floor(self.trim * count + 1e-9), (count - 1) // 2)

    def add(self, update: Update, weight: float) -> None:
        self._deltas.append(update.delta)
        self._buffers.append(update.buffers)

    def step(self, weights: Tensor) -> None:
        self.apply(weights, self._take_middle(self._deltas))

    def apply_buffers(self, buffers: Tensor, delta: Tensor) -> None:
        buffers.copy_(self._take_middle(self._buffers))

    def _take_middle(self, vectors: list[Tensor]) -> Tensor:
        kept = slice(self.cut(len(vectors)), len(vectors) - self.cut(len(vectors)))
        pieces = zip(*(torch.split(vector, _COLUMNS_AT_ONCE) for vector in vectors), strict=True)
        vectors.clear()
        return torch.cat([torch.stack(piece, dim=1).sort().values[:, kept].mean(dim=1) for piece in pieces])


class Median(TrimmedMean):
    """w += the median of each coordinate, which for an even number of updates is the mean of the middle two."""

    def __init__(self) -> None:
        """It has no options."""

    def cut(self, count: int) -> int:
        return (count - 1) // 2
