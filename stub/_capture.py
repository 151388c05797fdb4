"""`logging`, `warnings` and `print` in a stub, through the ring and with the caller's own file and line."""

import io
import logging
import sys
import threading
import warnings
from functools import partial
from typing import Any, BinaryIO, TextIO

import pbbackend as pb
from pbbackend.log.routing import install_in_stub
from pbbackend.log.streams import Diversion, Lines, message_of, warning_message


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.lines = Lines()
        self.is_logging = False


class _Stream(io.TextIOBase):
    """Logs each line as it is finished or flushed. Bytes go to the descriptor, whose pipe the parent reads."""

    logs_to_hub = True

    def __init__(self, name: str, level: int, raw: TextIO, written: set["_Stream"]) -> None:
        self.name = f"<{name}>"
        self._log = pb.get_logger(name)
        self._level = level
        self._raw = raw
        self._state = _PerThread()
        self._written = written
        self.diverted = Diversion()

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        state = self._state
        self._written.add(self)
        if state.is_logging:  # With no hub, a record falls back on `logging`, which may print it.
            return self._raw.write(text)
        if (diverted := self.diverted.texts) is not None:  # It goes no further, since the parent logs the pipe too.
            diverted.append(text)
        elif lines := state.lines.add(text):
            self._emit(lines)
        return len(text)

    def flush(self) -> None:
        """A progress bar flushes after each drawing, so a line that is being redrawn stays unfinished."""
        if not self._state.lines.is_redrawn:
            self._emit(self._state.lines.finish())

    def finish_line(self) -> None:
        self._emit(self._state.lines.finish())

    def _emit(self, lines: list[str]) -> None:
        if not (text := message_of(lines)):
            return
        self._state.is_logging = True
        try:
            self._log.log(self._level, text, stacklevel=3)
        finally:
            self._state.is_logging = False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._raw.fileno()

    def reconfigure(self, **settings: Any) -> None:
        """Encodings and buffering do not apply to records."""

    @property
    def buffer(self) -> BinaryIO:
        return self._raw.buffer

    encoding = "utf-8"
    errors = "backslashreplace"
    line_buffering = True


def _show_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: object, **__: object
) -> None:
    logger = logging.getLogger("py.warnings")
    text = warning_message(message, category)
    logger.handle(logger.makeRecord(logger.name, logging.WARNING, filename, lineno, text, (), None))


class Capture:
    """Takes over this process's streams and root logger for good."""

    def __init__(self) -> None:
        self.written: set[_Stream] = set()  # Since the last `flush`.
        self._streams = (
            _Stream("stdout", logging.INFO, sys.stdout, self.written),
            _Stream("stderr", logging.WARNING, sys.stderr, self.written),
        )
        sys.stdout, sys.stderr = self._streams
        install_in_stub()
        warnings.showwarning = _show_warning
        self.follow_levels = partial(logging.root.isEnabledFor, logging.INFO)  # Any log call brings them up to date.

    def flush(self) -> None:
        self.written.clear()
        for stream in self._streams:
            stream.finish_line()
