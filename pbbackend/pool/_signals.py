"""The signals that the I/O loop sends to stubs, through the fork server."""

import math
import signal

from pbbackend._util.deadline import running_time
from pbbackend.pool import _resizing, messages
from pbbackend.pool._log_thread import LogThread
from pbbackend.pool._starter import Starter
from pbbackend.pool._stub import Phase, Stub
from pbbackend.pool._stub_table import StubTable

_STACK_WAIT_S = 0.5
REPORT_WAIT_S = 3.0  # The log thread may be waiting for a stalled hub, and a call cannot wait with it.


class Signals:
    def __init__(self, table: StubTable, starter: Starter, logs: LogThread) -> None:
        self._table = table
        self._loop = table.loop
        self._starter = starter
        self._logs = logs

    def kill(self, stub: Stub, reason: str) -> None:
        """Ends the stub with its stack in the log."""
        with self._table.lock:
            if stub.phase not in (Phase.STARTING, Phase.SERVING, Phase.STOPPING, Phase.DISCONNECTED):
                return
            now = running_time()
            stub.phase, stub.kill_reason = Phase.KILLED, reason
            stub.signal_at, stub.fail_call_at = now + _STACK_WAIT_S, now + REPORT_WAIT_S
        self._loop.check_at(stub.signal_at)
        self._signal(stub, signal.SIGKILL if self._logs.is_muted else messages.STACK_SIGNAL)

    def send_next_signal(self, stub: Stub) -> None:
        stub.signal_at = math.inf
        if stub.phase is Phase.DISCONNECTED:
            self.kill(stub, "it closed its connection to the pool")
        elif stub.phase is Phase.STOPPING:
            self.kill(stub, f"it took more than {_resizing.FINALIZE_S:g} s to finalize")
        elif stub.phase is Phase.KILLED:
            self._signal(stub, signal.SIGKILL)

    def _signal(self, stub: Stub, number: signal.Signals) -> None:
        if (server := self._starter.fork_server) is not None:
            server.send(messages.SendSignal(stub.name, number))

    def resume_stopped(self) -> None:
        """A process that a signal has stopped would hold up closing until its deadline."""
        if (server := self._starter.fork_server) is not None:
            server.resume()
        for slot in self._table.slots.values():
            if slot.stub is not None and slot.stub.is_suspended:
                self._signal(slot.stub, signal.SIGCONT)
