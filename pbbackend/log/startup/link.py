"""What exec and its Pythons agree on: a variable that leads to exec, and frames in its pipes.

A Python makes the records of what it prints, because only it knows the file and line. So that exec does not log the
same text again as it passes it on, the text crosses the pipe in frames, in its place among other programs' bytes. A
Python that has no ring sends its records in frames too.
"""

from __future__ import annotations

import os
import select
import struct
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

VARIABLE = "PBBACKEND_EXEC"
CATCH_UP = b"catch up"  # A message with a descriptor, which exec closes once it has logged what its pipes hold.

# What a part of a pipe's bytes is.
UNFRAMED, TEXT, RECORD_PART, RECORD_END = range(4)

Site = tuple[str, int, str]  # File, line and function.

_HEAD = struct.Struct("<BqQH")  # After the mark: the kind, the monotonic time, the writer and the size.
_MARK_BYTES = 12
_MAX_BODY_BYTES = select.PIPE_BUF - _MARK_BYTES - _HEAD.size  # A pipe never splits a write of up to PIPE_BUF.


def file_identity(fd: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class Printed:
    """A record of a Python's output, on its way to exec."""

    def __init__(self, pid: int, worker: str, time: float, logger: str, level: int, site: Site, message: str) -> None:
        self.pid, self.worker, self.time = pid, worker, time
        self.logger, self.level, self.site, self.message = logger, level, site, message

    def to_bytes(self) -> bytes:
        """The message is last, so more of it can be appended."""
        values = self.pid, self.worker, self.time, self.logger, self.level, *self.site, self.message
        return "\0".join(map(str, values)).encode(errors="surrogatepass")

    @classmethod
    def from_bytes(cls, data: bytes) -> Printed | None:
        """None if it is damaged."""
        try:
            text = data.decode(errors="surrogatepass")
            pid, worker, time, logger, level, file, line, function, message = text.split("\0", 8)
            return cls(int(pid), worker, float(time), logger, int(level), (file, int(line), function), message)
        except ValueError:
            return None


class Link:
    """`mark` is random, and known only to those who can read the command's environment."""

    def __init__(
        self, *, hub: str, pid: int, mark: bytes, is_console: bool, pipes: set[tuple[int, int] | None]
    ) -> None:
        self.hub = hub
        self.pid = pid
        self.mark = mark
        self.is_console = is_console  # The log takes the place of some of the command's output.
        self.pipes = pipes
        self.address = f"\0{hub}.exec"  # Of the socket at which each Python announces itself.

    @staticmethod
    def new_mark() -> bytes:
        return os.urandom(_MARK_BYTES)

    @classmethod
    def parse(cls, text: str) -> Link:
        hub, pid, mark, is_console, *numbers = text.split()
        pipes = zip(map(int, numbers[::2]), map(int, numbers[1::2]), strict=True)
        return cls(hub=hub, pid=int(pid), mark=bytes.fromhex(mark), is_console=is_console == "1", pipes=set(pipes))

    def __str__(self) -> str:
        numbers = (number for pipe in self.pipes for number in pipe or ())
        return " ".join(map(str, [self.hub, self.pid, self.mark.hex(), int(self.is_console), *numbers]))

    def leads_here(self, fd: int) -> bool:
        return file_identity(fd) in self.pipes

    def write_text(self, fd: int, data: bytes) -> None:
        for start in range(0, len(data), _MAX_BODY_BYTES):
            self._write(fd, TEXT, 0, data[start : start + _MAX_BODY_BYTES])

    def write_record(self, fd: int, printed: Printed) -> None:
        data, writer = printed.to_bytes(), printed.pid << 32 | id(printed) & 0xFFFFFFFF
        for start in range(0, len(data), _MAX_BODY_BYTES):
            end = start + _MAX_BODY_BYTES
            self._write(fd, RECORD_PART if end < len(data) else RECORD_END, writer, data[start:end])

    def _write(self, fd: int, kind: int, writer: int, body: bytes) -> None:
        frame = self.mark + _HEAD.pack(kind, time.monotonic_ns(), writer, len(body)) + body
        while True:
            try:
                os.write(fd, frame)
                return
            except BlockingIOError:  # Another program has made the pipe non-blocking.
                waiter = select.poll()
                waiter.register(fd, select.POLLOUT)
                waiter.poll()

    def split(self, data: bytes) -> Iterator[tuple[int, int, int, bytes]]:
        """Takes all that a pipe held. Gives each part's kind, time, writer and bytes. Unframed bytes have time 0."""
        at = 0
        while 0 <= (start := data.find(self.mark, at)) <= len(data) - _MARK_BYTES - _HEAD.size:
            if start > at:
                yield UNFRAMED, 0, 0, data[at:start]
            kind, time_ns, writer, size = _HEAD.unpack_from(data, start + _MARK_BYTES)
            at = start + _MARK_BYTES + _HEAD.size + size
            yield kind, time_ns, writer, data[at - size : at]
        if at < len(data):
            yield UNFRAMED, 0, 0, data[at:]
