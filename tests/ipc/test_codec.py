import collections
import enum
import functools
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pbbackend as pb
from pbbackend.ipc import Arena, codec

keys = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-(1 << 200), 1 << 200)
    | st.text(st.characters(exclude_categories=()))
    | st.binary()
)
values = st.recursive(
    keys | st.floats() | st.complex_numbers() | st.builds(Path, st.text()) | st.sets(keys) | st.frozensets(keys),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys | st.tuples(keys), inner),
    max_leaves=8,
)


def exactly(value):
    """Compares types too, and floats by their bits."""
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    if isinstance(value, dict):
        return type(value), [exactly(item) for item in value.items()]
    return type(value), [exactly(each) for each in value] if isinstance(value, list | tuple) else value


def round_trip(value):
    return codec.unpack(codec.Packed(value).message)


def nested(kind, depth, core=0):
    return functools.reduce(lambda inner, _: kind([inner]), range(depth), core)


def containing_itself(kind):
    outer = []
    outer.append(kind([outer]))
    return outer


def assert_refused(value, kind, words):
    with Arena() as arena:
        arena.put("last")
        with pytest.raises(kind, match=words) as caught:
            arena.put(value)
        assert isinstance(caught.value, pb.Error)
        assert arena.get() == "last"


@settings(derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))
@given(values)
def test_plain_data_keeps_its_types_and_bits(value):
    assert exactly(round_trip(value)) == exactly(value)


def test_integers_at_the_edges_of_64_bits_and_nan_payloads_are_kept():
    edges = [sign * (1 << bits) + step for sign in (1, -1) for bits in (63, 64, 20_000) for step in (-1, 0, 1)]
    nans = struct.unpack("2d", struct.pack("2Q", 0x7FF0000000000001, 0xFFF8000000ABCDEF))
    assert exactly(round_trip([edges, nans])) == exactly([edges, nans])


def test_subclasses_arrive_as_their_base():
    sent = [
        collections.OrderedDict(a=1),
        collections.namedtuple("Point", "x y")(1, 2),
        enum.IntEnum("Number", "ONE").ONE,
        enum.Enum("Word", {"HI": "hi"}, type=str).HI,
        bytearray(b"x"),
    ]
    assert exactly(round_trip(sent)) == exactly([{"a": 1}, (1, 2), 1, "hi", b"x"])


def test_attachments_travel_beside_the_message():
    with Arena() as first, Arena() as second:
        packed = codec.Packed({"a": first, "b": (second,)})
        assert packed.attachments == [first, second]
        assert codec.unpack(packed.message, attachments="xy") == {"a": "x", "b": ("y",)}


def test_deepest_values_are_read_on_a_thread():
    with Arena() as arena, ThreadPoolExecutor() as threads:
        for value in nested(tuple, 32, 1 << 70), nested(list, 200):
            arena.put(value)
            assert threads.submit(arena.get).result() == value


def test_message_that_is_nested_without_end_is_an_error_and_not_a_crash():
    message = b"\x90"
    for _ in range(300):
        message = msgpack.packb([msgpack.ExtType(codec._Kind.TUPLE, message)])
    with pytest.raises(ValueError, match="nested too deeply"):
        codec.unpack(message)


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (object, TypeError, "cannot send a builtins.object"),
        (lambda: {"deep": [(range(3),)]}, TypeError, "cannot send a builtins.range"),
        (lambda: np.array([None]), TypeError, "dtype object"),
        (lambda: np.zeros(1, "i4,O"), TypeError, "cannot send an array of dtype"),
        (lambda: np.ma.array([1]), TypeError, "masked"),
        (Arena, TypeError, "another arena"),
        (lambda: containing_itself(list), ValueError, "contains itself"),
        (lambda: containing_itself(tuple), ValueError, "contains itself"),
        (lambda: nested(list, 5000), ValueError, "nested too deeply"),
        (lambda: nested(tuple, 33), ValueError, "can be 32 deep"),
        (lambda: nested(frozenset, 300), ValueError, "can be 32 deep"),
    ],
)
def test_what_cannot_be_sent_is_named_and_the_last_value_stays(make, kind, words):
    assert_refused(make(), kind, words)


def test_a_size_arrives_as_a_tuple_and_torchs_other_objects_are_refused():
    import torch

    assert exactly(round_trip(torch.Size([3]))) == exactly((3,))
    assert_refused(torch.nn.Linear(1, 1), TypeError, "Linear")
    assert_refused(torch.eye(2).to_sparse(), TypeError, "make it dense")
    assert_refused(torch.empty(2, device="meta"), TypeError, "meta")
