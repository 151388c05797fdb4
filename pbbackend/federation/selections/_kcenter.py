"""FLSim's kcenter server: each round takes clients whose profiles lie far apart, and takes turns."""

import numpy as np

from pbbackend.federation import Candidates
from pbbackend.federation.selections._profiles import ByProfile, squared_distances


class KCenter(ByProfile, pure=True):
    """The first is drawn at random, and each next is the farthest from those chosen.

    Once too few are left for a round, all have a turn again.
    """

    def choose_clients(self, count: int, candidates: Candidates) -> list[int]:
        if (profiles := self.take_profiles()) is not None:
            self.squares, self.has_turn = squared_distances(profiles).numpy(), np.ones(candidates.total, bool)
        if self.has_turn.sum() < count:
            self.has_turn[:] = True
        chosen, nearest = [], np.full(candidates.total, np.inf)
        for _ in range(count):
            chosen += candidates.best(1, np.where(self.has_turn, nearest, -1))
            self.has_turn[chosen[-1]] = False
            nearest = np.minimum(nearest, self.squares[chosen[-1]])
        return chosen
