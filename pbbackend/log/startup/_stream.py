"""`sys.stdout` and `sys.stderr` under exec: real text streams that also log each line, with its file and line."""

from __future__ import annotations

import _thread
import io
import sys

from ._sender import ERROR, Sender
from .link import Printed, Site
from .text import Diversion, Lines, message_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any


def site_of(frame: FrameType | None) -> Site:
    """With no frame, the interpreter itself is writing, after the main program has ended."""
    if frame is None:
        return getattr(sys.modules.get("__main__"), "__file__", None) or "<string>", 0, ""
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


class _Bytes(io.BufferedWriter):
    """The stream's `buffer`. exec logs its lines. It holds nothing back, which keeps it in order with the text."""

    def write(self, data: Any, /) -> int:
        size = super().write(data)
        self.flush()
        return size


class _EncodedText(io.BufferedIOBase):
    """Where the stream's own text goes. It is framed if it has been logged."""

    def __init__(self, plain: _Bytes, sender: Sender) -> None:
        self.is_logged = False
        self._plain, self._fd, self._link = plain, plain.fileno(), sender.link
        self.name = plain.name

    def write(self, data: Any, /) -> int:
        if not (self.is_logged and self._link.leads_here(self._fd)):
            return self._plain.write(data)
        self._link.write_text(self._fd, data)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._plain.fileno()

    def isatty(self) -> bool:
        return self._plain.isatty()

    def close(self) -> None:
        self._plain.close()

    @property
    def closed(self) -> bool:
        return self._plain.closed


class _Unfinished(Lines):
    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site  # Of its first piece.


class LoggedStream(io.TextIOWrapper):
    """While its descriptor leads elsewhere, as after `os.dup2`, it only writes."""

    mode = "w"

    def __init__(self, original: io.TextIOWrapper, name: str, level: int, sender: Sender) -> None:
        self._fd = original.fileno()
        raw = io.FileIO(self._fd, "wb", closefd=False)
        raw.name = original.name
        self._bytes = _Bytes(raw)
        self._encoded = _EncodedText(self._bytes, sender)
        super().__init__(
            self._encoded,
            encoding=original.encoding,
            errors=original.errors,
            newline="\n",
            line_buffering=True,
            write_through=original.write_through,
        )
        self.diverted = Diversion()
        self.exit_message: tuple[str, Site] | None = None  # Of the latest `sys.exit`, which Python prints later.
        self._logger, self._level, self._sender = name, level, sender
        self._unfinished: dict[int, _Unfinished] = {}  # By thread.
        self._kept: _Unfinished | None = None  # The one that is in the process's last words.
        self._is_stopped = False

    @property
    def logs_to_hub(self) -> bool:
        """Whether its lines go where this process's other records do."""
        writer = self._sender.writer
        return writer is not None and self._is_captured() and writer.is_process_hub()

    @property
    def buffer(self) -> _Bytes:
        return self._bytes

    def detach(self) -> _Bytes:
        self.flush()
        return self._bytes

    def write(self, text: str, /) -> int:
        if isinstance(text, str) and not self._bytes.closed:
            # The log comes first, so whatever has been seen on the output is in it.
            self._encoded.is_logged = self._is_captured() and self._take(text, sys._getframe().f_back)
        try:
            return super().write(text)
        except Exception as error:
            error.__traceback__ = None  # It then ends at the program's own line, as a plain stream's does.
            raise

    def flush(self) -> None:
        """Where the log is all that the user sees, a prompt must not wait for the end of its line."""
        if self._unfinished and self._sender.link.is_console:
            line = self._unfinished.get(thread := _thread.get_ident())
            if line is not None and not line.is_redrawn:
                self._finish(thread)
        try:
            super().flush()
        except Exception as error:
            error.__traceback__ = None
            raise

    def stop(self) -> None:
        """At exit. Later text is left to exec, because the modules that would log it are being emptied."""
        for thread in list(self._unfinished):
            self._finish(thread)
        self._is_stopped = True
        try:
            super().flush()
        except (OSError, ValueError):  # It has no reader, or is closed.
            return

    def forget_parents_lines(self) -> None:
        self._unfinished.clear()
        self.diverted.forget_threads()
        self._kept = None

    def _is_captured(self) -> bool:
        return (not self._is_stopped or self.diverted.texts is not None) and self._sender.link.leads_here(self._fd)

    def _take(self, text: str, frame: FrameType | None) -> bool:
        """False if the text is not logged here."""
        if (diverted := self.diverted.texts) is not None:
            diverted.append(text)
            return True
        if self.exit_message is not None and text in (self.exit_message[0], f"{self.exit_message[0]}\n"):
            (_, site), self.exit_message = self.exit_message, None
            return self._sender.send(self._fd, self._logger, ERROR, site, text.strip("\n"))
        line = self._unfinished.get(thread := _thread.get_ident())
        if line is None:
            line = self._unfinished[thread] = _Unfinished(site_of(frame))
        finished = line.add(text)
        if line is self._kept and not (finished or line.is_redrawn or "\n" in text):
            self._sender.last_words.append(self._fd, text.encode(errors="surrogatepass"))
            return True
        site = line.site
        if line.is_empty:
            self._drop(thread)
        else:
            line.site = site_of(frame) if finished else site
            self._keep(line)
        return self._send(finished, site)

    def _finish(self, thread: int) -> None:
        if (line := self._drop(thread)) is not None:
            self._send(line.finish(), line.site)

    def _drop(self, thread: int) -> _Unfinished | None:
        line = self._unfinished.pop(thread, None)
        if line is not None and line is self._kept:
            self._keep(next(iter(list(self._unfinished.values())), None))
        return line

    def _keep(self, line: _Unfinished | None) -> None:
        self._kept = line
        kept = (
            b"" if line is None else Printed(0, "", 0, self._logger, self._level, line.site, line.unfinished).to_bytes()
        )
        self._sender.last_words.set(self._fd, kept)

    def _send(self, lines: list[str], site: Site) -> bool:
        message = message_of(lines)
        return not message or self._sender.send(self._fd, self._logger, self._level, site, message)
