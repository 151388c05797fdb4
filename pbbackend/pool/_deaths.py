"""What the I/O loop does when a stub or the fork server has ended: has it logged, then frees its calls and its slot."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from functools import partial

from pbbackend._util.deadline import running_time
from pbbackend._util.exits import describe_exit
from pbbackend._util.raised import is_a_shortage
from pbbackend.errors import StubDied
from pbbackend.pool._deadlines import CallDeadlines
from pbbackend.pool._exit_report import Death, describe_death
from pbbackend.pool._log_thread import LogThread
from pbbackend.pool._output import Output
from pbbackend.pool._signals import REPORT_WAIT_S
from pbbackend.pool._slot import Slot
from pbbackend.pool._starter import Starter
from pbbackend.pool._stub import Phase, Stub
from pbbackend.pool._stub_table import StubTable

POOL_CLOSED = "the pool closed"


class Deaths:
    def __init__(
        self,
        table: StubTable,
        starter: Starter,
        logs: LogThread,
        deadlines: CallDeadlines,
        read_stub: Callable[[Stub], None],
    ) -> None:
        self._table = table
        self._loop = table.loop
        self._starter = starter
        self._logs = logs
        self._deadlines = deadlines
        self._read_stub = read_stub

    def kill_all(self) -> None:
        for stub in self._table.stubs:
            stub.kill_reason = stub.kill_reason or POOL_CLOSED
        self.end_fork_server(has_died=False)

    def end_fork_server(self, *, has_died: bool, cause: str = "") -> None:
        if self._starter.fork_server is None:
            return
        code, output = self._starter.end_fork_server()
        for slot in self._table.slots.values():
            if (stub := slot.stub) is None:
                if slot.start_at == math.inf or self._table.is_closing:
                    continue
            elif stub.phase is Phase.EXITED:
                continue
            elif (has_died or code) and stub.pid is not None:  # The code is 0 in a host that reaps every child itself.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(stub.pid, signal.SIGKILL)  # The fork server had no chance to.
            ended = f"ended with its fork server, which {describe_exit(code)}"
            self.on_death(slot, cause or ended, output if code else None)

    def on_start_failure(self, slot: Slot, error: Exception) -> None:
        self.on_death(slot, f"could not be started: {error}", is_shortage=is_a_shortage(error))

    def on_death(
        self, slot: Slot, cause: str, last_line_of: Output | None = None, *, is_shortage: bool = False
    ) -> None:
        """Has the death logged. Only then does its caller learn of it, and its slot become free."""
        with self._table.lock:
            slot.start_at, was_stopping = math.inf, False
            if (stub := slot.stub) is not None:
                was_stopping, stub.phase = stub.phase is Phase.STOPPING, Phase.EXITED
                stub.fail_call_at = min(stub.fail_call_at, running_time() + REPORT_WAIT_S)
                self._loop.check_at(stub.fail_call_at)
                self._deadlines.take_over_calls(stub)
        if stub is not None:
            self._loop.unwatch(stub.link.channel.socket.fileno())
            self._read_stub(stub)  # It may have answered just before it died.
        death = describe_death(
            slot,
            cause,
            last_line_of,
            was_stopping=was_stopping,
            is_closing=self._table.is_closing,
            is_shortage=is_shortage,
        )

        def on_logged(report: str) -> None:
            """On the log thread, which may wait for the last copies on the link."""
            try:
                if stub is not None:
                    stub.link.close()
                    for answer in list(stub.answers.values()):
                        answer.cancel()
            finally:
                self._loop.post(partial(self._on_death_logged, slot, death, report))

        self._logs.report(death, on_logged)

    def _on_death_logged(self, slot: Slot, death: Death, report: str) -> None:
        with self._table.lock:
            stub, slot.stub = slot.stub, None
            slot.empty_since, slot.has_failed = time.monotonic(), death.restart_in_s is None
            if death.restart_in_s is not None:
                slot.start_at = running_time() + death.restart_in_s
            if not death.is_clean:
                raised = None if stub is None else stub.start_error
                slot.last_death = (
                    StubDied(report, stub=slot.name)
                    if raised is None
                    else raised.as_error(StubDied, report, stub=slot.name)
                )
            if stub is not None:
                stub.exit_report = report
                self._loop.unwatch(stub.channel.socket.fileno())
                self._table.remove(stub)
            self._table.serve_queue()
            self._table.changed.notify_all()
        self._loop.check_at(0)
