"""Each partition against its definition."""

import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pbbackend.config import Config
from pbbackend.data import Dataset
from pbbackend.data.split import Split
from pbbackend.errors import DataError

LABELS = np.arange(6000) % 10
BY_LABEL = ["iid", "bias", "shard", "dirichlet"]


def divide(total, y=LABELS, *, owners=None, seed=1, **data):
    y = np.asarray(y)
    x = np.zeros((len(y), 1), np.uint8)
    dataset = Dataset(x, y, x, y, 255.0, int(y.max()) + 1 if y.dtype.kind == "i" else 0, owners)
    return Split(dataset, Config.from_dict({"seed": seed, "clients": {"total": total}, "data": data}))


def shares(split, total, draw=0):
    return [split.indices(client, draw) for client in range(total)]


def counts(split, total, y=LABELS, draw=0):
    return np.array([np.bincount(np.asarray(y)[rows], minlength=10) for rows in shares(split, total, draw)])


def covers_once(split, total, rows=6000):
    return sorted(np.concatenate(shares(split, total))) == list(range(rows))


@settings(derandomize=True, deadline=None)
@given(y=st.lists(st.integers(0, 6), min_size=1, max_size=200), seed=st.integers(0, 2**32), data=st.data())
def test_iid_assigns_every_sample_once_and_evenly(y, seed, data):
    total = data.draw(st.integers(1, len(y)))
    split = divide(total, y, seed=seed)
    held = counts(split, total, y)
    assert covers_once(split, total, len(y))
    assert np.ptp(held.sum(axis=1)) <= 1
    assert np.ptp(held, axis=0).max() <= 1


@pytest.mark.parametrize("loading", ["static", "dynamic"])
@pytest.mark.parametrize("sizes", [{"size": 70}, {"size_range": [5, 200]}])
def test_iid_follows_the_proportions_of_an_uneven_set(loading, sizes):
    y = np.repeat(np.arange(4), [3000, 2000, 900, 100])
    held = counts(divide(200, y, loading=loading, **sizes), 200, y)
    assert np.abs(held - held.sum(axis=1, keepdims=True) * np.bincount(y, minlength=10) / len(y)).max() < 2


def test_clients_share_nothing_while_the_data_lasts():
    assert covers_once(divide(100, size=60), 100)
    rows = np.concatenate(shares(divide(20, partition="bias", size_range=[50, 150]), 20))
    assert len(set(rows)) == len(rows)


def test_sizes_span_their_range_with_both_ends():
    split = divide(200, size_range=[3, 6])
    assert {split.size(client) for client in range(200)} == {3, 4, 5, 6}


@pytest.mark.parametrize("loading", ["static", "dynamic"])
@pytest.mark.parametrize("secondary", [False, True])
def test_bias_keeps_its_shares_after_labels_run_out(loading, secondary):
    split = divide(300, partition="bias", size=101, primary=0.75, secondary=secondary, loading=loading)
    for client, held in enumerate(counts(split, 300)):
        assert held[split.preferred(client)] == 75
        assert sorted(np.delete(held, split.preferred(client))) == ([0] * 8 + [26] if secondary else [2] + [3] * 8)


def test_preferred_labels_are_even_or_bell_shaped():
    def popularity(distribution):
        split = divide(1000, partition="bias", label_distribution=distribution)
        return np.sort(np.bincount([split.preferred(client) for client in range(1000)]))

    assert list(popularity("uniform")) == [100] * 10
    offsets = np.arange(10) - 4.5
    bell = np.exp(-offsets) / (1 + np.exp(-offsets)) ** 2
    assert np.abs(popularity("normal") - np.sort(1000 * bell / bell.sum())).max() <= 1


def test_label_that_never_occurs_is_never_preferred():
    split = divide(10, [2, 7] * 50, partition="bias")
    assert {split.preferred(client) for client in range(10)} == {2, 7}


@pytest.mark.parametrize(("total", "each"), [(100, 2), (7, 3)])
def test_shards_are_cuts_of_the_sorted_labels(total, each):
    split = divide(total, partition="shard", shards_per_client=each)
    cuts = np.split(np.sort(LABELS), np.arange(1, total * each) * 6000 // (total * each))
    assert covers_once(split, total)
    assert sorted(shard for client in range(total) for shard in split.shards(client)) == list(range(total * each))
    for client, rows in enumerate(shares(split, total)):
        assert sorted(LABELS[rows]) == sorted(np.concatenate([cuts[shard] for shard in split.shards(client)]))


def test_dynamic_shards_are_picked_again_at_each_draw():
    split = divide(100, partition="shard", loading="dynamic")
    assert split.shards(0, 1) != split.shards(0, 2)
    for draw in range(5):
        assert set(LABELS[split.indices(0, draw)]) == {shard // 20 for shard in split.shards(0, draw)}


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_shares_have_the_variance_of_their_alpha(alpha):
    y = np.arange(100_000) % 100
    split = divide(10, y, partition="dirichlet", alpha=alpha)
    of_labels = np.array([np.bincount(y[rows], minlength=100) for rows in shares(split, 10)]) / 1000
    of_clients = counts(divide(200, partition="dirichlet", alpha=alpha, size=1000), 200) / 1000
    assert covers_once(split, 10, len(y))
    for found in (of_labels, of_clients):
        assert found.var() == pytest.approx(0.09 / (10 * alpha + 1), rel=0.25)


@pytest.mark.parametrize("total", [500, 6000])
def test_dirichlet_leaves_no_client_empty(total):
    split = divide(total, partition="dirichlet", alpha=1e-4)
    assert min(map(split.size, range(total))) == 1
    assert covers_once(split, total)


@pytest.mark.parametrize("sizes", [{}, {"size": 500}])
def test_dynamic_dirichlet_client_keeps_its_label_shares(sizes):
    split = divide(10, partition="dirichlet", loading="dynamic", **sizes)
    first, second = (counts(split, 10, draw=draw) for draw in (0, 1))
    assert (np.abs(first - second) / first.sum(axis=1, keepdims=True)).max() < 0.12


def test_natural_client_holds_its_own_rows():
    owners = np.array([2, 0, 1, 2, 2, 0])
    whole = divide(3, LABELS[:6], owners=owners, partition="natural")
    assert [sorted(rows) for rows in shares(whole, 3)] == [[1, 5], [2], [0, 3, 4]]
    capped = divide(3, LABELS[:6], owners=owners, partition="natural", size=2, loading="dynamic")
    assert [list(owners[rows]) for rows in shares(capped, 3)] == [[0, 0], [1], [2, 2]]


@pytest.mark.parametrize("partition", BY_LABEL)
@pytest.mark.parametrize("sizes", [{}, {"size": 400}, {"size_range": [1, 400]}])
@pytest.mark.parametrize("loading", ["static", "dynamic"])
def test_rows_depend_only_on_seed_client_and_draw(partition, sizes, loading):
    split, again, other = (divide(40, partition=partition, loading=loading, seed=seed, **sizes) for seed in (1, 1, 2))
    expected = {client: again.indices(client, 5) for client in reversed(range(40))}
    for client, rows in enumerate(shares(pickle.loads(pickle.dumps(split)), 40, 5)):
        assert rows.dtype == np.int64
        assert np.array_equal(rows, expected[client])
        assert 0 < split.size(client) == len(set(rows)) == len(rows) == len(split.indices(client, 6))
    everyone = np.concatenate(shares(split, 40, 5))
    assert np.array_equal(everyone, np.concatenate(shares(split, 40, 6))) == (loading == "static")
    assert not np.array_equal(everyone, np.concatenate(shares(other, 40, 5)))


@pytest.mark.parametrize("loading", ["static", "dynamic"])
def test_last_rows_of_a_client_have_all_of_its_labels(loading):
    assert len(set(LABELS[divide(5, loading=loading).indices(0, 0)[-200:]])) == 10


def test_client_larger_than_the_data_repeats_samples_evenly():
    assert set(np.bincount(divide(2, LABELS[:100], size=250).indices(1, 0))) == {2, 3}


@pytest.mark.parametrize("partition", BY_LABEL)
def test_hundred_thousand_clients_cost_a_few_numbers_each(partition):
    tracemalloc.start()
    try:
        split = divide(100_000, np.arange(60_000) % 10, partition=partition, size=600)
        built_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.clear_traces()
        rows = split.indices(99_999, 0)
        call_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(set(rows)) == 600
    assert built_bytes < 20e6
    assert call_bytes < 200e3


def test_split_keeps_no_samples_alive():
    x = np.zeros((6000, 4), np.uint8)
    alive = weakref.ref(x)
    split = Split(Dataset(x, LABELS, x, LABELS, 255.0, 10), Config())
    del x
    assert alive() is None
    assert (split.size(0), split.preferred(0), split.shards(0)) == (60, None, None)


def test_real_valued_targets_are_divided_at_random():
    assert covers_once(divide(7, np.linspace(0, 1, 100, dtype=np.float32)), 7, 100)


@pytest.mark.parametrize(
    ("total", "y", "data", "message"),
    [
        (3, [0, 1], {}, "3 clients .* only 2"),
        (2, [0, 1, 0], {"partition": "shard"}, "4 shards .* only 3"),
        (1, [3, 3], {"partition": "bias"}, "needs two labels"),
        (1, [0.5, 1.5], {"partition": "dirichlet"}, "real-valued targets"),
        (1, [[0, 1], [1, 0]], {"partition": "shard"}, "several labels a sample"),
        (1, [0, 1], {"partition": "natural"}, "names no owners"),
        (5, [0, 1], {"partition": "natural", "owners": np.arange(2)}, "set clients.total = 2"),
    ],
)
def test_impossible_partition_is_refused(total, y, data, message):
    with pytest.raises(DataError, match=message):
        divide(total, y, **data)


@pytest.mark.parametrize("client", [-1, 2])
def test_client_out_of_range_is_refused(client):
    with pytest.raises(IndexError, match=r"not in 0\.\.1"):
        divide(2).indices(client, 0)


@pytest.mark.parametrize(("loading", "dealt"), [("static", 60), ("dynamic", 0)])
def test_rows_are_assigned_to_the_clients_that_the_data_can_fill(loading, dealt):
    split = divide(80, size=100, loading=loading)
    clients, rows = split.assigned_rows()
    assert clients.tolist() == [client for client in range(dealt) for _ in range(100)]
    assert rows.tolist() == [row for client in range(dealt) for row in split.indices(client, 0)]
