"""How a hub hands records to a Python sink."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import msgpack

from pbbackend._util.text import from_utf8
from pbbackend.log._line_format import Value, line_format, literal, value
from pbbackend.log._raw_record import RawRecord
from pbbackend.log._record import Record
from pbbackend.log.fields import unpack_fields

# The line format in which a hub hands records to Python: a msgpack array each, in the order of RawRecord.
_PACKED_VALUES: tuple[Value, ...] = (
    *("level", "logger", "file", "line", "function", "pid", "worker"),
    *("time_ns", "kind", "flags", "message", "fields_packed", "exception", "level_name"),
)
PACKED = line_format(
    literal(msgpack.Packer(buf_size=8).pack_array_header(len(_PACKED_VALUES))),
    *(value(name, "msgpack") for name in _PACKED_VALUES),
)


def _unpacker(batch: bytes, *, raw: bool) -> Any:
    unpacker = msgpack.Unpacker(
        raw=raw, unicode_errors="surrogatepass", max_buffer_size=0, read_size=1024, use_list=False
    )
    unpacker.feed(batch)
    return unpacker


def unpack_raw_records(batch: bytes) -> Iterator[RawRecord]:
    """From the line format PACKED."""
    decode = functools.cache(lambda *names: tuple(map(from_utf8, names)))  # Many records have the same.
    for level, logger, file, line, function, pid, worker, *rest, level_name in _unpacker(batch, raw=True):
        logger, file, function, worker, level_name = decode(logger, file, function, worker, level_name)
        values = level, logger, file, line, function, pid, worker, *rest, level_name, b""
        yield RawRecord._make(values)


def unpack_records(batch: bytes) -> Iterator[tuple[int, int, Record]]:
    """Kind, flags and record, from the line format PACKED. Not for points, whose message is not text."""
    for values in _unpacker(batch, raw=False):
        level, logger, file, line, function, pid, worker, time_ns, kind, flags, message, fields, error, name = values
        record = Record(
            file,
            line,
            level,
            message,
            time=time_ns / 1e9,
            pid=pid,
            worker=worker,
            logger=logger,
            function=function,
            fields=unpack_fields(fields),
            exception=error or None,
            own_level_name="" if name == logging.getLevelName(level) else name,
        )
        yield kind, flags, record
