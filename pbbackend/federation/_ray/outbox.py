"""A node's records and points: kept as the hub packed them until a reply takes them."""

import math
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from pbbackend.ipc import _native
from pbbackend.log import LogHub
from pbbackend.log._outlets import Outlet, Piece

_FULL_BYTES = 1 << 20
_GATHER_S = 0.25  # While tasks end more often than this, their replies take everything.


class Outbox:
    """While it is full the hub waits, and so in the end do the writers."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._batches: list[bytes] = []
        self._bytes = 0
        self._oldest_at = 0.0
        self._taken = 0
        self._flushing = 0

    def make_hub(self, level: str) -> LogHub:
        outlets: list[Any] = [_Into(self, _native.STYLE_MSGPACK), _Into(self, _native.STYLE_RELAY)]
        return LogHub(outlets, level=level, sink_timeout_s=math.inf, export=False)

    def _add(self, batch: bytes) -> None:
        with self._changed:
            # A flush ends by making room, so it must not wait for room.
            self._changed.wait_for(lambda: self._bytes < _FULL_BYTES or self._flushing)
            if not self._batches:
                self._oldest_at = time.monotonic()
            self._batches.append(batch)
            self._bytes += len(batch)
            if self._bytes >= _FULL_BYTES:
                self._changed.notify_all()

    def wait_until_due(self, timeout_s: float) -> None:
        ends_at = time.monotonic() + timeout_s
        with self._changed:
            while self._bytes < _FULL_BYTES and (now := time.monotonic()) < ends_at:
                if self._batches and now >= self._oldest_at + _GATHER_S:
                    return
                self._changed.wait(_GATHER_S / 2)

    def take(self, hub: LogHub) -> tuple[int, float, list[bytes]]:
        """The number of this taking, a time, and what earlier takings have left of all that was logged before then."""
        until_s = time.time()
        with self._changed:
            self._flushing += 1
            if self._bytes >= _FULL_BYTES:
                self._changed.notify_all()
        hub.flush(timeout_s=None)
        with self._changed:
            batches, self._batches, self._bytes = self._batches, [], 0
            self._flushing -= 1
            self._taken += 1
            self._changed.notify_all()
            return self._taken - 1, until_s, batches


class _Into(Outlet):
    name = "the way to the parent"
    level = 0

    def __init__(self, outbox: Outbox, style: int) -> None:
        self.style = style
        self._outbox = outbox

    def pieces(self, batch: bytes, count: int) -> Iterator[Piece]:
        yield count, partial(self._outbox._add, batch)
