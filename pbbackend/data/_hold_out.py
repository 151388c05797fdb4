"""Choosing the rows of a test or validation part.

Stored runs resume on these rows, so the draws and their order must stay as they are.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbbackend._util.seeds import generator
from pbbackend.data._errors import data_error
from pbbackend.data._row_groups import RowGroups, evenly_spaced


class HoldOut:
    """For one use. Making it takes most of the time and needs only the number of rows, so it can be made ahead."""

    def __init__(self, seed: int, part: str, rows: int) -> None:
        self.rows = rows
        self._rng = generator(seed, f"data.{part}")
        self._shuffles = [self._rng.permutation(rows), self._rng.permutation(rows)]

    def choose(self, y: NDArray[Any], owners: NDArray[Any] | None, share: float, where: object) -> NDArray[np.bool_]:
        """Marks the rows to hold out: a share of every label, but never the last row of an owner."""
        kept = self._one_row_of_each(owners)
        spare = self.rows - len(kept)
        if not spare:
            whose = "it has" if owners is None else "each client has"
            raise data_error(where, f"{whose} only one sample, so none can be held out for testing or validation")
        if y.dtype == np.int64 and y.ndim == 1:
            lowest, last = int(y.min()), min(int(y.max()) + 1, np.iinfo(np.int64).max)
            labels = y.astype(np.min_scalar_type(last) if lowest >= 0 and last < 1 << 16 else np.int64)
        else:
            last, labels = 1, np.zeros(self.rows, np.uint8)
        labels[kept] = last  # So they come after the spare rows.
        by_label = RowGroups(labels, self._rng, self._shuffles.pop()).rows
        held = np.zeros(self.rows, np.bool_)
        held[by_label.take(evenly_spaced(min(max(round(share * self.rows), 1), spare), spare, self._rng))] = True
        return held

    def _one_row_of_each(self, owners: NDArray[Any] | None) -> NDArray[np.int64]:
        shuffled = self._shuffles.pop(0)
        if owners is None:
            return shuffled[:1].copy()
        by_owner = RowGroups(owners, self._rng, shuffled)
        return by_owner.take_in_order(np.arange(len(by_owner)))
