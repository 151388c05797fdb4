"""Carrying a hub's records and points to another machine's hub, as bytes from `Outbox.take` to `deliver`."""

import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pbbackend._core import native
from pbbackend._util.text import from_utf8
from pbbackend.log._control import LOG_RECORDS, POINTS, Filter
from pbbackend.log._hub import LogHub
from pbbackend.log._outputs import BuiltinSink, Chunk, Outputs, SinkAdapter
from pbbackend.log._packed import PACKED, unpack_raw_records
from pbbackend.log._raw_record import RawRecord
from pbbackend.log._route import Route

_FULL_BYTES = 1 << 20


class Outbox:
    """Keeps all that its `hub`, which the caller starts and closes, is sent.

    When it is full it calls `on_full`. The hub then waits for `take`, and so in the end do the writers.
    """

    def __init__(self, level: str, *, on_full: Callable[[], None]) -> None:
        sink: Any = _OutboxSink(self._add)  # LogHub's signature lists only the sinks that users have.
        self.hub = LogHub([sink], level=level, sink_timeout_s=math.inf, export=False)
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


class _OutboxSink(BuiltinSink, SinkAdapter):
    def __init__(self, add: Callable[[bytes], None]) -> None:
        super().__init__("the outbox", Filter(LOG_RECORDS | POINTS), PACKED)
        self._add = add

    def _add_to(self, outputs: Outputs) -> None:
        outputs.adapters.append(self)

    def chunks(self, batch: bytes, count: int) -> Iterator[Chunk]:
        yield count, partial(self._add, batch)


def deliver(records: bytes, route: Route, *, node: str, root: bytes) -> None:
    """Sends what `Outbox.take` gave along the route, waiting for room.

    Each worker is renamed `node/worker`. `root`, the folder that holds the other machine's copies of the user's
    files, is removed from paths, messages and tracebacks, so that they name the user's own files.
    """
    root_text = from_utf8(root)
    for record in unpack_raw_records(records):
        level, logger, file, line, function, pid, worker, time_ns, kind, flags, message, fields, exception, name, _ = (
            record
        )
        if kind != native.KIND_POINT:  # A notice is not this hub's own, so it counts as a log record.
            kind, message = native.KIND_LOG, message.replace(root, b"")
        site = logger, file.replace(root_text, ""), line, function, pid, f"{node}/{worker}"
        content = message, fields, exception.replace(root, b"")
        route.send(RawRecord(level, *site, time_ns, kind, flags & native.RECORD_CUT, *content, name), may_drop=False)
