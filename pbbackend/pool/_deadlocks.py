"""Refuses a call that waits for a stub while every stub waits for that call's own caller.

That happens when a loop over a stream makes another call, or when a method of the `parent` calls its own pool.
"""

import math
import time
from collections.abc import Callable

from pbbackend.errors import PoolFull
from pbbackend.pool._batches import Batches, Item
from pbbackend.pool._call import PendingCall
from pbbackend.pool._stub import Phase
from pbbackend.pool._stub_table import StubTable

_PATIENCE_S = 1.0  # What looks like a deadlock must last this long.
# A reader may or may not be waiting for a task that it started, so it must have taken no part for much longer.
_TASK_PATIENCE_S = 10.0


class Deadlocks:
    def __init__(self, table: StubTable, batches: Batches) -> None:
        self._table = table
        self._batches = batches
        self._suspect: PendingCall | None = None
        self._since = 0.0

    def check(self, now: float) -> None:
        """On the I/O loop, with the table's lock."""
        found, is_certain = self._find_any()
        if found is not self._suspect:
            self._suspect, self._since = found, time.monotonic()
        if found is None:
            return
        left_s = self._since + _PATIENCE_S - time.monotonic()
        if not is_certain:
            stalls = [
                call.stalled_at for stub in self._table.stubs for call in stub.calls.values() if _is_stalled(call)
            ]
            left_s = max(left_s, max(stalls, default=now) + _TASK_PATIENCE_S - now)
        if left_s > 0:
            self._table.loop.check_at(now + left_s)
            return
        is_parents = any(found.made_in in list(stub.answers.values()) for stub in self._table.stubs)
        cause = "a call whose `parent` method is waiting" if is_parents else "a stream whose reader is waiting"
        remedy = f"Give {self._table.title} more stubs or more concurrency, or use another pool for the inner call"
        message = f"{found.method}() can never start: every stub is held by {cause} for a stub. {remedy}"
        if not is_certain:
            message = (
                f"{found.method}() cannot start: every stub is held, and the reader of a stream, who started this "
                f"call's task, has taken no part for {_TASK_PATIENCE_S:g} s. {remedy}. With a timeout_s it waits longer"
            )
        if isinstance(found, Item):
            self._batches.cancel(found, PoolFull(message))
        else:
            self._table.refuse(found, PoolFull(message))
        self._suspect, _ = self._find_any()  # If that has not helped, the next is refused without the wait.
        self._table.loop.check_at(now)

    def _find_any(self) -> tuple[PendingCall | None, bool]:
        """Also says whether each reader in the deadlock is known to wait."""
        if not self._table.queue:
            return None, False
        if (found := self._find(lambda call: {call.waiter})) is not None:
            return found, True
        return self._find(lambda call: {call.waiter, call.started_by}), False

    def _find(self, waiters_of: Callable[[PendingCall], set[object]]) -> PendingCall | None:
        """The last call in the queue that is part of a deadlock."""
        table = self._table
        stubs = [slot.stub for slot in table.slots.values() if not slot.has_failed and not slot.is_retiring]
        serving = [stub for stub in stubs if stub is not None and stub.phase is Phase.SERVING]
        if len(serving) < len(stubs) or any(len(stub.calls) < table.concurrency for stub in serving):
            return None
        if not all(stub.answers or all(_is_stalled(call) for call in stub.calls.values()) for stub in serving):
            return None
        waiting = [*table.queue, *(item for item in self._batches.nested if not item.is_finished)]
        waiters = {waiter for call in waiting for waiter in waiters_of(call)} - {None}
        askers = {call.made_in for call in waiting} - {None}
        holders: set[object] = set()
        for stub in serving:
            streams = [call for call in stub.calls.values() if _is_stalled(call) and call.reader in waiters]
            answers = [answer for answer in list(stub.answers.values()) if answer in askers]
            # An answer holds the call that it is for. If that is not known, it may hold any one.
            held = {call.id for call in streams} | {answer.made_for or answer for answer in answers}
            if sum(not isinstance(each, int) or each in stub.calls for each in held) < table.concurrency:
                return None
            holders.update(answers, (call.reader for call in streams))
        return next((call for call in reversed(waiting) if waiters_of(call) & holders or call.made_in in holders), None)


def _is_stalled(call: PendingCall) -> bool:
    return call.stalled_at < math.inf
