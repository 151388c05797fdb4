"""What the I/O loop does about running calls as time passes."""

import math
import time
from collections.abc import Callable

from pbbackend.errors import PoolClosed, StubTimeout
from pbbackend.pool._call import EITHER_LOOP, IO_LOOP, PendingCall
from pbbackend.pool._call_queue import TICK_S
from pbbackend.pool._stub import Phase, Stub
from pbbackend.pool._stub_table import StubTable

_UNREAD_STREAM_S = 1.0  # How long closing waits for a stream's reader to take more.


class CallDeadlines:
    """Its methods need the table's lock."""

    def __init__(self, table: StubTable, kill: Callable[[Stub, str], None]) -> None:
        self._table = table
        self._loop = table.loop
        self._kill = kill

    def check(self, now: float) -> None:
        table = self._table
        table.is_ticking, table.has_offered = table.has_offered, False
        for stub in table.stubs:
            for call in list(stub.calls.values()):
                if call.owner == EITHER_LOOP:
                    if time.monotonic() - call.started_at > TICK_S or not table.is_open:
                        self._take_over(call)
                    else:
                        table.is_ticking = True
                elif call.owner == IO_LOOP:
                    self._check_call(stub, call, now)
                elif call.kill_at > now:
                    self._loop.check_at(call.kill_at)  # The loop notices a suspension only while it has a timer.
            if stub.calls and self._loop.is_due(stub.fail_call_at, now):
                table.end_calls_of_dead(stub)
        if table.is_ticking:
            self._loop.check_at(now + TICK_S)

    def take_over_calls(self, stub: Stub) -> None:
        for call in [call for call in stub.calls.values() if call.owner == EITHER_LOOP]:
            self._take_over(call)

    def _take_over(self, call: PendingCall) -> None:
        call.taken_over()
        self._table.hand_over(call)

    def _check_call(self, stub: Stub, call: PendingCall, now: float) -> None:
        if call.is_abandoned:
            self._kill(stub, f"its caller stopped waiting for {call.method}()")
        elif call.stalled_at < math.inf:
            if not self._table.is_open and self._loop.is_due(call.stalled_at + _UNREAD_STREAM_S, now):
                self._table.cancel(call, PoolClosed(f"{self._table.title} closed while {call.method}() was unread"))
        elif stub.phase is Phase.SERVING and self._loop.is_due(call.due_at, now):
            if call.due_at < call.kill_at:
                cause = f"part of which it spent waiting for {stub.name}"
                message = f"{call.missed_deadline()}, {'and is cancelled' if self._table.grace_s else cause}"
                self._table.cancel(call, StubTimeout(message, stub=stub.name))
                self._loop.check_at(call.kill_at)
            elif call.is_skipped and not all(other.is_skipped for other in stub.calls.values()):
                call.kill_at = now + self._table.grace_s  # Another call holds the loop, and has its own deadline.
                self._loop.check_at(call.kill_at)
            else:
                # The caller's error waits for the death, after which the stub writes to no arena that it was given.
                call.is_overdue = True
                self._kill(stub, call.missed_deadline())
