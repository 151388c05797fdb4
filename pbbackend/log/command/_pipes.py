"""The two pipes that are a command's standard output and error."""

import fcntl
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pbbackend.log.startup.link import RECORD_END, RECORD_PART, Link, Printed


class Part(NamedTuple):
    """Of what a pipe carried: bytes for the user, or a record for the log."""

    time_ns: int  # 0 for bytes that were in no frame, which nobody has logged.
    data: bytes = b""
    record: Printed | None = None


class Pipe:
    """`target` is exec's own descriptor for the same stream."""

    def __init__(self, target: int, *, has_log: bool, is_shown: bool) -> None:
        self.target = target
        self.has_log = has_log  # The log is written to the target.
        self.is_shown = is_shown  # What it carries is passed on to the target.
        self.fd, self.child_fd = os.pipe()
        os.set_blocking(self.fd, False)
        self.is_open = True
        self.waiting: deque[Part] = deque()
        self._record_parts: dict[int, list[bytes]] = {}  # By writer.

    def read(self, link: Link) -> bool:
        """Empties the pipe into `waiting`, so that no frame is split. False if it has no writer."""
        try:
            data = os.read(self.fd, fcntl.fcntl(self.fd, fcntl.F_GETPIPE_SZ))
        except BlockingIOError:
            return True
        now_ns = time.monotonic_ns()  # A writer in another time namespace may be ahead.
        for kind, time_ns, writer, body in link.split(data):
            if kind == RECORD_PART:
                self._record_parts.setdefault(writer, []).append(body)
            elif kind == RECORD_END:
                record = Printed.from_bytes(b"".join([*self._record_parts.pop(writer, ()), body]))
                self.waiting.append(Part(min(time_ns, now_ns), record=record))
            else:
                self.waiting.append(Part(min(time_ns, now_ns), body))
        return bool(data)

    def close(self) -> None:
        """Its writers get SIGPIPE from now on."""
        if self.is_open:
            self.is_open = False
            os.close(self.fd)


def take_in_order(pipes: Sequence[Pipe], *, read_at_ns: int) -> Iterator[tuple[Pipe, Part]]:
    """What waits in two pipes, which were both read after that time. Frames come in the order of their writing.

    A later frame stays, because one that came before it may have missed the read of the other pipe. Bytes with no time
    go by the order of `pipes`.
    """
    while ready := [pipe for pipe in pipes if pipe.waiting and pipe.waiting[0].time_ns <= read_at_ns]:
        pipe = ready[-1] if 0 < ready[-1].waiting[0].time_ns < ready[0].waiting[0].time_ns else ready[0]
        yield pipe, pipe.waiting.popleft()
