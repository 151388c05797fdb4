"""The Pythons of a command, as exec knows them, and the records of how a process ended."""

import contextlib
import fcntl
import logging
import os
import re
import signal
import socket
import struct
from collections.abc import Iterator, Sequence

from pbbackend._util.exits import describe_exit
from pbbackend.log._record import Record
from pbbackend.log.startup import last_words
from pbbackend.log.startup.link import CATCH_UP, Link, Printed

LOGGER = "pbbackend.exec"

# From linux/pidfd.h: the first version of struct pidfd_info, which begins with a mask and ends with the exit status.
_PIDFD_INFO = struct.Struct("=Q52xi")
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8

_FRAME = re.compile(r'most recent call first\):\n(?:  \S.*\n)*?  File "(.*)", line (\d+) in (.*)')
_CRASHES = signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL
_ASKED_TO_END = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE  # As a pool ends its workers.


class Python:
    """A process that has announced itself. Without a pidfd, its last words are read only when exec ends."""

    def __init__(self, pid: int, last_words_fd: int, pidfd: int | None = None) -> None:
        self.pid = pid
        self.pidfd = pidfd
        self._last_words_fd = last_words_fd

    def name(self) -> str:
        return last_words.read_slot(self._last_words_fd, last_words.NAME_SLOT).decode(errors="replace")

    def stack(self) -> list[str]:
        return last_words.read_stack(self._last_words_fd)

    def unfinished_lines(self) -> Iterator[Record]:
        for fd in 1, 2:
            printed = Printed.from_bytes(last_words.read_slot(self._last_words_fd, fd))
            if printed is not None and printed.message.strip():
                printed.pid, printed.worker = self.pid, self.name()
                yield record_of(printed)

    def exit_code(self) -> int | None:
        """Of a process that has ended. Before Linux 6.15, it is unknown once the parent has reaped the process."""
        assert self.pidfd is not None
        with contextlib.suppress(OSError, ValueError, IndexError):
            with open(f"/proc/{self.pid}/stat", "rb") as file:
                state, *_, status = file.read().rpartition(b")")[2].split()[:50]
            signal.pidfd_send_signal(self.pidfd, 0)  # Not yet reaped, so that pid was still its own.
            if state in b"ZX":
                return os.waitstatus_to_exitcode(int(status))
        with contextlib.suppress(OSError):
            asked = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
            mask, number = _PIDFD_INFO.unpack(fcntl.ioctl(self.pidfd, _PIDFD_GET_INFO, asked))
            if mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(number)
        return None

    def close(self) -> None:
        os.close(self._last_words_fd)
        if self.pidfd is not None:
            os.close(self.pidfd)


def record_of(printed: Printed) -> Record:
    file, line, function = printed.site
    record = Record(file, line, printed.level, printed.message, logger=printed.logger, function=function)
    record.time, record.pid, record.worker = printed.time, printed.pid, printed.worker
    return record


def listen(link: Link) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    listener.bind(link.address)
    return listener


def announced(listener: socket.socket, link: Link) -> Iterator[Python | int]:
    """New Pythons, and the descriptors of requests to catch up. Any user can reach the socket, but lacks the mark."""
    with contextlib.suppress(BlockingIOError):
        while True:
            message, fds, _, _ = socket.recv_fds(listener, 64, 2)
            if fds and message.startswith(link.mark) and (pid := message.removeprefix(link.mark)).isdigit():
                yield Python(int(pid), *fds)
            elif message == link.mark + CATCH_UP:
                yield from fds
            else:
                for fd in fds:
                    os.close(fd)


def is_a_crash(code: int | None) -> bool:
    return code is not None and -code in _CRASHES


def death_record(name: str, pid: int, code: int | None, stack: Sequence[str], *, is_command: bool) -> Record | None:
    """None for a clean or unknown end. With a stack, the record has the file and line where the process crashed."""
    if not code and not stack:
        return None
    if is_command or stack or (code is not None and code < 0 and -code not in _ASKED_TO_END):
        level = logging.ERROR
    else:
        level = logging.WARNING if code is not None and code > 0 else logging.INFO
    text = "\n".join(stack)
    found = _FRAME.search(text, max(text.find("Current thread"), 0))
    file, line, function = found.groups() if found else ("<exec>", "0", "")
    message = f"{name} (pid {pid}) {describe_exit(code) if code else 'crashed'}"
    return Record(
        file, int(line), level, message, pid=pid, worker=name, logger=LOGGER, function=function, exception=text or None
    )
