"""A node's records and points: kept as its hub packed them until a reply takes them, then given to the run's hub."""

import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgpack

from pbbackend._core import native
from pbbackend._util.text import from_utf8
from pbbackend.log import LogHub, _wire
from pbbackend.log._outlets import Outlet, Piece
from pbbackend.log._route import Route

_FULL_BYTES = 1 << 20
_KEPT_FLAGS = native.RECORD_POINT | native.RECORD_CUT


class Outbox:
    """When it is full it calls `on_full`. The hub then waits for `take`, and so in the end do the writers."""

    def __init__(self, level: str, *, on_full: Callable[[], None]) -> None:
        outlets: list[Any] = [_Into(self, native.STYLE_MSGPACK), _Into(self, native.STYLE_RELAY)]
        self.hub = LogHub(outlets, level=level, sink_timeout_s=math.inf, export=False)
        self._on_full = on_full
        self._changed = threading.Condition()
        self._batches: list[bytes] = []
        self._bytes = 0
        self._is_bounded = True

    def __bool__(self) -> bool:
        return bool(self._batches)

    def _add(self, batch: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._bytes < _FULL_BYTES or not self._is_bounded)
            self._batches.append(batch)
            self._bytes += len(batch)
            if self._bytes >= _FULL_BYTES and self._is_bounded:
                self._on_full()

    def take(self) -> bytes:
        """All that was logged before this call, and not yet taken. One thread at a time may call it."""
        with self._changed:
            self._is_bounded = False  # The flush would otherwise wait for room that only its end makes.
            if self._bytes >= _FULL_BYTES:
                self._changed.notify_all()
        self.hub.flush(timeout_s=None)
        with self._changed:
            batches, self._batches, self._bytes, self._is_bounded = self._batches, [], 0, True
        return b"".join(batches)


class _Into(Outlet):
    name = "the way to the parent"
    level = 0

    def __init__(self, outbox: Outbox, style: int) -> None:
        self.style = style
        self._outbox = outbox

    def pieces(self, batch: bytes, count: int) -> Iterator[Piece]:
        yield count, partial(self._outbox._add, batch)


def deliver(records: bytes, route: Route, *, node: str, root: bytes) -> None:
    """Each worker's name gets the node's before it, and paths of copies under `root` become the user's own."""
    unpacker = msgpack.Unpacker(raw=True, max_buffer_size=0, read_size=1024, use_list=False)
    unpacker.feed(records)
    for file, line, level, pid, worker, logger, function, time_ns, flags, message, fields, exception in unpacker:
        if not flags & native.RECORD_POINT:
            file, message, exception = (text.replace(root, b"") for text in (file, message, exception))
        entry = _wire.Entry(
            time_ns=time_ns,
            level=level,
            logger=from_utf8(logger),
            file=from_utf8(file),
            line=line,
            function=from_utf8(function),
            message=message,
            fields=fields,
            exception=exception,
            flags=flags & _KEPT_FLAGS,
            pid=pid,
            worker=f"{node}/{from_utf8(worker)}",
        )
        route.send(entry, may_drop=False)
