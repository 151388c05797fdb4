"""Describing a line format: which of a record's values make its bytes, in which order, and how each is encoded.

The hub compiles a description once (_core/log/line_format.c). The manifest holds those of a hub's files, so recovery
writes the same lines. _styles.py has examples.
"""

import enum
import itertools
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

import msgpack

Encoding = Literal[
    "lines",  # Control characters are escaped, and further lines are indented so that none can pass for a record.
    "one_line",  # The same, but a newline becomes \n.
    "json",  # The inside of a JSON string.
    "msgpack",
    "raw",  # Not for text from users, which may hold anything.
]

Value = Literal[
    "level",
    "level_name",
    "pid",
    "worker",
    "logger",
    "file",
    "file_name",  # Without its folders.
    "line",
    "function",
    "time_ns",
    "kind",
    "flags",
    "message",
    "exception",
    "fields_pairs",  # client=3 peer="a b"
    "fields_json",  # {"client":3,"peer":"a b"}
    "fields_members",  # ,"client":3,"peer":"a b"
    "fields_packed",  # msgpack bytes that hold a msgpack map.
    "point_file",  # The name under which the file that a point carries is saved.
]

_LOWEST_LEVEL, _HIGHEST_LEVEL = -(1 << 31), (1 << 31) - 1


class Has(enum.IntFlag):
    """What a record may have or lack, as in _core/log/record.h."""

    FIELDS = 1
    EXCEPTION = 2
    FILE = 4


class _Piece(NamedTuple):
    """In the order that _core/log/piece.c reads."""

    value: str
    encoding: Encoding = "raw"
    text: bytes = b""
    needs: int = 0
    min_level: int = _LOWEST_LEVEL
    max_level: int = _HIGHEST_LEVEL


Part: TypeAlias = str | list[_Piece]  # Text stands for itself.


def literal(text: bytes, encoding: Encoding = "raw") -> Part:
    return [_Piece("literal", encoding, text)]


def value(name: Value, encoding: Encoding = "raw") -> Part:
    return [_Piece(name, encoding)]


def json_string(name: Value) -> Part:
    return list(_pieces('"', value(name, "json"), '"'))


def utc_time(pattern: str) -> Part:
    """To the second. The pattern may use strftime's %Y %m %d %H %M %S and %%."""
    return [_Piece("time", text=pattern.encode())]


def microseconds() -> Part:
    """Six digits."""
    return [_Piece("microseconds")]


def by_level(texts: Mapping[int, str]) -> Part:
    """The text of the highest of these levels that the record reaches, or else that of the lowest."""
    levels = sorted(texts)
    bounds = itertools.pairwise([_LOWEST_LEVEL, *levels[1:], _HIGHEST_LEVEL + 1])
    return [
        _Piece("level_literal", text=texts[level].encode(), min_level=low, max_level=high - 1)
        for level, (low, high) in zip(levels, bounds, strict=True)
    ]


def only_with(has: Has, *parts: Part) -> Part:
    """The parts are left out for a record that lacks this."""
    return [piece._replace(needs=piece.needs | has.value) for piece in _pieces(*parts)]


def _pieces(*parts: Part) -> Iterator[_Piece]:
    for part in parts:
        yield from [_Piece("literal", text=part.encode())] if isinstance(part, str) else part


def line_format(*parts: Part) -> bytes:
    """The description, packed for the hub."""
    packer = msgpack.Packer(use_bin_type=False, buf_size=256)
    return b"".join(map(packer.pack, _pieces(*parts)))
