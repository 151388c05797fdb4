"""Refuses a call that waits for a stub while every stub waits for that call's own caller.

That happens when a loop over a stream makes another call, or when a method of the `parent` calls its own pool.
"""

import math
import time

from pbbackend.errors import PoolFull
from pbbackend.pool._batches import Batches, Item
from pbbackend.pool._call import PendingCall
from pbbackend.pool._stub import Phase
from pbbackend.pool._stub_table import StubTable

_PATIENCE_S = 1.0  # What looks like a deadlock must last this long.


class Deadlocks:
    def __init__(self, table: StubTable, batches: Batches) -> None:
        self._table = table
        self._batches = batches
        self._suspect: PendingCall | None = None
        self._since = 0.0

    def check(self, now: float) -> None:
        """On the I/O loop, with the table's lock."""
        found = self._find() if self._table.queue else None
        if found is not self._suspect:
            self._suspect, self._since = found, time.monotonic()
        if found is None:
            return
        if (left_s := self._since + _PATIENCE_S - time.monotonic()) > 0:
            self._table.loop.check_at(now + left_s)
            return
        is_parents = any(found.made_in in list(stub.answers.values()) for stub in self._table.stubs)
        cause = "a call whose `parent` method is waiting" if is_parents else "a stream whose reader is waiting"
        message = (
            f"{found.method}() can never start: every stub is held by {cause} for a stub. "
            f"Give {self._table.title} more stubs or more concurrency, or use another pool for the inner call"
        )
        if isinstance(found, Item):
            self._batches.cancel(found, PoolFull(message))
        else:
            self._table.refuse(found, PoolFull(message))
        self._suspect = self._find()  # If that has not helped, the next is refused without the wait.
        self._table.loop.check_at(now)

    def _find(self) -> PendingCall | None:
        """The last call in the queue that is part of a deadlock."""
        table = self._table
        stubs = [slot.stub for slot in table.slots.values() if not slot.has_failed and not slot.is_retiring]
        serving = [stub for stub in stubs if stub is not None and stub.phase is Phase.SERVING]
        if len(serving) < len(stubs) or any(len(stub.calls) < table.concurrency for stub in serving):
            return None
        if not all(stub.answers or all(_is_stalled(call) for call in stub.calls.values()) for stub in serving):
            return None
        waiting = [*table.queue, *(item for item in self._batches.nested if not item.is_finished)]
        waiters = {call.waiter for call in waiting} - {None}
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
        return next((call for call in reversed(waiting) if call.waiter in holders or call.made_in in holders), None)


def _is_stalled(call: PendingCall) -> bool:
    return call.stalled_at < math.inf
