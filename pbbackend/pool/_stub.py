"""The parent's state for one stub process, from its fork to its death."""

import contextlib
import enum
import math
import os
from typing import TYPE_CHECKING

from pbbackend._util.raised import Raised
from pbbackend.log import Sink
from pbbackend.pool._output import Output
from pbbackend.pool.channel import Channel

if TYPE_CHECKING:
    from pbbackend.pool._call import PendingCall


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
    """Only the I/O loop changes it, but for `call` (the StubTable, on any thread) and `has_answered` (its reader)."""

    def __init__(self, name: str, sink: Sink) -> None:
        self.name = name
        self.phase = Phase.STARTING
        self.call: PendingCall | None = None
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
            undo.pop_all()
        self.child_fds = [*(output.child_fd for output in self.outputs), *channel_fds]  # As Fork takes them.

    def close_child_fds(self) -> None:
        while self.child_fds:
            os.close(self.child_fds.pop())

    def discard(self) -> None:
        """For one that will not be forked after all."""
        self.close_child_fds()
        self.channel.close()
        for output in self.outputs:
            os.close(output.fd)
