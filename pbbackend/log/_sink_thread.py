"""A thread and a bounded queue for one sink, so that its failure or hang costs the others nothing."""

import threading
from collections import deque
from collections.abc import Callable

from pbbackend._core import native
from pbbackend._util.deadline import Deadline, running_time
from pbbackend._util.text import safely
from pbbackend.log._outputs import SinkAdapter

_QUEUE_BYTES = 4 << 20
_POLL_S = 0.05

Report = Callable[[object, str, BaseException | None], None]  # The sink that failed, the message, and the cause.


class SinkThread:
    def __init__(
        self, adapter: SinkAdapter, *, stall_s: float, report: Report, on_batch_done: Callable[[], None]
    ) -> None:
        self.name = adapter.name
        self.filter = adapter.filter
        self.is_failing = False
        self._adapter = adapter
        self._stall_s = stall_s
        self._report = report
        self._on_batch_done = on_batch_done
        self._reported: set[object] = set()
        self._changed = threading.Condition()
        self._queue: deque[tuple[bytes, int] | threading.Event | None] = deque()  # Batches, flushes, the end.
        self._queued_bytes = 0
        self._journal_positions: deque[int] = deque()  # Of each batch that is queued or being written.
        # One thread writes each count, so a signal handler can read them, or close the hub, with no lock in its way.
        self._offered = self._skipped = 0  # The hub's thread.
        self._written = self._failed = 0  # The sink's thread.
        self._full_queue_wait_s = stall_s
        self._busy_since: float | None = None  # In `running_time`.
        self._abandoned = False
        self._finished = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"pbbackend-sink-{self.name}", daemon=True)
        self.thread.start()

    def offer(self, batch: bytes, count: int, journal_pos: int) -> None:
        """Waits while the queue is full and the sink makes progress. Once it has stalled, the batch is skipped."""
        self._offered += count
        with self._changed:
            while (
                self._queued_bytes >= _QUEUE_BYTES
                and not self._abandoned
                and not self._check_stalled(self._full_queue_wait_s)
            ):
                self._changed.wait(_POLL_S)
            if self._queued_bytes >= _QUEUE_BYTES:
                self._skipped += count
                return
            self._queued_bytes += len(batch)
            self._journal_positions.append(journal_pos)
            self._put((batch, count))
        self._check_stalled(self._stall_s)

    def oldest_journal_pos(self, *, at_most: int) -> int:
        """Where the records that the sink is still to get begin in the journal."""
        try:
            return min(self._journal_positions[0], at_most)
        except IndexError:
            return at_most

    def is_at_work(self) -> bool:
        """False for a sink that has stalled, which is then reported."""
        has_work = bool(self._queue or self._journal_positions) or self._busy_since is not None
        return has_work and not self._check_stalled(self._stall_s)

    def limit_wait(self, wait_s: float) -> None:
        """Shortens how long a full queue may hold up the other sinks while this one does not answer."""
        self._full_queue_wait_s = min(self._full_queue_wait_s, wait_s)

    def request_flush(self) -> threading.Event:
        """The event is set once all that was offered has been through the sink."""
        with self._changed:
            if self._queue and isinstance(last := self._queue[-1], threading.Event):
                return last
            self._put(done := threading.Event())
        return done

    def request_close(self) -> threading.Event:
        self._put(None)
        return self._finished

    def wait(self, done: threading.Event, deadline: Deadline) -> bool:
        while not Deadline(min(_POLL_S, deadline.left_s)).wait(done.wait):
            if self._check_stalled(self._stall_s) or deadline.passed:
                return False
        return True

    def abandon(self) -> None:
        """Nothing more reaches the sink but `close`, so the count of what it missed stays true."""
        self._abandoned = True

    def unwritten(self, *, with_waiting: bool) -> int:
        return self._offered - self._written if with_waiting else self._skipped + self._failed

    def _put(self, item: tuple[bytes, int] | threading.Event | None) -> None:
        with self._changed:
            self._queue.append(item)
            self._changed.notify_all()

    def _check_stalled(self, limit_s: float) -> bool:
        since = self._busy_since
        if since is None or running_time() - since < limit_s:
            return False
        self._fail("stalled", f"has not answered for {limit_s:.3g} s, and is skipped until it does", None)
        return True

    def _fail(self, kind: object, what: str, cause: BaseException | None) -> None:
        self.is_failing = True
        if kind not in self._reported:
            self._reported.add(kind)
            self._report(self, f"{self.name} {what}", cause)

    def _run(self) -> None:
        if not self._adapter.may_wait:
            native.mark_hub_thread(native.RECORD_FROM_SINK)
        while (item := self._next()) is not None:
            if isinstance(item, threading.Event):
                if not self._abandoned:
                    self._attempt(self._adapter.flush)
                item.set()
            else:
                self._write_batch(*item)
        self._attempt(self._adapter.close)
        self._finished.set()

    def _next(self) -> tuple[bytes, int] | threading.Event | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue)
            return self._queue.popleft()

    def _write_batch(self, batch: bytes, count: int) -> None:
        try:
            for records, write in self._adapter.chunks(batch, count):
                if self._abandoned:
                    break
                self.is_failing = not self._attempt(write)
                self._count(records, lost=self.is_failing)
                count -= records
        except Exception as error:
            self._fail("unreadable", "was sent records that cannot be read", error)
        self._count(count, lost=True)
        with self._changed:
            self._queued_bytes -= len(batch)
            self._journal_positions.popleft()
            self._changed.notify_all()
        self._on_batch_done()

    def _count(self, records: int, *, lost: bool) -> None:
        if lost:
            self._failed += records
        else:
            self._written += records

    def _attempt(self, call: Callable[[], object]) -> bool:
        self._busy_since = running_time()
        try:
            call()
        except BaseException as error:
            reason = f"{type(error).__name__}: {safely(str, error)}"
            self._fail(type(error), f"failed, and misses records until it works again: {reason}", error)
            return False
        finally:
            self._busy_since = None
        return True
