"""Choosing the rows of a test or validation part.

Stored runs resume on these rows, so the draws and their order must stay as they are.
"""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbbackend._util.seeds import generator
from pbbackend.data._errors import data_error
from pbbackend.data._row_groups import Ints, RowGroups, evenly_spaced

_FEW_LABELS = 12  # A pass for each is quicker than a sort.
_BLOCK_ROWS = 1 << 16


class HoldOut:
    """For one use. Making it takes most of the time and needs no labels, so it can be made ahead."""

    def __init__(self, seed: int, part: str, rows: int, owners: NDArray[Any] | None) -> None:
        self.rows = rows
        self._has_owners = owners is not None
        self._rng = generator(seed, f"data.{part}")
        self._kept = _one_row_of_each(owners, rows, self._rng)
        self._shuffled = self._rng.permutation(rows)

    def choose(self, y: NDArray[Any], share: float, where: object) -> NDArray[np.bool_]:
        """Marks the rows to hold out: a share of every label, but never the last row of an owner."""
        spare = self.rows - len(self._kept)
        if not spare:
            whose = "each client has" if self._has_owners else "it has"
            raise data_error(where, f"{whose} only one sample, so none can be held out for testing or validation")
        labels, past_last = _narrow_labels(y)
        labels[self._kept] = past_last
        ranks = evenly_spaced(min(max(round(share * self.rows), 1), spare), spare, self._rng)
        held = np.zeros(self.rows, np.bool_)
        held[self._shuffled.take(_at_ranks(labels.take(self._shuffled), past_last, ranks))] = True
        del self._shuffled  # Eight bytes a row.
        return held


def _one_row_of_each(owners: NDArray[Any] | None, rows: int, rng: np.random.Generator) -> Ints:
    if owners is None:
        return rng.permutation(rows)[:1].copy()
    by_owner = RowGroups(owners, rng)
    return by_owner.take_in_order(np.arange(len(by_owner)))


def _narrow_labels(y: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """A copy that sorts alike and counts from 0, and a number above all of them. Other targets count as one label."""
    if y.dtype != np.int64 or y.ndim != 1:
        return np.zeros(len(y), np.uint8), 1
    if y.min() < 0 or y.max() >= len(y):
        y = np.unique(y, return_inverse=True)[1]
    past_last = int(y.max()) + 1
    return y.astype(np.min_scalar_type(past_last)), past_last


def _at_ranks(labels: NDArray[Any], past_last: int, ranks: Ints) -> Ints:
    """Where the labels are that a stable sort would put at these ranks, which rise."""
    if past_last > _FEW_LABELS:
        return np.argsort(labels, kind="stable").take(ranks)
    found, start = [], 0
    for label, block in itertools.product(range(past_last), range(0, len(labels), _BLOCK_ROWS)):
        places = np.flatnonzero(labels[block : block + _BLOCK_ROWS] == label)
        first, end = np.searchsorted(ranks, [start, start + len(places)])
        found.append(block + places.take(ranks[first:end] - start))
        start += len(places)
    return np.concatenate(found)
