"""The clients' learning rate in each round."""

import math
import numbers
from collections.abc import Callable, Iterable

from pbbackend._util import seeds, user_code
from pbbackend.config import Config
from pbbackend.errors import ConfigError


class Schedule:
    def __init__(self, config: Config) -> None:
        """Raises ConfigError if a user's schedule fails for the first round."""
        self._train = train = config.train
        self._seed = config.seed
        self._own: Callable[[int], float] | None = None
        if ":" in train.lr_schedule:
            self._own = user_code.load(train.lr_schedule)
        self._latest = 1, self._compute(1)
        self._scheduled: set[float] = set()
        self._used: set[float] = set()

    def rate(self, round: int) -> float:
        if self._latest[0] != round:
            self._latest = round, self._compute(round)
        return self._latest[1]

    def check_followed(self, rates: Iterable[tuple[float, float]]) -> None:
        """Takes a round's `Trained.rates`. Raises ConfigError if the rate has changed, and no client's with it."""
        for scheduled, used in rates if len(self._used) < 2 else ():
            self._scheduled.add(scheduled)
            self._used.add(used)
        if len(self._used) == 1 < len(self._scheduled):
            raise ConfigError(
                "train.lr_schedule or train.warmup_rounds is set, but the client's optimizer keeps one rate: "
                "make it with lr=self.config.train.lr"
            )

    def _compute(self, round: int) -> float:
        train = self._train
        if round <= train.warmup_rounds:
            return train.lr * round / (train.warmup_rounds + 1)
        return train.lr * self._factor(round - train.warmup_rounds - 1, round)

    def _factor(self, elapsed: int, round: int) -> float:
        """`elapsed` counts the rounds that have ended since the warm-up."""
        train = self._train
        if train.lr_schedule == "exponential":
            return (train.lr_decay or 1.0) ** (elapsed // train.lr_decay_every)
        if train.lr_schedule == "cosine":
            return (1 + math.cos(math.pi * elapsed / (train.rounds - train.warmup_rounds))) / 2
        if self._own is None:
            return 1.0
        with seeds.seeded(self._seed, "schedule", round):
            factor = self._own(round)
        if not (isinstance(factor, numbers.Real) and 0 <= float(factor) < math.inf):
            raise ConfigError(f"train.lr_schedule gives {factor!r} for round {round}, but must give a number from 0 up")
        return float(factor)
