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
    "strict_json",  # The same, but a lone surrogate becomes the text of its escape, since protobuf refuses one.
    "controls",  # Control characters are escaped, except newlines and tabs.
    "surrogates",  # Only lone surrogates are, as by errors="backslashreplace".
    "msgpack",
    "raw",  # Not for text from users, which may hold anything.
]

Value = Literal[
    "level",
    "level_name",
    "lower_level_name",
    "pid",
    "worker",
    "logger",
    "file",
    "file_name",  # Without its folders.
    "module",  # Without its extension too.
    "line",
    "function",
    "time_ns",
    "utc_strftime",  # The argument is the pattern.
    "local_strftime",
    "utc_offset",  # Of the local time: +01:00
    "created",  # This and the next six are as in a LogRecord.
    "msecs",
    "relative_created",
    "thread",
    "thread_name",
    "process_name",
    "task_name",
    "relative_created_by_floats",  # With the rounding that it had before Python 3.13.
    "trace_id",
    "span_id",
    "trace_flags",
    "kind",
    "flags",
    "message",
    "line_end",  # A newline, unless the record's text ends with one.
    "exception",  # The traceback and the stack.
    "traceback",
    "stack",
    "exception_type",
    "exception_class",  # Without its module.
    "exception_message",
    "field",  # The argument is its name. A dash if the record lacks it.
    "field_or_worker",
    "fields_pairs",  # client=3 peer="a b"
    "fields_json",  # {"client":3,"peer":"a b"}
    "fields_members",  # ,"client":3,"peer":"a b". The argument is from _key_rules.py.
    "fields_otlp",  # ,{"key":"client","value":{"intValue":"3"}}. Likewise.
    "fields_packed",  # msgpack bytes that hold a msgpack map.
    "point_file",  # The name under which the file that a point carries is saved.
]

_LOWEST_LEVEL, _HIGHEST_LEVEL = -(1 << 31), (1 << 31) - 1


class Has(enum.IntFlag):
    """What a record may have or lack, as in _core/log/record.h."""

    FIELDS = 1
    EXCEPTION = 2
    FILE = 4
    SPAN = 8


class StyleOptions(NamedTuple):
    utc: bool = True
    color: bool = False
    hub_fields: tuple[str, ...] = ()  # Their names.


class Conversion(NamedTuple):
    """How Python's `%` or `str.format` would write a value. _core/log/conversion.h explains the parts."""

    kind: str = "s"
    align: str = ""
    sign: str = ""
    has_prefix: bool = False
    fill: str = " "
    width: int = 0
    precision: int = -1


class _Piece(NamedTuple):
    """In the order that _core/log/piece.c reads."""

    value: str
    encoding: Encoding = "raw"
    text: bytes = b""
    needs: int = 0
    min_level: int = _LOWEST_LEVEL
    max_level: int = _HIGHEST_LEVEL
    before: bytes = b""
    after: bytes = b""
    conversion: tuple[int, ...] = ()


Part: TypeAlias = str | list[_Piece]  # Text stands for itself.


def literal(text: bytes, encoding: Encoding = "raw") -> Part:
    return [_Piece("literal", encoding, text)]


def value(name: Value, encoding: Encoding = "raw", argument: bytes = b"", conversion: Conversion | None = None) -> Part:
    numbers = (ord(each or "\0") if isinstance(each, str) else int(each) for each in conversion or ())
    return [_Piece(name, encoding, argument, conversion=tuple(numbers))]


def json_string(name: Value, encoding: Encoding = "json") -> Part:
    return list(_pieces('"', value(name, encoding), '"'))


def if_any(before: str, name: Value, encoding: Encoding, after: str) -> Part:
    """The value between two texts, which are left out if it is empty."""
    return [_Piece(name, encoding, before=before.encode(), after=after.encode())]


def utc_time(pattern: str) -> Part:
    """To the second. The pattern may use strftime's %Y %m %d %H %M %S and %%."""
    return [_Piece("time", text=pattern.encode())]


def time_of_day(pattern: str, *, utc: bool) -> Part:
    return utc_time(pattern) if utc else value("local_strftime", argument=pattern.encode())


def timestamp(*, utc: bool, with_fraction: bool = True) -> Part:
    """2026-12-25T05:40:01.000123Z, or 2026-12-25T06:40:01.000123+01:00."""
    digits = (".", microseconds()) if with_fraction else ()
    return list(_pieces(time_of_day("%Y-%m-%dT%H:%M:%S", utc=utc), *digits, "Z" if utc else value("utc_offset")))


def fraction(digits: int) -> Part:
    """The first digits, up to six, of the second's fraction."""
    return [_Piece("fraction", text=b"0" * digits)]


def microseconds() -> Part:
    return fraction(6)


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
    pieces: list[_Piece] = []
    for piece in _pieces(*parts):
        if pieces and piece[:2] == pieces[-1][:2] == ("literal", "raw") and piece.needs == pieces[-1].needs:
            piece = piece._replace(text=pieces.pop().text + piece.text)
        pieces.append(piece)
    return b"".join(map(packer.pack, pieces))


def preamble(*, hub_fields: bytes, time_zone: bytes = b"") -> bytes:
    """Goes before a description. The packed fields are added to every record but a point, and its own ones win.

    `time_zone`, from _time_zone.py, stands in for that of the process that writes the lines.
    """
    return line_format([_Piece("hub_fields", text=hub_fields), _Piece("time_zone", text=time_zone)])
