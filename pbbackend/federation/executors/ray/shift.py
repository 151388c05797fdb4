"""A node's tasks: run as stubs become free, with their results gathered so that few replies take them all.

A call through Ray costs as much as a short task does, so tasks travel in batches both ways.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

from pbbackend.errors import Error, RunError
from pbbackend.federation.executors.ray import wire
from pbbackend.federation.executors.ray.scratch import take_files
from pbbackend.ipc import Arena, arena_bytes
from pbbackend.pool.managed import ManagedPool

_GATHER_S = 0.05
_GATHER_BYTES = 16 << 20


class Shift:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._has_orders = threading.Semaphore(0)
        self._orders: deque[wire.Order] = deque()
        self._done: deque[tuple[wire.Done, memoryview | None]] = deque()
        self._done_bytes = 0
        self._first_done_at = 0.0
        self._is_hurried = False
        self._slots: defaultdict[int, Arena] = defaultdict(Arena)
        self._mirrors: defaultdict[int, Arena] = defaultdict(Arena)  # Of the parent's arenas that hold versions.
        self._versions: dict[int, int] = {}  # Which one each mirror holds.

    def begin(self, pool: ManagedPool, folder: Path) -> None:
        for stub in pool.health().stubs:
            (out := folder / f"out-{stub.name}").mkdir()
            threading.Thread(target=self._work, args=(pool, out), name="pbbackend-shift", daemon=True).start()

    def add(self, batch: wire.Batch, weights: Sequence[arena_bytes.Image]) -> None:
        """Batches can overtake each other, so an order may come before its version."""
        with self._changed:
            for (mirror, number), image in zip(batch.versions, weights, strict=True):
                arena_bytes.fill(self._mirrors[mirror], image)
                self._versions[mirror] = number
                self._changed.notify_all()
            self._orders.extend(wire.Order(*order) for order in batch.orders)
        if batch.orders:
            self._has_orders.release(len(batch.orders))

    def hurry(self) -> None:
        """Makes `take` return, once, with what there is."""
        with self._changed:
            self._is_hurried = True
            self._changed.notify_all()

    def take(self, timeout_s: float) -> list[tuple[wire.Done, memoryview | None]]:
        """Each with its slot, which stays as it is until its lane gets another order."""
        ends_at, taken, size = time.monotonic() + timeout_s, [], 0
        with self._changed:
            while not self._is_due():
                until = min(ends_at, self._first_done_at + _GATHER_S) if self._done else ends_at
                if (left_s := until - time.monotonic()) <= 0:
                    break
                self._changed.wait(left_s)
            self._is_hurried = False
            while self._done and size < _GATHER_BYTES:
                taken.append(self._done.popleft())
                size += len(taken[-1][1] or b"")
            self._done_bytes -= size
        return taken

    def _is_due(self) -> bool:
        """Results wait for company only while the stubs have more to do."""
        return self._is_hurried or (bool(self._done) and (not self._orders or self._done_bytes >= _GATHER_BYTES))

    def _work(self, pool: ManagedPool, out: Path) -> None:
        while True:
            self._has_orders.acquire()
            with self._changed:
                order = self._orders.popleft()
            files: dict[str, bytes] = {}
            began_at, result, failure, image = time.monotonic(), None, None, None
            try:
                result, files, image = self._run(order, pool, out)
            except Exception as error:
                failure = wire.Failure.of(error if isinstance(error, Error) else RunError(f"a node failed: {error!r}"))
            done = wire.Done(order.lane, time.monotonic() - began_at, result, files, failure)
            with self._changed:
                is_first = not self._done
                self._first_done_at = time.monotonic() if is_first else self._first_done_at
                self._done.append((done, image))
                self._done_bytes += len(image or b"")
                if is_first or self._is_due():
                    self._changed.notify_all()

    def _run(
        self, order: wire.Order, pool: ManagedPool, out: Path
    ) -> tuple[bytes, dict[str, bytes], memoryview | None]:
        arenas, slot = [], None
        with self._changed:
            if order.version is not None:
                mirror, number = order.version
                self._changed.wait_for(lambda: self._versions.get(mirror) == number)
                arenas.append(self._mirrors[mirror])
            if order.outline is not None:
                arenas.append(slot := self._slots[order.lane])
                arena_bytes.draw(slot, order.outline)
        try:
            result = pool.run(order.method, (arenas, order.packed, out), timeout_s=order.timeout_s)
        finally:
            files = take_files(out)  # Also what a failed attempt left, so that the next does not find it.
        return result, files, None if slot is None else arena_bytes.whole(slot)
