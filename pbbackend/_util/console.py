"""Writing to a console from any thread."""

import contextlib
import os
import select
import sys
from typing import TextIO

from pbbackend._util.text import indented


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
    # Past the stream's buffer: a thread that holds its lock during a fork leaves the child unable to print.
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


def warn(message: str) -> None:
    """For trouble that cannot go through the log."""
    stream = sys.__stderr__ if getattr(sys.stderr, "logs_to_hub", False) else sys.stderr
    if stream is not None:
        with contextlib.suppress(OSError, ValueError):
            write(stream, f"pbbackend: {indented(message)}\n")


def wants_color(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    try:
        return stream.isatty()
    except (AttributeError, ValueError):
        return False
