"""The clients that rank highest by their last loss, by their expected delay, or by both."""

import numpy as np
from numpy.typing import NDArray

from pbbackend.federation import Candidates, Selection

_DELAY_WEIGHT = 0.2


class ShortLatencyFirst(Selection, pure=True):
    def choose_clients(self, count: int, candidates: Candidates) -> list[int]:
        return candidates.best(count, -candidates.est_delays)


class HighLossFirst(Selection, pure=True):
    def choose_clients(self, count: int, candidates: Candidates) -> list[int]:
        return candidates.best(count, candidates.losses)


class ShortLatencyHighLossFirst(Selection, pure=True):
    def choose_clients(self, count: int, candidates: Candidates) -> list[int]:
        scores = _normalised(candidates.losses) - _DELAY_WEIGHT * _normalised(candidates.est_delays)
        return candidates.best(count, scores)


def _normalised(values: NDArray[np.float64]) -> NDArray[np.float64]:
    spread = np.ptp(values)
    return (values - values.min()) / spread if spread else np.zeros_like(values)
