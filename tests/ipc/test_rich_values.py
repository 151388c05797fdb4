"""Dataclasses, enums, dates, UUIDs and decimals, and what a damaged or forged one can do to its reader."""

import dataclasses
import datetime as dt
import decimal
import enum
import sys
import types
import uuid
from typing import Generic, TypeVar
from zoneinfo import ZoneInfo

import msgpack
import numpy as np
import pytest

import pbbackend as pb
from pbbackend.ipc import Arena, codec, inline

ran = []


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int
    y: int = 0


@dataclasses.dataclass
class Order(Generic[TypeVar("T")]):
    items: list
    discount: dataclasses.InitVar[int] = 0
    total: int = dataclasses.field(init=False)

    def __post_init__(self, discount):
        ran.append("post_init")
        self.total, self.note = len(self.items) - discount, "not a field"

    def __setattr__(self, name, value):
        ran.append("setattr")
        super().__setattr__(name, value)


@dataclasses.dataclass
class Finalized:
    def __del__(self):
        ran.append("del")


class Mode(enum.Enum):
    FAST = 1
    QUICK = 1  # An alias.
    PAIR = 1, "two"
    OPAQUE = object()

    @classmethod
    def _missing_(cls, value):
        ran.append("missing")


class Access(enum.Flag):
    READ = 1
    WRITE = 2


def round_trip(value):
    with Arena() as arena:
        arena.put(value)
        return arena.get()


def forged(module, name, fields=(), state=None, file=""):
    content = msgpack.packb([module, file, name, "", list(fields), False, state or {}])
    return codec.unpack(msgpack.packb(msgpack.ExtType(codec._Kind.DATACLASS, content)))


@pytest.mark.parametrize(
    "value",
    [
        dt.date.min,
        dt.datetime.max,
        dt.datetime(2024, 2, 29, 1, 2, 3, 4, dt.UTC),
        dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
        dt.datetime(1900, 1, 1, tzinfo=dt.timezone(-dt.timedelta(hours=3, seconds=7), "Odd")),
        dt.time(23, 59, 59, 999_999),
        dt.time(1, tzinfo=dt.timezone(dt.timedelta(hours=5.5))),
        dt.timedelta.max,
        dt.timedelta(microseconds=-1),
        uuid.UUID(int=(1 << 128) - 5),
        *map(decimal.Decimal, ["1.10", "-0", "1E+999", "sNaN7", "-Infinity", "0." + "3" * 99]),
        {Point(1, 2): {Point(3)}},
    ],
    ids=repr,
)
def test_value_arrives_exactly(value):
    assert repr(round_trip(value)) == repr(value)


def test_foreign_zone_arrives_as_its_offset_and_nanoseconds_are_not_dropped():
    class Zone(dt.tzinfo):
        def utcoffset(self, _):
            return dt.timedelta(hours=2)

        def tzname(self, _):
            return "Two"

    class Precise(dt.datetime):
        nanosecond = 1

    assert round_trip(dt.datetime(2020, 1, 1, tzinfo=Zone())).strftime("%c %z %Z").endswith("00:00:00 2020 +0200 Two")
    with pytest.raises(TypeError, match="without changing it"):
        round_trip(Precise(2020, 1, 1))


def test_dataclass_keeps_its_class_and_attributes_and_none_of_its_code_runs():
    @dataclasses.dataclass
    class Local:
        order: Order

    sent = Local(Order[int]([Point(1), np.arange(3)], discount=1))
    ran.clear()
    got = round_trip(sent)
    assert (type(got), type(got.order), got.order.total, got.order.note, ran) == (Local, Order, 1, "not a field", [])
    assert (got.order.items[0], got.order.items[1].tolist()) == (Point(1), [0, 1, 2])


def test_dataclass_that_cannot_be_sent_is_named():
    endless = Order([])
    endless.items.append(endless)
    with pytest.raises(pb.Error, match="contains itself"):
        round_trip(endless)
    for value, words in (Finalized(), "Finalized: this dataclass has"), (Point, "cannot send a builtins.type"):
        with pytest.raises(TypeError, match=words):
            round_trip(value)


def test_message_that_names_a_class_imports_nothing_and_makes_only_dataclasses(tmp_path, monkeypatch):
    (tmp_path / "not_loaded.py").write_text("raise AssertionError('it was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = ran.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    ran.clear()
    for module, name in ("not_loaded", "Row"), ("lazy", "Row"), ("pathlib", "Path"), (__name__, "Finalized"):
        value = forged(module, name, ["a"], {"a": 1}, file=f"{tmp_path}/not_loaded.py")
        assert (repr(value), dataclasses.asdict(value), type(value).__bases__) == (f"{name}(a=1)", {"a": 1}, (object,))
        assert round_trip(value) == value
    assert ran == []
    for fields, state in (["a=print('ran')"], {}), (["class"], {}), (["a"], {"__class__": 1}):
        with pytest.raises(ValueError, match=r"cannot be the name|with the attribute"):
            forged("not_loaded", "Row", fields, state)
    with pytest.raises(ValueError, match=r"sent with the fields \['x'\], but here it has \['x', 'y'\]"):
        forged(__name__, "Point", ["x"], {"x": 1})


def forged_member(module, class_name, name, *values):
    content = msgpack.packb([module, "", class_name, "", name, values])
    return codec.unpack(msgpack.packb(msgpack.ExtType(codec._Kind.ENUM, content)))


def test_enum_member_arrives_as_itself():
    local = enum.Enum("Local", "ONE")
    for member in *Mode.__members__.values(), Access.READ, Access.READ | Access.WRITE, Access(0), local.ONE:
        assert round_trip(member) is member
    assert round_trip({Mode.FAST: Point(Mode.PAIR)}) == {Mode.FAST: Point(Mode.PAIR)}


def test_enum_that_is_not_loaded_has_a_stand_in_and_a_wrong_member_runs_nothing():
    for name, value in ("RED", "red"), ("A|B", 3), ("0", 0):
        member = forged_member("not_loaded", "Colour", name, value)
        assert (repr(member), isinstance(member, enum.Enum)) == (f"<Colour.{name}: {value!r}>", True)
        assert round_trip(member) is member
    ran.clear()
    for message, words in (
        ([__name__, "Mode", "SLOW", 7], "Mode has no such member"),
        (["not_loaded", "Colour", "RED"], "must first import not_loaded"),
        (["not_loaded", "Colour", "__hash__", 1], "cannot be the name"),
    ):
        with pytest.raises(ValueError, match=words):
            forged_member(*message)
    assert ran == []


def test_inline_array_that_does_not_fit_its_description_is_an_error():
    data = inline.pack_array(np.arange(4)).data
    for damaged in data[1:], data.replace(b"<i8", b"|O8"):
        with pytest.raises(ValueError, match="do not fit"):
            inline.unpack_array(inline.ARRAY_CODE, damaged)
