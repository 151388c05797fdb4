"""Telling which of a logger's handlers can do without a LogRecord, and writing their lines in their place."""

import functools
import io
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from pbbackend._core import native
from pbbackend._util import console
from pbbackend.errors import BadValue
from pbbackend.log._handler import Handler, is_default_formatter
from pbbackend.log._percent_format import compile_format
from pbbackend.log._stdlib import _stock
from pbbackend.log._watch import ABSENT, Reader

ALWAYS, NEVER = -(1 << 62), 1 << 62  # As the lowest level from which something holds.

_HANDLER_METHODS = "handle", "filter", "emit", "format", "flush", "acquire", "release"
_FORMATTER_METHODS = "format", "formatTime", "formatMessage", "usesTime"
_SYNTAXES: dict[type, Any] = {logging.PercentStyle: "%", logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
_OWN_HUB_METHODS = Handler.handle, Handler.emit


class LineWriter(NamedTuple):
    format: native.LineFormat
    wants: int
    write: Callable[[str], None]


class Met(NamedTuple):
    """A handler that a logger's records meet."""

    handler: logging.Handler
    level: int
    is_silent: bool = False  # It does nothing at all.
    is_plain_hub: bool = False  # A pb.Handler that changes nothing about a record.
    stream: Any = None
    identity: str | None = None  # Of the stream.
    line: LineWriter | None = None
    has_no_settings: bool = False  # It has a line, and that is in the format that nobody chose.


def examine(handler: logging.Handler, reader: Reader, state: _stock.State) -> Met:
    if not isinstance(handler, logging.Handler) or hasattr(type(handler), "level"):
        return Met(handler, ALWAYS)
    level = reader.attribute(handler, "level")
    met = Met(handler, clamp(level) if isinstance(level, int) else ALWAYS)
    kind = type(handler)
    if kind is logging.NullHandler:
        is_silent = _stock.has_stock_methods(reader.class_of(handler), ["handle"])
        return met._replace(is_silent=is_silent and not reader.has_any(handler, ["handle"]))
    if type(handler) is Handler:
        reader.class_of(handler), reader.attribute(handler, "formatter")
        is_plain = (Handler.handle, Handler.emit) == _OWN_HUB_METHODS and not handler._formats()
        return met._replace(is_plain_hub=is_plain and _is_untouched(handler, reader))
    if not isinstance(handler, logging.StreamHandler):
        return met
    reader.attribute(handler, "stream")
    stream = getattr(handler, "stream", None)
    met = met._replace(stream=stream, identity=console.identity(stream))
    if kind not in (logging.StreamHandler, logging.FileHandler) or not _writes_plainly(handler, stream, reader):
        return met
    formatter = reader.attribute(handler, "formatter")
    compiled = _format_of(formatter or state.default_formatter, reader, state)
    if compiled is None:
        return met
    line = LineWriter(*compiled, _writer(handler, stream))
    return met._replace(line=line, has_no_settings=formatter is None or is_default_formatter(formatter))


def clamp(level: int) -> int:
    return max(ALWAYS, min(level, NEVER))


def is_captured(stream: object) -> bool:
    """Whether what is written to the stream becomes records."""
    return getattr(stream, "logs_to_hub", False) is True


def _is_untouched(handler: logging.Handler, reader: Reader) -> bool:
    filters = reader.attribute(handler, "filters")
    return type(filters) is list and not reader.members(filters) and not reader.has_any(handler, _HANDLER_METHODS)


def _writes_plainly(handler: Any, stream: object, reader: Reader) -> bool:
    reader.attribute(handler, "terminator")
    return (
        _stock.has_stock_methods(reader.class_of(handler), _HANDLER_METHODS)
        and _is_untouched(handler, reader)
        and reader.attribute(handler, "lock") not in (None, ABSENT)
        and handler.terminator == "\n"
        and (getattr(type(stream), "write", None) in (io.TextIOWrapper.write, io.StringIO.write) or is_captured(stream))
    )


def _format_of(formatter: Any, reader: Reader, state: _stock.State) -> tuple[native.LineFormat, int] | None:
    """None for a formatter whose lines only `logging` can make. It has no public way to ask for the format."""
    if type(formatter) is not logging.Formatter:
        return None
    for name in "converter", "default_time_format", "default_msec_format":
        reader.attribute(formatter, name)
    style, datefmt = reader.attribute(formatter, "_style"), reader.attribute(formatter, "datefmt")
    is_plain = (
        _stock.has_stock_methods(reader.class_of(formatter), _FORMATTER_METHODS)
        and not reader.has_any(formatter, _FORMATTER_METHODS)
        and formatter.converter in (time.localtime, time.gmtime)
        and (formatter.default_time_format, formatter.default_msec_format) == ("%Y-%m-%d %H:%M:%S", "%s,%03d")
        and reader.class_of(style) in _SYNTAXES
        and _stock.has_stock_methods(type(style), ["format", "_format", "usesTime"])
        and (datefmt is None or type(datefmt) is str)
    )
    text = reader.attribute(style, "_fmt") if is_plain else None
    if type(text) is not str:
        return None
    compiled = _compiled(text, _SYNTAXES[type(style)], datefmt or None, formatter.converter is time.gmtime, state.zone)
    return compiled if compiled is None or state.notes_origin or not compiled[1] else None


@functools.lru_cache(maxsize=256)
def _compiled(
    text: str, syntax: Any, datefmt: str | None, utc: bool, _zone: object
) -> tuple[native.LineFormat, int] | None:
    try:
        compiled = compile_format(text, datefmt, utc=utc, syntax=syntax)
    except BadValue:
        return None
    return None if compiled.uses_fields else (native.LineFormat(compiled.description), compiled.wants)


def _writer(handler: Any, planned_stream: Any) -> Callable[[str], None]:
    """What StreamHandler.handle does with a record's line."""

    def write(line: str) -> None:
        with handler.lock:
            try:
                if (stream := handler.stream) is None:  # Another thread has closed the file, and `emit` reopens it.
                    handler.emit(_record_of(line))
                    return
                stream.write(line)
                stream.flush()
            except RecursionError:
                raise
            except Exception:
                handler.handleError(_record_of(line))

    def pass_through(line: str) -> None:
        with planned_stream.diverted():
            write(line)

    return pass_through if is_captured(planned_stream) else write


def _record_of(line: str) -> logging.LogRecord:
    return logging.makeLogRecord({"msg": line.removesuffix("\n")})
