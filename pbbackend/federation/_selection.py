"""The base of every way to choose which clients work next, and what it may know of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pbbackend.config import Config
from pbbackend.federation._clock import Population
from pbbackend.federation._server_part import ServerPart

if TYPE_CHECKING:
    from pbbackend.federation._strategy import Update


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """The clients at the time of one choice. Each array is read-only, and has an element for each client."""

    round: int
    total: int
    busy: Set[int]  # At work in an asynchronous run, and so not to be chosen.
    losses: NDArray[np.float64]  # The last that each reported, or 10.0.
    weights: Tensor  # The global parameters, flat.
    outputs: int  # How many classes the data has, or how many numbers a target is.
    rng: np.random.Generator  # Seeded for this choice.
    _population: Population

    @property
    def samples(self) -> NDArray[np.int64]:
        return self._population.samples

    @property
    def est_delays(self) -> NDArray[np.float64]:
        return self._population.est_delays

    def first_idle(self, count: int, clients: Iterable[int]) -> list[int]:
        return list(itertools.islice((client for client in map(int, clients) if client not in self.busy), count))

    def best(self, count: int, scores: NDArray[np.floating]) -> list[int]:
        """The idle clients with the highest scores. Ties are broken at random."""
        shuffled = self.rng.permutation(self.total)
        return self.first_idle(count, shuffled[np.argsort(-np.asarray(scores)[shuffled], kind="stable")])


class Selection(ServerPart, pure=True):
    """Which clients work next. As it stands it draws them at random."""

    # If set, every client trains once before the first choice, for `observe`. "apply" gives those updates to the
    # strategy too, and "discard" does not.
    profiling: str | None = None

    def start(self, weights: Tensor, config: Config) -> None:
        """Gets the initial parameters. On a resume, the checkpoint's attributes are loaded after this."""

    def choose_clients(self, count: int, candidates: Candidates) -> Iterable[int]:
        """Returns distinct idle clients: `count` of them in an asynchronous run, and otherwise any number."""
        total = candidates.total  # This takes no longer for a larger total.
        drawn = candidates.rng.choice(total, min(count + len(candidates.busy), total), replace=False)
        return candidates.first_idle(count, drawn)

    def observe(self, update: Update) -> None:
        """Gets each update, before the strategy does."""
