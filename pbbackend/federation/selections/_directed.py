"""FLSim's directed server: each round takes the clients whose profiles point the way that the model last moved."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from pbbackend.config import Config
from pbbackend.federation import Candidates
from pbbackend.federation.selections._profiles import ByProfile

_PENALTY = 0.9


class Directed(ByProfile, pure=True):
    """A client scores the cosine between the two, times 0.9 for each round in a row in which it has been chosen."""

    profiling = "apply"

    def start(self, weights: Tensor, config: Config) -> None:
        super().start(weights, config)
        self.previous, self.streaks = weights.clone(), np.zeros(config.clients.total, np.int64)

    def choose_clients(self, count: int, candidates: Candidates) -> list[int]:
        if (profiles := self.take_profiles()) is not None:
            self.directions = functional.normalize(profiles, out=profiles)
        cosines = self.directions @ functional.normalize(candidates.weights - self.previous, dim=0)
        self.previous.copy_(candidates.weights)
        chosen = candidates.best(count, cosines.numpy() * _PENALTY**self.streaks)
        self.streaks = np.where(np.isin(np.arange(candidates.total), chosen), self.streaks + 1, 0)
        return chosen
