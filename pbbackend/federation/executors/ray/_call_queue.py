"""A node's queue of calls. Each runs when a stub is free, and the responses are collected into batches.

A call through Ray costs as much as a short task does, so tasks travel in batches both ways.
"""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

from pbbackend.errors import Error, RunError
from pbbackend.federation.executors.ray import _messages
from pbbackend.federation.executors.ray._scratch import take_files
from pbbackend.ipc import Arena, arena_bytes
from pbbackend.pool.managed import ManagedPool

_BATCH_WAIT_S = 0.05
_SUM_WAIT_S = 0.25  # A round needs all its sums, so one of them alone is of no use.
_BATCH_BYTES = 16 << 20


class CallQueue:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._has_requests = threading.Semaphore(0)
        self._requests: deque[_messages.Request] = deque()
        self._done: deque[tuple[_messages.Response, memoryview | None]] = deque()
        self._done_bytes = 0
        self._first_done_at = 0.0
        self._is_woken = False
        self._unfinished_sums = 0
        self._slots: defaultdict[int, Arena] = defaultdict(Arena)
        self._weights: defaultdict[int, Arena] = defaultdict(Arena)  # A copy of each of the parent's weight arenas.
        self._versions: dict[int, int] = {}  # The version in each of those.
        self.initial = self._weights[_messages.INITIAL[0]]

    def begin(self, pool: ManagedPool, folder: Path) -> None:
        for stub in pool.health().stubs:
            (out := folder / f"out-{stub.name}").mkdir()
            threading.Thread(target=self._work, args=(pool, out), name="pbbackend-calls", daemon=True).start()

    def add(self, batch: _messages.RequestBatch, weights: Sequence[arena_bytes.Image]) -> None:
        """Batches can overtake each other, so a request may come before its version."""
        with self._changed:
            for (arena_index, number), image in zip(batch.versions, weights, strict=True):
                arena_bytes.fill(self._weights[arena_index], image)
                self._versions[arena_index] = number
                self._changed.notify_all()
            requests = [_messages.Request(*request) for request in batch.requests]
            self._requests.extend(requests)
            self._unfinished_sums += sum(request.method == _messages.SUM for request in requests)
        if batch.requests:
            self._has_requests.release(len(batch.requests))

    def wake(self) -> None:
        """Makes the current or the next `take` return at once."""
        with self._changed:
            self._is_woken = True
            self._changed.notify_all()

    def take(self, timeout_s: float) -> list[tuple[_messages.Response, memoryview | None]]:
        """Responses, each with a view of its slot, which is valid until another request uses that slot."""
        ends_at, taken, size = time.monotonic() + timeout_s, [], 0
        with self._changed:
            while not self._is_batch_ready():
                wait_s = _SUM_WAIT_S if self._unfinished_sums else _BATCH_WAIT_S
                due_at, now = self._first_done_at + wait_s if self._done else math.inf, time.monotonic()
                if now >= due_at:
                    break
                if now >= ends_at:
                    return []
                self._changed.wait(min(due_at, ends_at) - now)
            self._is_woken = False
            while self._done and size < _BATCH_BYTES:
                taken.append(self._done.popleft())
                size += len(taken[-1][1] or b"")
            self._done_bytes -= size
        return taken

    def _is_batch_ready(self) -> bool:
        """A batch waits for more responses only while there are requests in the queue, or sums at work."""
        expects_more = self._requests or self._unfinished_sums
        return self._is_woken or (bool(self._done) and (not expects_more or self._done_bytes >= _BATCH_BYTES))

    def _work(self, pool: ManagedPool, out: Path) -> None:
        while True:
            self._has_requests.acquire()
            with self._changed:
                request = self._requests.popleft()
            files: dict[str, bytes] = {}
            began_at, result, failure, image = time.monotonic(), None, None, None
            try:
                result, files, image = self._run(request, pool, out)
            except Exception as error:
                failure = _messages.Failure.of(
                    error if isinstance(error, Error) else RunError(f"a node failed: {error!r}")
                )
            response = _messages.Response(request.slot_index, time.monotonic() - began_at, result, files, failure)
            with self._changed:
                self._unfinished_sums -= request.method == _messages.SUM
                is_first = not self._done
                self._first_done_at = time.monotonic() if is_first else self._first_done_at
                self._done.append((response, image))
                self._done_bytes += len(image or b"")
                if is_first or self._is_batch_ready():
                    self._changed.notify_all()

    def _run(
        self, request: _messages.Request, pool: ManagedPool, out: Path
    ) -> tuple[bytes, dict[str, bytes], memoryview | None]:
        arenas, slot = [], None
        with self._changed:
            if request.needs_initial:
                self._changed.wait_for(lambda: _messages.INITIAL[0] in self._versions)
            if request.version is not None:
                arena_index, number = request.version
                self._changed.wait_for(lambda: self._versions.get(arena_index) == number)
                arenas.append(self._weights[arena_index])
            if request.outline is not None:
                arenas.append(slot := self._slots[request.slot_index])
                arena_bytes.fill_outline(slot, request.outline)
        try:
            result = pool.run(request.method, (arenas, request.packed, out), timeout_s=request.timeout_s)
        finally:
            files = take_files(out)  # Also what a failed attempt left, so that the next does not find it.
        return result, files, None if slot is None else arena_bytes.whole(slot)
