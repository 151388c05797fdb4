"""Refuses a call that waits for a stub while every stub waits for that call's own caller.

That happens when a loop over a stream makes another call, or when a method of the `parent` calls its own pool.
If that method blocks a stub's loop, even a call that has a stub may never run.
"""

import math
from collections.abc import Callable

from pbbackend.errors import PoolFull
from pbbackend.pool._batches import Batches, Item
from pbbackend.pool._call import PendingCall
from pbbackend.pool._stream_call import StreamCall
from pbbackend.pool._stub import Phase, Stub
from pbbackend.pool._stub_table import StubTable
from pbbackend.pool.answers import Answer

_PATIENCE_S = 1.0  # What looks like a deadlock must last this long.
# A reader or a method of the `parent` may not be waiting for a task that it started, so it gets much longer.
_TASK_PATIENCE_S = 10.0


class Deadlocks:
    def __init__(self, table: StubTable, batches: Batches) -> None:
        self._table = table
        self._batches = batches
        self._suspect: PendingCall | None = None
        self._since = 0.0
        self._blocked: dict[Stub, PendingCall] = {}  # The stubs whose loops cannot go on before that call ends.

    def check(self, now: float) -> None:
        """On the I/O loop, with the table's lock."""
        found, is_certain = self._find_any()
        if self._blocked:  # Nothing tells when their calls leave the queue.
            self._table.loop.check_at(now + _PATIENCE_S)
        if found is not self._suspect:
            self._suspect, self._since = found, now
        if found is None:
            return
        left_s = self._since + _PATIENCE_S - now
        if not is_certain:
            stalls = [
                call.stalled_at for stub in self._table.stubs for call in stub.calls.values() if _is_stalled(call)
            ]
            if not stalls or isinstance(found.started_by, Answer):
                stalls.append(self._since)
            left_s = max(left_s, max(stalls) + _TASK_PATIENCE_S - now)
        if left_s > 0:
            self._table.loop.check_at(now + left_s)
            return
        is_parents = any(found.made_in in list(stub.answers.values()) for stub in self._table.stubs)
        cause = "a call whose `parent` method is waiting" if is_parents else "a stream whose reader is waiting"
        remedy = f"Give {self._table.title} more stubs or more concurrency, or use another pool for the inner call"
        message = f"{found.method}() can never start: every stub is held by {cause} for a stub. {remedy}"
        if not is_certain:
            cause = "the reader of a stream, who started this call's task, has taken no part"
            if isinstance(found.started_by, Answer):
                cause = "the `parent` method that started this call's task has not returned"
            message = (
                f"{found.method}() cannot start: every stub is held, and {cause} for {_TASK_PATIENCE_S:g} s. "
                f"{remedy}. With a timeout_s it waits longer"
            )
        if (stub := _stub_of(found)) is not None:
            message = (
                f"{found.method}() can never run: the loop of {stub.name} is blocked in pb.parent.call(), which is "
                "waiting for it. Use `await pb.parent.acall()` for a method that calls the pool again"
            )
        if isinstance(found, Item):
            self._batches.cancel(found, PoolFull(message))
        elif stub is not None:
            self._table.cancel(found, PoolFull(message))
        else:
            self._table.refuse(found, PoolFull(message))
        self._suspect, _ = self._find_any()  # If that has not helped, the next is refused without the wait.
        self._table.loop.check_at(now)

    def _find_any(self) -> tuple[PendingCall | None, bool]:
        """Also says whether each reader in the deadlock is known to wait."""
        if self._table.loop_blockers:
            self._find_blocked()
            for stub, call in self._blocked.items():
                if self._last_in_chain(stub) is call and _stub_of(call) is not None:
                    return call, True
        if not self._table.queue:
            return None, False
        if (found := self._find(lambda call: {call.waiter})) is not None:
            return found, True
        return self._find(lambda call: {call.waiter, call.started_by}), False

    def _find_blocked(self) -> None:
        table = self._table
        owners = {answer: stub for stub in table.stubs for answer in list(stub.answers.values())}
        table.loop_blockers = {
            answer: call for answer, call in table.loop_blockers.items() if answer in owners and _is_waited_for(call)
        }
        self._blocked = {owners[answer]: call for answer, call in table.loop_blockers.items()}

    def _last_in_chain(self, first: Stub) -> PendingCall | None:
        """Follows blocked loops to a call with no stub, or to the first that is met twice. None if all can go on."""
        stub, seen = first, set()
        while (call := self._blocked.get(stub)) is not None:
            if call in seen or (next_stub := _stub_of(call)) is None:
                return call
            seen.add(call)
            stub = next_stub
        return None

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
        askers = {call.made_in for call in waiting} - {None} | waiters
        holders: set[object] = set()
        for stub in serving:
            if (last := self._last_in_chain(stub)) is not None and last in waiting:
                holders.add(last.made_in)
                continue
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


def _is_waited_for(call: PendingCall) -> bool:
    """Once a stream has had a part, its reader may be doing anything."""
    return not call.is_finished and not (isinstance(call, StreamCall) and call.has_had_part)


def _stub_of(call: PendingCall) -> Stub | None:
    return call.batch.stub if isinstance(call, Item) and call.batch is not None else call.stub
