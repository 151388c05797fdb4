"""A round's tasks as a tree, whose leaves are the cohorts and whose branches say in which order their sums are added.

Stacking and adding change the last bits, so the tree follows from the tasks alone. Where it is cut into assignments
for stubs changes nothing, and so may follow the number of stubs.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from pbbackend.training.task import CohortTree


@dataclass(eq=False)
class Branch:
    """The round's tasks from `start` to before `stop`."""

    start: int
    stop: int
    samples: int
    halves: tuple[Self, Self] | None = None  # None for a cohort.

    def __len__(self) -> int:
        return self.stop - self.start

    def outline(self) -> CohortTree:
        return len(self) if self.halves is None else [half.outline() for half in self.halves]

    def cut(self, *, most_tasks: int, most_samples: float) -> Iterator[Self]:
        """The largest branches within both limits, in order. A cohort is never cut."""
        if self.halves is None or (len(self) <= most_tasks and self.samples <= most_samples):
            yield self
        else:
            for half in self.halves:
                yield from half.cut(most_tasks=most_tasks, most_samples=most_samples)


def plant(sizes: Sequence[int], cohort_size: int, *, start: int = 0) -> Branch:
    """Halves the tasks by their samples, at least once so that two stubs have work. `start` numbers the first."""
    ends = [0, *itertools.accumulate(sizes)]

    def grow(first: int, stop: int, most: int) -> Branch:
        branch = Branch(start + first, start + stop, ends[stop] - ends[first])
        if stop - first > most:
            middle = bisect.bisect_left(ends, (ends[first] + ends[stop]) / 2, first + 1, stop - 1)
            if middle > first + 1 and ends[middle] + ends[middle - 1] > ends[first] + ends[stop]:
                middle -= 1
            branch.halves = grow(first, middle, cohort_size), grow(middle, stop, cohort_size)
        return branch

    return grow(0, len(sizes), 1)
