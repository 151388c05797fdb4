"""The sinks that users give a hub. Each is only settings: a hub opens it, and closes it again."""

import logging
import os
import stat
import sys
from pathlib import Path
from typing import Literal, TextIO

from pbbackend._util.console import is_terminal, wants_color
from pbbackend.errors import BadType, BadValue
from pbbackend.log import _levels
from pbbackend.log._adapters import ConsoleAdapter, DeviceAdapter, RecordAdapter
from pbbackend.log._control import FileSettings, Filter
from pbbackend.log._outputs import BuiltinSink, Outputs
from pbbackend.log._periods import Rotate, parse_period
from pbbackend.log._record import Sink
from pbbackend.log._sink_format import SinkFormat
from pbbackend.log._styles import Style


class FileSink(BuiltinSink):
    """Appends a line a record to a file, which unrelated hubs cannot share. Missing folders are made.

    Lines have a `style`, by default "text", or are what `logging.Formatter(format, datefmt)` gives. Unless `utc` says
    otherwise, a style's times are UTC and a format's are local.

    A file that is moved or deleted is opened anew at the next record.

    With `max_bytes`, the file becomes `path.1` before it would pass that size, `path.1` becomes `path.2`, and so on.
    With `rotate`, such as "midnight" or "hourly" on the clock of its lines, the same happens at the first record of
    each period. `compress="gzip"` turns those files into `path.1.gz` and so on, on a thread of its own.
    Only the newest `keep` of those stay. By default all do, and those past `path.20` are numbered down from
    `path.999999`, so that they need no more renaming. A higher number is always an older file.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        level: int | str = logging.NOTSET,
        style: Style | None = None,
        format: str | None = None,
        datefmt: str | None = None,
        utc: bool | None = None,
        max_bytes: int | None = None,
        rotate: Rotate | None = None,
        keep: int | None = None,
        compress: Literal["gzip"] | None = None,
    ) -> None:
        for name, value, least in ("max_bytes", max_bytes, 1), ("keep", keep, 0):
            if value is not None and not (isinstance(value, int) and least <= value < 1 << 62):
                raise BadValue(f"{name} is {value!r}, but must be a whole number from {least} up")
        if compress not in (None, "gzip"):
            raise BadValue(f'compress is {compress!r}, but must be "gzip" or None')
        for name, given in ("keep", keep), ("compress", compress):
            if given is not None and max_bytes is None and rotate is None:
                raise BadValue(f"{name} is for rotated files, so it needs max_bytes or rotate too")
        self.path = Path(path).absolute()
        self.level = _levels.parse(level)
        self._format = SinkFormat(style, format, datefmt, utc)
        self._max_bytes = max_bytes
        self._period = None if rotate is None else parse_period(rotate)._replace(is_local=not self._format.utc)
        self._keep = keep
        self._compress = compress is not None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    def _is_stream(self) -> bool:
        """A pipe or a device can block, and cannot be rotated or recovered."""
        try:
            mode = self.path.stat().st_mode
        except (OSError, ValueError):
            return False
        return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))

    def _add_to(self, outputs: Outputs) -> None:
        filter = Filter(min_level=self.level)
        if self._is_stream():
            if self._period is not None or self._compress:
                raise BadValue(f"{self.path} is a pipe or a device, so it takes neither rotate nor compress")
            line_format = self._format.describe(outputs, on_terminal=self.path.is_char_device())
            adapter = DeviceAdapter(repr(self), filter, line_format, self.path)
            if self._format.is_free_text:
                adapter.mark_record_ends()
            outputs.add_console(adapter, self.path)
            return
        outputs.has_local_files |= not self._format.utc
        path = os.path.realpath(self.path)
        outputs.files.append(
            FileSettings(
                filter=filter,
                line_format=self._format.describe(outputs),
                path=path,
                max_bytes=self._max_bytes,
                period=self._period,
                keep=self._keep,
                compress=self._compress,
            )
        )


class JsonSink(FileSink):
    """A FileSink that writes one JSON object a line."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        level: int | str = logging.NOTSET,
        utc: bool = True,
        max_bytes: int | None = None,
        rotate: Rotate | None = None,
        keep: int | None = None,
        compress: Literal["gzip"] | None = None,
    ) -> None:
        super().__init__(
            path, level=level, style="json", utc=utc, max_bytes=max_bytes, rotate=rotate, keep=keep, compress=compress
        )


class ConsoleSink(BuiltinSink):
    """Writes lines to `stream`, by default whatever `sys.stderr` is at the time.

    Unless `color` says otherwise, text is coloured if the stream is a terminal and NO_COLOR is not set. `style`,
    `format`, `datefmt` and `utc` are as for a FileSink.
    """

    def __init__(
        self,
        stream: TextIO | None = None,
        *,
        level: int | str = logging.NOTSET,
        style: Style | None = None,
        format: str | None = None,
        datefmt: str | None = None,
        utc: bool | None = None,
        color: bool | None = None,
    ) -> None:
        self.level = _levels.parse(level)
        self._given_stream = stream
        self._format = SinkFormat(style, format, datefmt, utc)
        if color and format is not None:
            raise BadValue('color=True is for the style "text": put the escape codes into the format instead')
        self._color = color

    def __repr__(self) -> str:
        return "ConsoleSink()"

    def _stream(self) -> TextIO:
        return sys.stderr if self._given_stream is None else self._given_stream

    def _add_to(self, outputs: Outputs) -> None:
        lines, filter = self._format, Filter(min_level=self.level)
        color = wants_color(self._stream()) if self._color is None else self._color
        line_format = lines.describe(outputs, on_terminal=is_terminal(self._stream()), color=color)
        adapter = ConsoleAdapter(repr(self), filter, line_format, self._stream, has_json_strings=lines.has_json_strings)
        if lines.is_free_text:
            adapter.mark_record_ends()
        outputs.add_console(adapter, self._stream())


class _UserSink(BuiltinSink):
    def __init__(self, sink: Sink) -> None:
        _levels.parse(getattr(sink, "level", logging.NOTSET))  # A bad level is refused before the hub opens.
        self._sink = sink

    def _add_to(self, outputs: Outputs) -> None:
        outputs.adapters.append(RecordAdapter(type(self._sink).__name__, self._sink))


def checked_sink(sink: object) -> BuiltinSink:
    """Raises BadType for what is not a sink."""
    if isinstance(sink, BuiltinSink):
        return sink
    if isinstance(sink, logging.Handler):
        raise BadType(f"{sink!r} is a logging handler, not a sink: add it to a logger, and use pb.LoggingSink()")
    if isinstance(sink, type) or not isinstance(sink, Sink):
        raise BadType(f"{sink!r} is not a sink: use pb.FileSink(path), or an object with emit(records)")
    return _UserSink(sink)
