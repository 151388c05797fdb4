"""The parent's state for one stub process, from its fork to its death."""

import contextlib
import enum
import math
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from pbbackend._util.raised import Raised
from pbbackend.errors import StubDied
from pbbackend.log import Sink
from pbbackend.pool import messages
from pbbackend.pool._output import Output
from pbbackend.pool.channel import Channel, Frame
from pbbackend.pool.link import Link, OnSent
from pbbackend.pool.outgoing import Outgoing, pack_likely_plain
from pbbackend.pool.sockets import Closed

if TYPE_CHECKING:
    from pbbackend.pool._call import PendingCall
    from pbbackend.pool.answers import Answer


class NotStarted(StubDied):
    """The one stub that could run the call died before it began it."""


class Phase(enum.Enum):
    """A stub only moves down this list, and may skip steps."""

    STARTING = enum.auto()
    SERVING = enum.auto()  # Idle or busy. Only in this phase is it given calls.
    STOPPING = enum.auto()  # It has been sent Stop.
    DISCONNECTED = enum.auto()  # Its socket closed in a call. It is killed at `signal_at`, unless it exits first.
    KILLED = enum.auto()  # It has been sent the stack signal, and gets SIGKILL at `signal_at`.
    EXITED = enum.auto()  # Its death is being logged.
    REMOVED = enum.auto()  # Its slot is free. Its channel is closed as soon as it has no call.


class Stub:
    """Only the I/O loop changes it, but for `calls` (the StubTable, on any thread) and what its readers keep."""

    def __init__(
        self, name: str, sink: Sink, on_frame: Callable[["Stub", Frame], None], on_closed: Callable[["Stub"], None]
    ) -> None:
        """The two functions are those of its link."""
        self.name = name
        self.phase = Phase.STARTING
        self.calls: dict[int, PendingCall] = {}  # By id, the oldest first.
        self.is_retiring = False  # The pool has been made smaller. It is given no call, and stops when it has none.
        self.answers: dict[int, Answer] = {}  # Its own calls to the parent, by id.
        self._is_listening = False
        self.has_answered = False
        self.is_suspended = False  # By SIGSTOP or the like. It is given no call meanwhile.
        self.pid: int | None = None
        self.ready_by = math.inf  # When it is killed if it is still starting.
        self.ready_at = math.inf
        self.signal_at = math.inf
        self.fail_call_at = math.inf  # When its call stops waiting for the report of its death.
        self.kill_reason: str | None = None  # Set if the pool itself ends it.
        self.start_error: Raised | None = None
        self.exit_report = ""
        with contextlib.ExitStack() as undo:
            self.outputs: list[Output] = []
            for stream in "stdout", "stderr":
                self.outputs.append(output := Output(stream, name, sink))
                undo.callback(os.close, output.fd)
                undo.callback(os.close, output.child_fd)
            self.channel, channel_fds = Channel.create()
            undo.callback(self.channel.close)
            for fd in channel_fds:
                undo.callback(os.close, fd)
            link_channel, link_fds = Channel.create(with_arenas=False)
            undo.pop_all()
        self.link = Link(link_channel, partial(on_frame, self), partial(on_closed, self))
        self.child_fds = [*(output.child_fd for output in self.outputs), *link_fds, *channel_fds]  # As Fork has them.

    def post(self, message: Outgoing, call_id: int, on_sent: OnSent | None = None) -> None:
        """Sends on the link without blocking. Needs the table's lock, and a stub that is still in the table."""
        if not self._is_listening:
            with contextlib.suppress(Closed):
                self.channel.send(self.channel.encode(pack_likely_plain(messages.Listen)))
            self._is_listening = True
        self.link.post(message, call_id, on_sent)

    def error(self, kind: type[StubDied]) -> StubDied:
        return kind(self.exit_report or f"{self.name} died", stub=self.name)

    def close_child_fds(self) -> None:
        while self.child_fds:
            os.close(self.child_fds.pop())

    def discard(self) -> None:
        """For one that will not be forked after all."""
        self.close_child_fds()
        self.channel.close()
        self.link.channel.close()
        for output in self.outputs:
            os.close(output.fd)
