"""The first half of a StubTable: its state, and how a call gets a stub or waits for one."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from pbbackend._util.deadline import running_time
from pbbackend.errors import Error, PoolClosed, PoolFull, StubDied
from pbbackend.pool import _metrics, answers
from pbbackend.pool._call import IO_LOOP, PendingCall
from pbbackend.pool._event_loop import EventLoop
from pbbackend.pool._slot import Slot, pool_title
from pbbackend.pool._stub import NotStarted, Phase, Stub
from pbbackend.pool._waiters import known_waiter, starting_waiter

if TYPE_CHECKING:
    import asyncio

TICK_S = 0.02  # How long the I/O loop leaves a call to its caller's event loop.
_GRACE_S = 5.0
_SWEEP_GAP_S = 0.01  # A sweep reads the whole queue, so deadlines that are close together share one.
_SERVING, _REMOVED = Phase.SERVING, Phase.REMOVED  # Looking up an enum's member is slow.
_now = time.monotonic


class CallQueue:
    """A new call gets a stub only while no call waits for that stub, so nothing overtakes the queue.

    A stub has room exactly while it has fewer `calls` than `concurrency`. No list of idle stubs has to agree with that,
    so a caller's thread takes a stub in one step and frees it in one, and `abandon` can clear up wherever that thread
    was interrupted. Signal handlers raise only on the main thread, so that thread leaves others' calls to the I/O loop.
    """

    def __init__(self, name: str | None, slots: list[Slot], loop: EventLoop, *, concurrency: int) -> None:
        self.name = name
        self.title = pool_title(name)
        self.concurrency = concurrency
        # After its deadline, a call gets this long to heed its cancellation, if a kill would also end other calls.
        self.grace_s = 0.0 if concurrency == 1 else _GRACE_S
        self.loop = loop
        self.slots = {slot.name: slot for slot in slots}  # Replaced, never changed, so a loop over it needs no lock.
        self.stubs: list[Stub] = []  # Those in slots, and removed ones that still have a call.
        self.queue: OrderedDict[PendingCall, None] = OrderedDict()
        self.counts: dict[str, _metrics.MethodCounts] = {}
        self.loop_blockers: dict[answers.Answer, PendingCall] = {}  # The call that each such answer last waited for.
        self.retired_restarts = 0
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.is_open = True  # To new calls.
        self.is_closing = False  # No call starts any more, and no stub.
        self.closing_threads: set[int] = set()
        self.on_gone: Callable[[Stub], object] | None = None  # Told of a dead stub once its calls have ended.
        self.parent_loop: asyncio.AbstractEventLoop | None = None  # The host's, if it runs `async` methods for stubs.
        self.is_ticking = False  # The I/O loop checks the calls every TICK_S.
        self.has_offered = False  # Since the last tick.
        self._main_thread = threading.main_thread().ident
        self._last_call_id = 0
        self._last_used: Stub | None = None
        self._sweep_at = math.inf

    def enter(self, call: PendingCall, thread: int, max_queue: int | None) -> bool:
        """True if the call has a stub at once, and `thread` owns it. Otherwise it is queued, or has been refused."""
        with self.lock:
            if not self.is_open:
                raise self.counted(call, PoolClosed(f"{self.title} is closed"))
            stub = call.pinned_to or self._last_used
            if stub is None or stub.calls or stub.phase is not _SERVING or stub.is_suspended or stub.is_retiring:
                stub = self._stub_for(call)
            if stub is not None and not (self.queue and self._is_waited_for(stub, call)):
                self._assign(call, stub, thread)
                return True
            if max_queue is not None and len(self.queue) >= max_queue and self.is_full(len(self.queue), max_queue):
                raise self.counted(call, self.full_error(len(self.queue), max_queue))
            self.enqueue(call, is_next=False)
            if call.is_awaited:
                self.note_waiting(call)
            return False

    def _is_waited_for(self, stub: Stub, call: PendingCall) -> bool:
        return call.pinned_to is None or any(other.pinned_to in (None, stub) for other in self.queue)

    def _room(self, stub: Stub) -> int:
        is_serving = stub.phase is _SERVING and not stub.is_suspended and not stub.is_retiring
        return self.concurrency - len(stub.calls) if is_serving else 0

    def _stub_for(self, call: PendingCall) -> Stub | None:
        if call.pinned_to is not None:
            return call.pinned_to if self._room(call.pinned_to) else None
        best = self._last_used  # It has the warmest caches.
        most = 0 if best is None else self._room(best)
        for stub in self.stubs:
            if self.concurrency - len(stub.calls) > most and (room := self._room(stub)):
                best, most = stub, room
        return best if most else None

    def _assign(self, call: PendingCall, stub: Stub, owner: int) -> None:
        call.started_at = _now()
        call.id = self._last_call_id = self._last_call_id + 1
        call.stub, stub.calls[call.id] = stub, call
        call.owner = owner  # Last, because a blocked caller reads it without the lock.

    def is_full(self, waiting: int, max_queue: int, batch_size: int = 1) -> bool:
        """Calls that the I/O loop is about to give a stub do not count."""
        return waiting - batch_size * sum(map(self._room, self.stubs)) >= max_queue and not self.has_failed()

    def full_error(self, waiting: int, max_queue: int) -> PoolFull:
        return PoolFull(
            f"no stub is free and {waiting:,} calls are waiting, with max_queue={max_queue}: "
            f"try again later, or give {self.title} more stubs"
        )

    def enqueue(self, call: PendingCall, *, is_next: bool) -> None:
        """Needs the lock."""
        if self.is_closing or self.has_failed():
            self.refuse(call, self._refusal())
            return
        if call.pinned_to is not None and call.pinned_to.phase is _REMOVED:
            self.refuse(call, call.pinned_to.error(NotStarted))
            return
        self.add_to_queue(call)
        if is_next:
            self.queue.move_to_end(call, last=False)
        if call.ends_at < self._sweep_at:
            self._sweep_at = call.ends_at
            self.loop.check_at(call.ends_at)
        self.serve_queue()

    def add_to_queue(self, call: PendingCall) -> None:
        """By itself, this is only for a call's `start`, after which the queue is served further."""
        call.queued_at = call.queued_at or _now()
        self.queue[call] = None

    def serve_queue(self) -> None:
        """Starts the calls that can start, and refuses those that never will. Needs the lock."""
        thread = threading.get_ident()
        is_main = thread == self._main_thread
        while not self.is_closing and (startable := self._next_to_start()) is not None:
            call, stub = startable
            if is_main and not call.may_start_on_main_thread():
                self.loop.post(self._serve_queue_on_loop)
                return
            self._assign(call, stub, thread if is_main else call.blocked_thread or IO_LOOP)
            del self.queue[call]
            call.start()
        if is_main:
            if self.is_closing:
                self.loop.post(self._serve_queue_on_loop)
        elif self.queue and (self.is_closing or self.has_failed()):
            for call in list(self.queue):
                self.refuse(call, self._refusal())

    def _next_to_start(self) -> tuple[PendingCall, Stub] | None:
        for call in self.queue:
            if (stub := self._stub_for(call)) is not None:
                return call, stub
            if call.pinned_to is None or not any(map(self._room, self.stubs)):
                break
        return None

    def _serve_queue_on_loop(self) -> None:
        with self.lock:
            self.serve_queue()

    def closed_first(self) -> PoolClosed:
        return PoolClosed(f"{self.title} was closed before the call could start")

    def _refusal(self) -> Exception:
        if self.is_closing:
            return self.closed_first()
        *_, last = (slot for slot in self.slots.values() if slot.has_failed)
        return StubDied(f"every stub has used up its restarts. The last: {last.last_death}", stub=last.name)

    def refuse(self, call: PendingCall, error: Exception) -> None:
        self.queue.pop(call, None)
        self.settle(call, error=error)
        self.changed.notify_all()

    def has_failed(self) -> bool:
        for slot in self.slots.values():  # noqa: SIM110  Every queued call comes here, and `all` is slower.
            if not slot.has_failed and not slot.is_retiring:
                return False
        return True

    def expire_queued_calls(self, now: float) -> None:
        """For the I/O loop, which holds the lock."""
        if self._sweep_at <= now:
            for call in [call for call in self.queue if call.ends_at <= now]:
                self.refuse(call, call.never_started(self.name))
            self._sweep_at = max(min((call.ends_at for call in self.queue), default=math.inf), now + _SWEEP_GAP_S)
        self.loop.check_at(self._sweep_at)

    def note_waiting(self, call: PendingCall) -> bool:
        """For whoever is about to wait for a call that has no stub. True if a stub may in turn be waiting for them."""
        made_in, waiter = answers.current.get(), known_waiter()
        started_by: object = starting_waiter() if call.timeout_s is None else None
        if made_in is not None and started_by is None and not made_in.runs_here():
            made_in, started_by = None, made_in if call.timeout_s is None else None
        if made_in is None and waiter is None and started_by is None:
            return False
        call.made_in, call.waiter, call.started_by = made_in, waiter, started_by
        self.note_blocking(call)
        self.check_for_stalls()
        return True

    def note_blocking(self, call: PendingCall) -> None:
        """For whoever is about to wait for a call, even one that has a stub: that stub's loop may be blocked."""
        answer = answers.current.get()
        if answer is not None and answer.blocks_loop and call.timeout_s is None and answer.runs_here():
            with self.lock:
                self.loop_blockers[answer] = call
            self.loop.check_at(running_time() + TICK_S)

    def refuse_to_block_parent_loop(self, what: str, instead: str) -> None:
        """For whoever is about to block until a stub answers, which may first need an answer from that loop."""
        if self.parent_loop is None:
            return
        import asyncio

        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return
        if loop is self.parent_loop:
            raise Error(
                f"{what} would block the event loop that runs the `async` methods of the `parent` of {self.title}, "
                f"so a worker that calls one would hang: use {instead}, or another thread"
            )

    def check_for_stalls(self) -> None:
        """A stub may be waiting for the host. That matters only if something waits for the stub."""
        if self.queue or not self.is_open:
            self.loop.check_at(running_time() + TICK_S)

    def settle(self, call: PendingCall, result: object = None, error: BaseException | None = None) -> None:
        """Gives the caller its outcome and counts it, unless the call is finished already. Needs the lock."""
        if not call.is_finished:
            call.finish(result, error)
            call.count(self.counts, error)

    def count_unstarted(self, call: PendingCall, error: BaseException) -> None:
        """For a call that ends without `settle`: it is refused at once, or cancelled. Needs the lock."""
        _metrics.counts_for(self.counts, call.method).add(error, call.queued_at, 0.0)

    def counted(self, call: PendingCall, refusal: Exception) -> Exception:
        self.count_unstarted(call, refusal)
        return refusal

    def close(self) -> None:
        """Refuses the calls that still wait."""
        with self.lock:
            self.is_open, self.is_closing = False, True
            self.serve_queue()
            self.changed.notify_all()
