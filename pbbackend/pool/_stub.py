"""The parent's handle on one stub process, from its fork to its death."""

import contextlib
import mmap
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Mapping

from pbbackend._core import native
from pbbackend._util.raised import Raised
from pbbackend.errors import StubError
from pbbackend.ipc import Arena, codec
from pbbackend.log import Sink
from pbbackend.pool import _channel
from pbbackend.pool._output import Output

STACK_SIGNAL = signal.SIGUSR2  # A stub answers it by printing every thread's stack and ending, even without the GIL.


def map_receipt(fd: int) -> memoryview:
    """Its first byte is cleared by the caller before each call, and set by the stub before it looks at the call."""
    return native.Mapping(fd, mmap.PAGESIZE).view()


class Stub:
    def __init__(self, name: str, sink: Sink) -> None:
        self.name = name
        self.pid: int | None = None
        self.ready_at: float | None = None
        self.busy_since: float | None = None
        self.caller = 0  # The thread that is blocked in its call, if one is.
        self.fields: Mapping[str, object] | None = None  # Those of the call that it has not answered.
        self.has_answered = False
        self.is_leaving = False  # Dead, or told to stop, or about to be killed.
        self.kill_reason: str | None = None  # Set if the pool itself ends it.
        self.kill_at: float | None = None
        self.told_to_stop = False
        self.start_error: Raised | None = None
        self.obituary = ""
        self.dead = threading.Event()
        with contextlib.ExitStack() as undo:
            ours, theirs = map(undo.enter_context, _channel.socket_pair())
            requests, replies = undo.enter_context(Arena()), undo.enter_context(Arena())
            self.channel = _channel.Channel(ours, outgoing=requests, incoming=replies)
            self.outputs: list[Output] = []
            for stream in "stdout", "stderr":
                self.outputs.append(output := Output(stream, name, sink))
                undo.callback(os.close, output.fd)
                undo.callback(os.close, output.child_fd)
            receipt = os.memfd_create("pbbackend-receipt")
            undo.callback(os.close, receipt)
            os.ftruncate(receipt, mmap.PAGESIZE)
            self.receipt = map_receipt(receipt)
            self._replies = select.poll()
            self._replies.register(ours, select.POLLIN)
            self._child_fds = [theirs.detach(), *(output.child_fd for output in self.outputs), receipt]
            undo.pop_all()

    def child_fds(self) -> list[int]:
        """Socket, standard output and error, the receipt, then the arenas for requests and replies."""
        return [*self._child_fds, self.channel.outgoing.fileno(), self.channel.incoming.fileno()]

    def close_child_fds(self) -> None:
        while self._child_fds:
            os.close(self._child_fds.pop())

    def forked(self, pid: int) -> None:
        self.pid = pid
        for output in self.outputs:
            output.pid = pid

    def tell(self, message: codec.Packed) -> None:
        with contextlib.suppress(_channel.Closed):  # The template reports its death.
            self.channel.send(message)

    def wait_for_reply(self, *, until: float) -> bool:
        while not self._replies.poll(min(max(until - time.monotonic(), 0), 3600) * 1000):
            if time.monotonic() >= until:
                return False
        return True

    def hang_up(self) -> None:
        """Wakes the caller. The socket alone does not tell of the death while a child of the stub holds it."""
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)

    def error(self, kind: type[StubError], message: str, raised: Raised | None = None) -> StubError:
        return kind(message, stub=self.name) if raised is None else raised.as_error(kind, message, stub=self.name)
