"""The sinks whose lines the hub renders natively. Each is only settings: a hub opens it, and closes it again."""

import logging
import os
import stat
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, Protocol, TextIO, runtime_checkable

from pbbackend._core import native
from pbbackend._util.console import wants_color
from pbbackend._util.deadline import Deadline
from pbbackend.errors import BadValue
from pbbackend.log import _levels
from pbbackend.log._control import FileSettings
from pbbackend.log._record import Record

Style = Literal["text", "json", "triton", "triton-iso8601"]

_STYLES = {
    "text": native.STYLE_TEXT,
    "json": native.STYLE_JSON,
    "triton": native.STYLE_TRITON,
    "triton-iso8601": native.STYLE_TRITON_ISO8601,
}


@runtime_checkable
class Sink(Protocol):
    """A sink of your own. The hub calls it on a thread that serves no other sink.

    It may also have `flush()` and `close()`, which the hub's own call, and a `level` below which it gets nothing.
    """

    def emit(self, records: Sequence[Record], /) -> None: ...


class Companion(Protocol):
    """Threads that read a hub's file for as long as the hub is open. Each call comes once the file is written."""

    def flush(self, deadline: Deadline, *, closing: bool) -> None: ...
    def close(self, deadline: Deadline) -> None: ...


def _check_style(style: Style) -> Style:
    if style not in _STYLES:
        raise BadValue(f"{style!r} is not a style: use {', '.join(_STYLES)}")
    return style


class FileSink:
    """Appends a line a record to a file, which one hub at a time may use. Missing folders are made.

    With `max_bytes`, the file becomes `path.1` before it would pass that size, `path.1` becomes `path.2`, and so on.
    Only the newest `keep` of those stay; by default all do.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        level: int | str = logging.NOTSET,
        style: Style = "text",
        max_bytes: int | None = None,
        keep: int | None = None,
    ) -> None:
        for name, value, least in ("max_bytes", max_bytes, 1), ("keep", keep, 0):
            if value is not None and not (isinstance(value, int) and least <= value < 1 << 62):
                raise BadValue(f"{name} is {value!r}, but must be a whole number from {least} up")
        if keep is not None and max_bytes is None:
            raise BadValue("keep counts rotated files, so it needs max_bytes too")
        self.path = Path(path).absolute()
        self.level = _levels.parse(level)
        self._style = _STYLES[_check_style(style)]
        self._max_bytes = max_bytes
        self._keep = keep

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    def _is_stream(self) -> bool:
        """A pipe or a device can block, and cannot be rotated or recovered."""
        try:
            mode = self.path.stat().st_mode
        except (OSError, ValueError):
            return False
        return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))

    def _start_companion(self, report: Callable[[str], None]) -> Companion | None:
        return None

    def _settings(self) -> FileSettings:
        path = os.path.realpath(self.path)
        return FileSettings(path=path, style=self._style, level=self.level, max_bytes=self._max_bytes, keep=self._keep)


class JsonSink(FileSink):
    """A FileSink that writes one JSON object a line."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        level: int | str = logging.NOTSET,
        max_bytes: int | None = None,
        keep: int | None = None,
    ) -> None:
        super().__init__(path, level=level, style="json", max_bytes=max_bytes, keep=keep)


class ConsoleSink:
    """Writes lines to `stream`, by default whatever `sys.stderr` is at the time.

    Unless `color` says otherwise, text is coloured if the stream is a terminal and NO_COLOR is not set.
    """

    def __init__(
        self,
        stream: TextIO | None = None,
        *,
        level: int | str = logging.NOTSET,
        style: Style = "text",
        color: bool | None = None,
    ) -> None:
        self.level = _levels.parse(level)
        self._given_stream = stream
        self._style_name = _check_style(style)
        self._color = color

    def __repr__(self) -> str:
        return "ConsoleSink()"

    @property
    def _stream(self) -> TextIO:
        return sys.stderr if self._given_stream is None else self._given_stream

    @property
    def _style(self) -> int:
        color = wants_color(self._stream) if self._color is None else self._color
        return native.STYLE_COLOR if color and self._style_name == "text" else _STYLES[self._style_name]
