"""What each Python under exec does as it starts: it logs its output, its warnings and its last words."""

from __future__ import annotations

import _socket  # `socket` takes twenty times as long to import, to make its enums.
import atexit
import faulthandler
import io
import os
import select
import struct
import sys
import warnings

from ._sender import INFO, WARNING, Sender
from ._stream import LoggedStream, site_of
from .last_words import NAME_SLOT
from .link import CATCH_UP, VARIABLE, Link
from .text import warning_message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from pbbackend.log._exec_writer import ExecWriter

_WAIT_MS = 2000  # For an exec that is stopped, or whose output nobody reads.


class Child:
    """Takes over this process for good. `load` imports pbbackend, and leads to a call of `attach`."""

    def __init__(self, load: Callable[[], None]) -> None:
        self._link = link = Link.parse(os.environ[VARIABLE])
        self._load = load
        self._main_pid = os.getpid() if os.getppid() == link.pid else None
        self._rank = os.environ.get("RANK", "")
        self._name = ""
        self.sender = Sender(link, self.name)
        self._originals = sys.stdout, sys.stderr  # Collecting them would close their buffers, which others may hold.
        self._streams = {
            name: LoggedStream(stream, name, level, self.sender)
            for name, level, stream in [("stdout", INFO, sys.stdout), ("stderr", WARNING, sys.stderr)]
            if type(stream) is io.TextIOWrapper and link.leads_here(stream.fileno())
        }
        for name, stream in self._streams.items():
            vars(sys)[name] = vars(sys)[f"__{name}__"] = stream
            atexit.register(stream.stop)
        if "stderr" in self._streams:
            _note_exit_messages(self._streams["stderr"])
        self._print_warning, warnings.showwarning = warnings.showwarning, self._show_warning
        os.register_at_fork(after_in_child=self._after_fork)
        self._announce()
        if self.sender.last_words.fd >= 0 and not faulthandler.is_enabled():
            faulthandler.enable(self.sender.last_words.fd)

    def name(self) -> str:
        """This process's name as a worker. It is also left in the last words."""
        pid, parts = os.getpid(), [f"rank-{self._rank}"] if self._rank.isdecimal() else []
        current = getattr(sys.modules.get("multiprocessing.process"), "current_process", None)
        # A spawned child has its name while it imports the main module, before it has a parent.
        if pid != self._main_pid and current is not None and current().name != "MainProcess":
            parts.append(current().name)
        name = "/".join(parts) or ("main" if pid == self._main_pid else f"pid-{pid}")
        if name != self._name:
            self._name = name
            self.sender.last_words.set(NAME_SLOT, name.encode(errors="backslashreplace"))
        return name

    def attach(self, writer: ExecWriter) -> None:
        """Records go by the ring from now on. They would overtake those in the pipes, so exec first catches up."""
        try:
            reader, theirs = os.pipe()
        except OSError:
            return
        try:
            self._tell(CATCH_UP, [theirs])
        finally:
            os.close(theirs)
        waiter = select.poll()
        waiter.register(reader, select.POLLIN)
        waiter.poll(_WAIT_MS)
        os.close(reader)
        self.sender.writer = writer

    def _after_fork(self) -> None:
        self._name = ""
        for stream in self._streams.values():
            stream.forget_parents_lines()
        self._announce()

    def _announce(self) -> None:
        """Gives exec this process's last words and a pidfd, which tells it of the death whoever the parent is."""
        last_words = self.sender.last_words
        try:
            last_words.open()
        except OSError:
            return
        self.name()
        try:
            pidfds = [os.pidfd_open(os.getpid())]
        except (OSError, AttributeError):  # Before Linux 5.3, or built for it.
            pidfds = []
        self._tell(b"%d" % os.getpid(), [last_words.fd, *pidfds])
        for fd in pidfds:
            os.close(fd)

    def _tell(self, message: bytes, fds: list[int]) -> None:
        """An exec that cannot be reached knows less about this process's end, which is no reason to fail."""
        socket = None
        try:
            socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
            socket.settimeout(_WAIT_MS / 1000)
            socket.connect(self._link.address)
            rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds)
            socket.sendmsg([self._link.mark, message], [rights])
        except OSError:
            pass
        finally:
            if socket is not None:
                socket.close()

    def _show_warning(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: Any = None,
        line: str | None = None,
    ) -> None:
        arguments = message, category, filename, lineno, file, line
        if not self._link.leads_here(2) and not sys.is_finalizing():
            self._load()
        site, stream = (str(filename), lineno or 0, ""), self._streams.get("stderr")
        if self.sender.send(2, "py.warnings", WARNING, site, warning_message(message, category)) and stream is not None:
            with stream.diverted():
                self._print_warning(*arguments)
        else:
            self._print_warning(*arguments)


def _note_exit_messages(stderr: LoggedStream) -> None:
    """Python prints the text of `sys.exit` once every frame is gone, so its file and line are noted at the call."""
    original = sys.exit

    def exit(status: Any = None, /) -> NoReturn:
        if isinstance(status, str | Exception):
            stderr.exit_message = str(status), site_of(sys._getframe().f_back)
        original(status)

    exit.__module__, exit.__qualname__, exit.__doc__ = "sys", "exit", original.__doc__  # So that it can be pickled.
    sys.exit = exit
