"""Data from a user's functions and objects."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from pbbackend.data import Dataset, load
from pbbackend.errors import BadValue, DataError

X = torch.arange(40.0).reshape(20, 2)
Y = torch.arange(20) % 4
SET = TensorDataset(X, Y)


class Stream(IterableDataset):
    def __iter__(self):
        buffer = torch.zeros(2, dtype=torch.bfloat16)
        return ((buffer.copy_(x), int(y)) for x, y in SET)


@pytest.mark.parametrize("train", [SET, Subset(SET, range(20)), Stream(), list(zip(X.tolist(), Y, strict=True))])
def test_every_kind_of_data_set_gives_the_same_arrays(train):
    for data in (load((train, SET)), load(lambda: (train, SET))):
        assert np.array_equal(data.train_x, X)
        assert np.array_equal(data.train_y, Y)
        assert (data.train_x.dtype, data.classes, data.owners) == (np.float32, 4, None)
        assert not np.shares_memory(data.train_x, X.numpy())


@pytest.mark.parametrize("gather", [list, lambda parts: dict(zip("ba", parts, strict=True))])
def test_one_data_set_a_client_gives_owners(gather):
    clients = gather([[SET[0], SET[1]], Subset(SET, range(2, 20))])
    assert list(load((clients, clients)).owners) == [0] * 2 + [1] * 18
    held_out = load(clients)
    assert (len(held_out.test_y), len(held_out.owners), set(held_out.owners)) == (4, 16, {0, 1})


def test_our_dataset_keeps_its_scale_and_its_arrays():
    digits = load("digits")
    again = load(digits)
    assert (again.scale, again.classes, again.train_x is digits.train_x) == (16, 10, True)
    assert load(Dataset(X, Y, X, Y, scale=1, classes=9)).classes == 9


def test_function_is_seeded_and_the_hosts_generators_are_put_back():
    def make():
        return [([random.random(), np.random.rand(), torch.rand(()).item()], 0)] * 5

    def states():
        return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()

    before = states()
    first, again, other = (load(make, seed=seed).train_x for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert (first != other).all()
    assert states() == before


def test_torch_is_seeded_even_if_the_function_is_the_first_to_import_it(tmp_path):
    (tmp_path / "late.py").write_text(
        "def plain():\n    return [(0.5, 0)] * 5\ndef make():\n    import torch\n    return [(torch.rand(3), 0)] * 5\n"
    )
    code = """
import sys
from pbbackend.data import load
finders = list(sys.meta_path)
load("late.py:plain")
assert "torch" not in sys.modules and sys.meta_path == finders
assert (load("late.py:make").train_x == load("late.py:make").train_x).all()
assert type(sys.modules["torch"].__loader__).__name__ == "SourceFileLoader" and sys.meta_path == finders
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def make():\n    raise OSError('no\\ndisk')", r"OSError: no disk \(.*\.py, line 2\)$"),
        ("import sys\n\nsys.exit(3)", r"SystemExit: 3 \(.*\.py, line 3\)$"),
        ("def make(:", r"SyntaxError: .*\.py, line 1\)$"),
        ("def make(root): ...", r"missing 1 required positional argument: 'root'$"),
        ("def other(): ...", "does not define make"),
        ("def make(): ...", "of type NoneType, but must be a data set"),
    ],
)
def test_error_in_the_code_is_a_one_line_error_with_its_place(tmp_path, monkeypatch, code, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / f"{tmp_path.name}.py"
    path.write_text(code)
    with pytest.raises(DataError, match=message):
        load(f"{path}:make")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ((X, Y), "wrap arrays as TensorDataset"),
        (DataLoader(SET, batch_size=5), "the loader's .dataset"),
        ((SET, SET, SET), "a tuple of 3"),
        ({"train": SET, "test": SET}, "give the tuple"),
        (TensorDataset(X), "sample 0 .* not a pair"),
        ([], "the training set is empty"),
        ({"a": SET, "b": []}, "client 'b' is empty"),
        ([([1, 2], 0), ([1], 0)], "x in sample 1 .* is 1 of int64, but the first is 2"),
        ([SET, TensorDataset(X.byte(), Y)], "client 1 is 2 of uint8, but the first is 2 of float32"),
    ],
)
def test_unusable_value_is_named(value, message):
    with pytest.raises(DataError, match=message):
        load(value)


def test_share_outside_its_range_is_refused():
    with pytest.raises(BadValue, match="test_share is 1"):
        load(SET, test_share=1)
