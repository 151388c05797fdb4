"""Stored runs resume on their held-out rows, so the choice must stay the one that is spelt out here."""

import numpy as np
import pytest

from pbbackend._util.seeds import generator
from pbbackend.data._hold_out import HoldOut


def held_rows(seed, labels, owners, share):
    rng, rows = generator(seed, "data.test"), len(labels)
    kept = {}
    for row in rng.permutation(rows).tolist():
        kept.setdefault(owners[row], row)
    spare = sorted((row for row in rng.permutation(rows).tolist() if row not in kept.values()), key=labels.__getitem__)
    count, start = min(max(round(share * rows), 1), len(spare)), int(rng.integers(len(spare)))
    return sorted(spare[(at * len(spare) + start) // count] for at in range(count))


@pytest.mark.parametrize(
    "classes",
    [[0], [0, 1, 2], range(40), [2, 11], [0, 12], range(300), [1, 65_535], [-100, 0, 1], [0.5, 1.5]],
    ids=str,
)
def test_the_held_out_rows_are_evenly_spaced_among_the_shuffled_rows_of_each_label(classes):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        y, share = rng.choice(classes, rng.integers(10, 600)), rng.uniform(0.01, 0.99)
        owners = rng.integers(8, size=len(y)) if seed % 2 else None
        labels = y.tolist() if y.dtype == np.int64 else [0] * len(y)
        found = HoldOut(seed, "test", len(y), owners).choose(y, share, "here")
        expected = held_rows(seed, labels, [0] * len(y) if owners is None else owners.tolist(), share)
        assert np.flatnonzero(found).tolist() == expected
