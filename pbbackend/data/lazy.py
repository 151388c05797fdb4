"""Users' data sets that are read a sample at a time, where the sample is needed."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pbbackend._util import own_generators
from pbbackend.data._row_groups import Ints


class Rows:
    """Several data sets as one, or the `chosen` rows of that."""

    def __init__(self, sets: Sequence[Any], chosen: Ints | None = None) -> None:
        self._sets = sets
        self._starts = [0, *itertools.accumulate(map(len, sets))]
        self._chosen = chosen

    def __len__(self) -> int:
        return self._starts[-1] if self._chosen is None else len(self._chosen)

    def __getitem__(self, row: int) -> Any:
        row = int(row if self._chosen is None else self._chosen[row])
        number = bisect.bisect_right(self._starts, row) - 1
        return self._sets[number][row - self._starts[number]]


class Sets(NamedTuple):
    """Each part is one data set, or one for each client. `test` is empty if the source has no test part."""

    train: list[Any]
    test: list[Any]


@dataclass(frozen=True, eq=False)
class LazySets:
    """What a stub needs to read samples. `is_held_out` marks the rows of `train` that stand in for a test part,
    and `is_validation` those that are the validation part.
    """

    sets: Sets | Callable[[], Sets]
    is_held_out: np.ndarray[Any, np.dtype[np.bool_]] | None
    is_validation: np.ndarray[Any, np.dtype[np.bool_]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.sets, self.is_held_out, self.is_validation)

    @cached_property
    def _opened(self) -> Sets:
        return self.sets() if callable(self.sets) else self.sets

    @cached_property
    def _parts(self) -> dict[str, Rows]:
        train, test = self._opened
        parts = {"train": Rows(train), "test": Rows(test), "val": Rows([])}
        masks = {"test": self.is_held_out, "val": self.is_validation}
        if held := {name: mask for name, mask in masks.items() if mask is not None}:
            held["train"] = ~np.any(list(held.values()), axis=0)
        return parts | {name: Rows(train, np.flatnonzero(mask)) for name, mask in held.items()}

    @cached_property
    def _generators(self) -> list[Any]:
        return own_generators.find(itertools.chain(*self._opened))

    def part(self, name: str) -> Rows:
        """The "train", "test" or "val" part."""
        return self._parts[name]

    def reseed(self) -> None:
        """Seeds the generators that the data sets hold, from the global ones."""
        own_generators.reseed(self._generators)


@dataclass(frozen=True, kw_only=True)
class LazyData:
    """What the server knows of them. The fields that a Dataset has too mean the same."""

    sets: LazySets
    for_stubs: Callable[[], Any]  # Describes `sets` for `portable.restore`.
    train_y: Ints = field(repr=False)  # With no columns, if the labels are not known.
    classes: int
    owners: Ints | None = field(repr=False)
    test_owners: Ints | None = field(repr=False)
    val_owners: Ints | None = field(repr=False)
    outputs: int
    first_input: np.ndarray[Any, Any] | None = field(repr=False)  # Of the test part, if that is one array.
    is_pairs: bool  # Of arrays.
    checksum: int  # Of a few samples.

    @property
    def held_out(self) -> tuple[str, ...]:
        masks = {"test": self.sets.is_held_out, "validation": self.sets.is_validation}
        return tuple(name for name, mask in masks.items() if mask is not None)
