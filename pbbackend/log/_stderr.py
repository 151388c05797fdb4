"""The hub's way to standard error, which may be a pipe that nobody reads or a terminal that is paused."""

import os
import threading

from pbbackend._core import native
from pbbackend._util import console
from pbbackend._util.deadline import Deadline
from pbbackend._util.text import one_line
from pbbackend.log._adapters import LineAdapter
from pbbackend.log._control import Filter

_WAIT_S = 1.0
_STDERR_FD = 2

_last_thread: threading.Thread | None = None


def warn(message: str) -> None:
    """Waits a second at most, and not at all behind an earlier message. One that is late is still written if it can."""
    global _last_thread

    def write() -> None:
        native.mark_hub_thread(native.RECORD_FROM_SINK | native.RECORD_ECHO)  # The stream may log what it is given.
        console.warn(message)

    thread = threading.Thread(target=write, name="pbbackend-warning", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The process is out of threads, or Python is exiting.
        console.warn(message)
        return
    if (_last_thread is None or not _last_thread.is_alive()) and not Deadline(_WAIT_S).join(thread):
        _last_thread = thread


class StderrAdapter(LineAdapter):
    """For the lines that a file refused. It does not use `sys.stderr`, which may lead back to that file."""

    def __init__(self) -> None:
        super().__init__("standard error", Filter(kinds=0), b"")

    def _write(self, lines: bytes) -> None:
        if os.isatty(_STDERR_FD):  # A file's own format leaves control characters in.
            lines = "\n".join(map(one_line, lines.decode().split("\n"))).encode()
        console.write_all(_STDERR_FD, lines)
