"""Which clients work next."""

import itertools
from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from pbbackend._util import seeds
from pbbackend.config import Config

Floats = NDArray[np.float64]

_DELAY_WEIGHT = 0.2


def _normalised(values: Floats) -> Floats:
    spread = np.ptp(values)
    return (values - values.min()) / spread if spread else np.zeros_like(values)


_SCORES: dict[str, Callable[[Floats, Floats], Floats]] = {
    "short_latency_first": lambda losses, delays: -delays,
    "high_loss_first": lambda losses, delays: losses,
    "short_latency_high_loss_first": lambda losses, delays: _normalised(losses) - _DELAY_WEIGHT * _normalised(delays),
}


class Selection:
    def __init__(self, config: Config, est_delays: Callable[[], Floats]) -> None:
        self._seed = config.seed
        self._total = config.clients.total
        self._score = _SCORES.get(config.clients.selection)
        self._delays = np.empty(0) if self._score is None else est_delays()

    def choose(self, count: int, *, draw: int, losses: Floats, busy: Collection[int] = ()) -> list[int]:
        rng = seeds.generator(self._seed, "select", draw)
        if self._score is None:  # This takes no longer for a larger clients.total.
            drawn = rng.choice(self._total, min(count + len(busy), self._total), replace=False)
        else:
            shuffled = rng.permutation(self._total)  # Decides ties, such as those between unseen clients.
            drawn = shuffled[np.argsort(-self._score(losses, self._delays)[shuffled], kind="stable")]
        return list(itertools.islice((client for client in map(int, drawn) if client not in busy), count))
