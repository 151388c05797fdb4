"""Rows grouped by label, and the two ways to pick a row for each of a list of groups."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
_FEW_GROUPS = 4


def segment_indices(lengths: Ints) -> tuple[Ints, Ints]:
    """Each element's segment and its position there: lengths [2, 3] give [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2]."""
    segment = np.repeat(np.arange(len(lengths)), lengths)
    return segment, np.arange(len(segment)) - (np.cumsum(lengths) - lengths)[segment]


def evenly_spaced(count: int, among: int, rng: np.random.Generator) -> Ints:
    """Evenly spaced indices in `range(among)`, from a random start: any interval gets its share, to within 1."""
    return (np.arange(count) * among + rng.integers(among)) // count


class RowGroups:
    """A shuffled group of rows for each label that occurs. Groups are numbered from 0, in the order of `labels`."""

    def __init__(self, labels: NDArray[Any], rng: np.random.Generator) -> None:
        shuffled = rng.permutation(len(labels))
        if labels.dtype.kind == "i" and len(labels) and labels.min() >= 0 and (most := labels.max()) < 1 << 16:
            sizes = np.bincount(labels) if most else np.array([len(labels)])
            self.labels = np.flatnonzero(sizes)
            self.sizes = sizes[self.labels]
            labels = labels.astype(np.min_scalar_type(most))  # numpy sorts so narrow a type by its digits.
        else:
            self.labels, self.sizes = np.unique(labels, return_counts=True)
        self.rows = shuffled if len(self.sizes) == 1 else self._sorted(shuffled, labels.take(shuffled))
        self._starts = np.cumsum(self.sizes) - self.sizes

    def _sorted(self, rows: Ints, labels: NDArray[Any]) -> Ints:
        if 0 < len(self.labels) <= _FEW_GROUPS:  # A pass for each reads memory in order, unlike a sort.
            return np.concatenate([rows.compress(labels == label) for label in self.labels.astype(labels.dtype)])
        return rows.take(np.argsort(labels, kind="stable"))

    def __len__(self) -> int:
        return len(self.sizes)

    def group_at(self, indices: Ints) -> Ints:
        """The group of each of these indices into `rows`."""
        return np.searchsorted(self._starts, indices, side="right") - 1

    def take_in_order(self, groups: Ints) -> Ints:
        """The next row of each of these groups. A group starts again only when all of its rows have been taken."""
        group, position = segment_indices(np.bincount(groups, minlength=len(self)))
        rows = np.empty(len(groups), dtype=np.int64)
        rows[np.argsort(groups, kind="stable")] = self.rows[self._starts[group] + position % self.sizes[group]]
        return rows

    def take_at_random(self, groups: Ints, rng: np.random.Generator) -> Ints:
        """A random row of each of these groups, in random order. No row repeats until all of its group are taken."""
        indices = []
        for group, count in zip(*np.unique(groups, return_counts=True), strict=True):
            size = self.sizes[group]
            chosen = rng.choice(size, min(count, size), replace=False)
            indices.append(self._starts[group] + (chosen if count <= size else np.resize(chosen, count)))
        rows: Ints = self.rows[rng.permutation(np.concatenate(indices))]
        return rows
