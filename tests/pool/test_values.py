"""Values whose way through a pool differs from their way through an arena."""

import dataclasses
import datetime as dt
import decimal
import enum
import sys
import uuid

import numpy as np
import pytest

from pbbackend._util import user_code

SOURCE = """
import dataclasses

@dataclasses.dataclass
class Score:
    value: object

    def doubled(self):
        return self.value * 2

class Worker:
    def echo(self, value):
        return value

    def score(self, query):
        return Score(query.text)

    def double(self, score):
        return score.doubled()

    def alignment(self, arrays):
        return [(array.ctypes.data % 64, array.flags.writeable) for array in arrays]
"""


class Mode(enum.Flag):
    FAST = 1
    EXACT = 2


@dataclasses.dataclass
class Query:
    text: str
    extras: list


@pytest.fixture(scope="module")
def pool(shared_rig):
    shared_rig.create("scoring_worker.py", SOURCE)
    return shared_rig.start(worker=f"{shared_rig.folder}/scoring_worker.py:Worker")


def test_dataclass_that_only_one_end_has_loaded_travels_there_and_back(shared_rig, pool, monkeypatch):
    query = Query("hi", [dt.datetime.now(dt.UTC), uuid.uuid4(), decimal.Decimal("0.10"), Mode.FAST, ~Mode(0)])
    assert pool.call("echo", query) == query
    score = pool.call("score", query)
    assert (repr(score), pool.call("double", score)) == ("Score(value='hi')", "hihi")
    assert not any("scoring_worker" in name for name in sys.modules)
    monkeypatch.setattr(sys, "path", [*sys.path])
    real = user_code.load(f"{shared_rig.folder}/scoring_worker.py:Score")
    try:
        assert (pool.call("score", query), pool.call("double", real(2))) == (real("hi"), 4)
    finally:
        del sys.modules[real.__module__]


def test_small_arrays_keep_their_bits_shape_alignment_and_identity(pool):
    base = np.random.default_rng(0).random((4, 6))
    arrays = [base.astype(dtype) for dtype in ("?", "i1", ">u4", "f2", "c16", np.longdouble)]
    arrays += [base.T, base[::2, 1::2], np.array(3.5), np.empty((0, 3)), np.frombuffer(b"ab", "u1")]
    others = [np.array(["text"]), np.array([1], "M8[s]"), np.zeros(2, "i4,f4")]
    for sent in arrays, *([each] for each in others), [np.ones(4000), np.ones(100)], [np.ones(1) for _ in range(300)]:
        got = pool.call("echo", sent)
        assert [(each.dtype, each.shape, each.tobytes()) for each in got] == [
            (each.dtype, each.shape, each.tobytes()) for each in sent
        ]
        assert set(pool.call("alignment", [each for each in sent if each.size])) == {(0, True)}
    first, second = pool.call("echo", [base, base])
    assert first is second
