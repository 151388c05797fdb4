"""Krum and Multi-Krum (Blanchard et al., 2017). It holds a round's updates in memory."""

import itertools

import torch
from torch import Tensor

from pbbackend.config import Config
from pbbackend.errors import BadValue, ConfigError
from pbbackend.federation import Strategy, Update


class Krum(Strategy):
    """w += the mean of the `keep` updates whose squared distances to their n - byzantine - 2 nearest sum lowest."""

    weighting = "uniform"

    def __init__(self, *, byzantine: int = 1, keep: int = 1) -> None:
        if byzantine < 0 or keep < 1:
            raise BadValue(f"byzantine is {byzantine} and keep is {keep}, but they must be at least 0 and 1")
        self.byzantine = byzantine
        self.keep = keep

    def start(self, weights: Tensor, config: Config) -> None:
        count, needed = self.buffer or config.clients.per_round, max(2 * self.byzantine + 3, self.byzantine + self.keep)
        if count < needed:
            raise ConfigError(
                f"strategy.byzantine is {self.byzantine} and strategy.keep is {self.keep}, for which Krum needs "
                f"{needed} updates, but clients.per_round gives only {count}"
            )
        self._deltas: list[Tensor] = []

    def add(self, update: Update, weight: float) -> None:
        self._deltas.append(update.delta)

    def step(self, weights: Tensor) -> None:
        deltas, self._deltas = self._deltas, []
        count = len(deltas)
        squares = torch.zeros(count, count, dtype=torch.float64)
        for i, j in itertools.combinations(range(count), 2):
            squares[i, j] = squares[j, i] = torch.dist(deltas[i], deltas[j]).double().square()
        # Failures and drop-outs may have left fewer updates than `start` asked for.
        neighbours, keep = max(count - self.byzantine - 2, 1), max(min(self.keep, count - self.byzantine), 1)
        scores = squares.sort().values[:, 1 : 1 + neighbours].sum(dim=1)
        best = scores.argsort(stable=True)[:keep].tolist()
        self.apply(weights, torch.stack([deltas[i] for i in best]).mean(dim=0))
