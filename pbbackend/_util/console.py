"""Writing to a console from any thread."""

import contextlib
import io
import os
import select
import sys
import threading
from typing import Any, TextIO

from pbbackend._util.text import indented


class _Writing(threading.local):
    error = False


_writing = _Writing()


def _encoding(stream: TextIO) -> str:
    return getattr(stream, "encoding", None) or "utf-8"


def takes_unicode(stream: TextIO) -> bool:
    return _encoding(stream).lower().startswith("utf")


def write(stream: TextIO, text: str) -> None:
    encoding = _encoding(stream)
    data = text.encode(encoding, "backslashreplace")
    if stream is not sys.__stderr__ and stream is not sys.__stdout__:
        stream.write(data.decode(encoding))
        stream.flush()
        return
    # Bypass the stream's buffer: a thread that holds its lock during a fork leaves the child unable to print.
    write_all(stream.fileno(), data)


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            waiter = select.poll()
            waiter.register(fd, select.POLLOUT)
            waiter.poll()


def write_error(text: str) -> None:
    """Writes to `sys.stderr`, or to the original one if the host's replacement may log what it is given."""
    is_nested, _writing.error = _writing.error, True
    try:
        stream = sys.stderr if _is_plain(sys.stderr) and not is_nested else sys.__stderr__
        if stream is not None:
            with contextlib.suppress(OSError, ValueError):
                write(stream, text)
    finally:
        _writing.error = is_nested


def _is_plain(stream: object) -> bool:
    return getattr(type(stream), "write", None) in (io.TextIOWrapper.write, io.StringIO.write) and (
        "write" not in vars(stream)
    )


def warn(message: str) -> None:
    """For trouble that cannot go through the log."""
    write_error(f"pbbackend: {indented(message)}\n")


def identity(stream: Any) -> str | None:
    """The same in every process for streams, or paths, that lead to the same file. None if there is no such file."""
    try:
        status = os.stat(stream if isinstance(stream, os.PathLike) else stream.fileno())
    except (AttributeError, NotImplementedError, OSError, TypeError, ValueError):
        return None
    return f"{status.st_dev}:{status.st_ino}"


def wants_color(stream: TextIO) -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb" and is_terminal(stream)


def is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):
        return False
