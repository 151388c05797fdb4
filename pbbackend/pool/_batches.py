"""Gathers the items of `call_batched` into calls.

When a batch is due, an empty call joins the pool's queue. It takes its items only when it gets a stub, so batches grow
while the stubs are busy.
"""

import contextlib
import copy
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Any

from pbbackend._util.deadline import running_time
from pbbackend._util.raised import Raised
from pbbackend.errors import PoolClosed, StubTimeout
from pbbackend.pool import _metrics, messages
from pbbackend.pool._call import NO_REQUEST, PendingCall
from pbbackend.pool._exchange import Exchange
from pbbackend.pool._stub_table import StubTable
from pbbackend.pool._wakeup import Wakeup
from pbbackend.pool.batcher import Batcher, Ticket
from pbbackend.pool.outgoing import pack_apart, pack_request


class Item(PendingCall):
    """One caller's share of a batch. It is packed by itself first, so that what cannot be sent fails nobody else."""

    def __init__(self, method: str, value: object, timeout_s: float | None) -> None:
        super().__init__(method, [[value]], {}, timeout_s)
        self.value, self.request = value, NO_REQUEST
        self.wakeup = Wakeup()
        self.added_at = 0.0
        self.ticket: Ticket[Item] | None = None
        self.batch: _Batch | None = None

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        self.value, self._error, self.batch = result, error, None
        self.is_finished = True
        self.wakeup.notify()

    def is_done(self) -> bool:
        return self.is_finished

    def outcome(self) -> Any:
        if self._error is None:
            return self.value
        try:
            raise self._error
        finally:
            self._error = None


class _Batch(PendingCall):
    def __init__(self, batches: "Batches") -> None:
        super().__init__("", (), {}, None)
        self.items: list[Item] = []
        self.stub_name = ""
        self._batches = batches

    def start(self) -> None:
        self._batches.start(self)

    def fill(self, items: list[Item]) -> None:
        self.items, self.method = items, items[0].method
        timeouts = [item.timeout_s for item in items if item.timeout_s is not None]
        self.timeout_s = max(timeouts) if len(timeouts) == len(items) else None
        self.fields = {
            name: value
            for name, value in items[0].fields.items()
            if all(name in item.fields and item.fields[name] == value for item in items)
        }
        for item in items:
            item.batch, item.started_at = self, self.started_at
        self.request = pack_apart(
            lambda values: pack_request(messages.Batch, self.method, [values], {}, self.fields),
            [item.value for item in items],
        )

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        if not self.is_finished:
            self.is_finished, self.request = True, NO_REQUEST
            self._batches.end(self, result, error)

    def count(self, counts: dict[str, _metrics.MethodCounts], error: BaseException | None) -> None:
        """Its items are counted in its place."""


class Batches:
    """The table's lock guards it. `holding` and `cancel` take the lock, and the other methods need it."""

    def __init__(self, table: StubTable, exchange: Exchange, *, max_batch: int, max_wait_s: float) -> None:
        self._table = table
        self._exchange = exchange
        self._max_batch = max_batch
        self._batcher = Batcher[Item](max_size=max_batch, max_wait_s=max_wait_s)
        self._empty: _Batch | None = None  # The call in the queue that has no items yet.
        self._filled: dict[_Batch, None] = {}
        # Callers only add to these two, since Ctrl-C could leave the batcher half changed.
        self._arrived: deque[Item] = deque()
        self._left: deque[tuple[Item, _Batch | None]] = deque()
        self.nested: list[Item] = []  # The waiting items whose callers a stub may be waiting for.

    @property
    def extra_queued(self) -> int:
        """How many more calls are waiting than the table's queue shows."""
        return len(self._batcher) + len(self._arrived) - (self._empty is not None)

    @contextlib.contextmanager
    def holding(self, item: Item, max_queue: int | None) -> Iterator[None]:
        """Adds the item, and cancels it if the block ends before it does."""
        try:
            self._add(item, max_queue)
            yield
        finally:
            if not item.is_finished:
                self.cancel(item, CancelledError())

    def _add(self, item: Item, max_queue: int | None) -> None:
        table = self._table
        with table.lock:
            if not table.is_open:
                raise table.counted(item, PoolClosed(f"{table.title} is closed"))
            waiting = len(table.queue) + self.extra_queued
            if max_queue is not None and waiting >= max_queue and table.is_full(waiting, max_queue, self._max_batch):
                raise table.counted(item, table.full_error(waiting, max_queue))
            item.queued_at, item.added_at = time.monotonic(), running_time()
            self._arrived.append(item)
            if table.note_waiting(item):
                self.nested.append(item)
            table.loop.check_at(0 if self._empty is None and len(self._arrived) == 1 else item.ends_at)

    def cancel(self, item: Item, error: BaseException) -> None:
        with self._table.lock:
            if item.queued_at and not item.is_finished:
                self._left.append((item, item.batch))
                self._table.loop.check_at(0)
                self._table.settle(item, error=error)

    def _catch_up(self, now: float) -> None:
        """Tells the batcher of what callers have done. A batch is cancelled with the last of its items."""
        while self._arrived:
            item = self._arrived.popleft()
            timeout_s = None if item.timeout_s is None else item.ends_at - item.added_at
            item.ticket = self._batcher.add(item, item.added_at, key=item.method, timeout_s=timeout_s)
        while self._left:
            item, batch = self._left.popleft()
            if item.ticket is not None:
                self._batcher.remove(item.ticket)
            if batch in self._filled and all(other.is_finished for other in batch.items):
                self._table.cancel(batch, CancelledError())
        for item in self._batcher.expire(now):
            self._table.settle(item, error=item.never_started(self._table.name))
        self._table.loop.check_at(self._batcher.expires_at)

    def check(self, now: float) -> None:
        """On the I/O loop."""
        for batch in list(self._filled):
            for item in batch.items:
                if not item.is_finished and self._table.loop.is_due(item.ends_at, now):
                    self.cancel(item, StubTimeout(item.missed_deadline(), stub=batch.stub_name))
        self._catch_up(now)
        if self._needs_a_call(now):
            self._empty = _Batch(self)
            self._table.enqueue(self._empty, is_next=False)
        self.nested = [item for item in self.nested if not item.is_finished and not item.started_at]

    def _needs_a_call(self, now: float) -> bool:
        """If it does not yet, asks for a check when it does."""
        if self._empty is not None or not self._batcher:
            return False
        return not self._table.is_open or self._table.loop.is_due(self._batcher.due_at, now)

    def start(self, batch: _Batch) -> None:
        """It has a stub. It has its items already if an earlier stub died before it took them."""
        assert batch.stub is not None
        batch.stub_name, now = batch.stub.name, running_time()
        if batch is not self._empty:
            self._exchange.send_soon(batch)
            return
        self._empty = None
        self._catch_up(now)
        items = [item for item in self._batcher.take(now, force=not self._table.is_open) if not item.is_finished]
        try:
            if items:
                self._filled[batch] = None
                batch.fill(items)
        except Exception as error:  # A caller has changed its item since it was checked.
            self._table.finish(batch, error=error)
        else:
            (self._exchange.send_soon if items else self._table.finish)(batch)
        if self._needs_a_call(now):
            self._empty = _Batch(self)
            self._table.add_to_queue(self._empty)

    def end(self, batch: _Batch, result: Any, error: BaseException | None) -> None:
        if batch is self._empty:  # It was refused, as every later one would be.
            self._catch_up(running_time())
            self._empty, batch.items = None, self._batcher.clear()
        self._filled.pop(batch, None)
        items, batch.items = batch.items, []
        if error is None and items:
            try:
                values, failures = result
                for index, (item, value) in enumerate(zip(items, values, strict=True)):
                    failure = None
                    if index in failures:
                        name = batch.stub_name
                        failure = Raised(*failures[index]).as_failed_call(item.method, name, stub=name)
                    self._table.settle(item, value, failure)
            except (TypeError, ValueError) as malformed:
                error = malformed
        if error is not None:
            for item in items:
                self._table.settle(item, error=_copy_of(error))


def _copy_of(error: BaseException) -> BaseException:
    """Each caller's `raise` writes to the exception's traceback."""
    with contextlib.suppress(Exception):
        return copy.copy(error)
    return error
