"""A pool's stubs, the queue of calls, and which call has which stub. One lock guards all of it."""

import math
import threading
import time
from collections import OrderedDict

from pbbackend._util.deadline import Deadline
from pbbackend.errors import PoolClosed, PoolFull, StubDied, StubTimeout
from pbbackend.pool import _metrics
from pbbackend.pool._call import COPY_THREAD, IO_LOOP, PendingCall
from pbbackend.pool._event_loop import EventLoop
from pbbackend.pool._health import Health
from pbbackend.pool._slot import Slot, pool_title
from pbbackend.pool._stub import Phase, Stub

_POLL_S = 0.01
_SWEEP_GAP_S = 0.01  # A sweep reads the whole queue, so deadlines that are close together share one.
_SERVING, _REMOVED = Phase.SERVING, Phase.REMOVED  # Looking up an enum's member is slow.
_now = time.monotonic


class StubTable:
    """A new call gets a stub only while no call waits, so nothing overtakes the queue.

    A stub is busy exactly while its `call` is set. No list of idle stubs has to agree with that, so a caller's thread
    takes a stub in one step and frees it in one, and `abandon` can clear up wherever that thread was interrupted.
    Signal handlers raise only on the main thread, so that thread leaves every call but its own to the I/O loop.
    """

    def __init__(self, name: str | None, slots: list[Slot], loop: EventLoop) -> None:
        self.name = name
        self.title = pool_title(name)
        self.slots = {slot.name: slot for slot in slots}
        self.stubs: list[Stub] = []  # Those in slots, and removed ones that still have a call.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.is_open = True  # To new calls.
        self.is_closing = False  # No call starts any more, and no stub.
        self._loop = loop
        self._main_thread = threading.main_thread().ident
        self._queue: OrderedDict[PendingCall, None] = OrderedDict()
        self._last_call_id = 0
        self._last_used: Stub | None = None
        self._sweep_at = math.inf
        self._closing_threads: set[int] = set()
        self._counts: dict[str, _metrics.MethodCounts] = {}

    # For calls.

    def enter(self, call: PendingCall, thread: int, max_queue: int | None) -> bool:
        """True if the call has a stub at once, and `thread` owns it. Otherwise it is queued, or has been refused."""
        with self.lock:
            if not self.is_open:
                raise self._counted(call, PoolClosed(f"{self.title} is closed"))
            stub = self._last_used
            if stub is None or stub.call is not None or stub.phase is not _SERVING or stub.is_suspended:
                stub = self._idle_stub()
            if stub is not None and not self._queue:
                self._assign(call, stub, thread)
                return True
            if max_queue is not None and len(self._queue) >= max_queue and self._is_full(max_queue):
                message = (
                    f"no stub is free and {len(self._queue):,} calls are waiting, with max_queue={max_queue}: "
                    f"try again later, or give {self.title} more stubs"
                )
                raise self._counted(call, PoolFull(message))
            self._enqueue(call, is_next=False)
            return False

    def finish(self, call: PendingCall, result: object = None, error: BaseException | None = None) -> None:
        """Frees the stub first, so that the caller finds it free."""
        with self.lock:
            self.release(call)
            if error is not None or call.queued_at or call.is_finished or call.method not in self._counts:
                self.settle(call, result, error)
                return
            call.finish(result, None)
            self._counts[call.method].durations.add_since(call.started_at)

    def settle(self, call: PendingCall, result: object = None, error: BaseException | None = None) -> None:
        """Gives the caller its outcome and counts it, unless the call is finished already. Needs the lock."""
        if not call.is_finished:
            call.finish(result, error)
            _metrics.counts_for(self._counts, call.method).add(error, call.queued_at, call.started_at)

    def count_unstarted(self, call: PendingCall, error: BaseException) -> None:
        """For a call that ends without `settle`: it is refused at once, or cancelled. Needs the lock."""
        _metrics.counts_for(self._counts, call.method).add(error, call.queued_at, 0.0)

    def _counted(self, call: PendingCall, refusal: Exception) -> Exception:
        self.count_unstarted(call, refusal)
        return refusal

    def release(self, call: PendingCall) -> None:
        """Takes the call off its stub or out of the queue, if it is in either. Needs the lock."""
        if (stub := call.stub) is None:
            self._queue.pop(call, None)
        else:
            if stub.phase is _REMOVED:
                self._close_stub(stub)
            stub.call, call.stub, call.owner, self._last_used = None, None, IO_LOOP, stub
        if self._queue:
            self.serve_queue()
        if not self.is_open:
            self.changed.notify_all()

    def hand_over(self, call: PendingCall) -> None:
        """The call's owner leaves the rest to the I/O loop: the reply, the deadline or the stub's death."""
        with self.lock:
            call.owner = IO_LOOP
            if (stub := call.stub) is None:
                return
            if stub.phase is _REMOVED:
                self.end_call_of_dead(stub)
                return
            self._loop.watch_again(stub.channel.socket.fileno())
            if call.is_abandoned or stub.phase is not _SERVING:
                self._loop.check_at(0)
            elif call.timeout_s is not None:
                self._loop.check_at(call.due_at)

    def abandon(self, call: PendingCall, error: BaseException) -> None:
        """Ends a call that met an exception at any step. If its stub may be at work on it, that stub is replaced."""
        with self.lock:
            if call.stub is not None and call.is_unanswered:
                call.is_abandoned = True
                self.settle(call, error=error)
                self.hand_over(call)
                return
            if call.stub is not None and call.owner == threading.get_ident():
                call.stub.channel.discard_received()
            self.finish(call, error=error)

    def leave(self, call: PendingCall) -> None:
        """For the thread that made the call, after an interrupt at any step. It may be repeated."""
        with self.lock:
            if not call.id and call not in self._queue:  # It was refused, which under overload must stay cheap.
                return
            if call.owner == IO_LOOP and call.stub is not None and not call.blocked_thread:
                self.hand_over(call)  # A future's call goes on. The interrupt may have cut its hand-over short.
            elif call.owner != COPY_THREAD:
                self.abandon(call, InterruptedError())
            self._loop.check_at(0)  # For whatever else the interrupt kept this thread from asking of the loop.

    def end_call_of_dead(self, stub: Stub) -> None:
        """Fails the call of a stub that is dead or being killed, or retries it if it never ran. Needs the lock."""
        call, report = stub.call, stub.exit_report
        if call is None or call.owner != IO_LOOP:
            return
        has_exited = stub.phase in (Phase.EXITED, Phase.REMOVED)
        if call.is_overdue:
            report = report or f"{stub.name} is being killed because {call.missed_deadline()}"
            self.finish(call, error=StubTimeout(report, stub=stub.name))
        elif call.is_finished or not has_exited or stub.channel.was_taken(call.id):
            self.finish(call, error=StubDied(report or f"{stub.name} died", stub=stub.name))
        elif call.blocked_thread in self._closing_threads:
            self.finish(call, error=self._closed_first())
        else:
            self.release(call)
            call.is_unanswered, call.kill_at, call.started_at = False, math.inf, 0.0
            self._enqueue(call, is_next=True)

    def serve_queue(self) -> None:
        """Starts the calls that can start, and refuses those that never will. Needs the lock."""
        if threading.get_ident() == self._main_thread:
            if self.is_closing or self._idle_stub() is not None:
                self._loop.post(self._serve_queue_on_loop)
            return
        while self._queue and not self.is_closing and (stub := self._idle_stub()) is not None:
            call, _ = self._queue.popitem(last=False)
            self._assign(call, stub, call.blocked_thread or IO_LOOP)
            call.start()
        if self._queue and (self.is_closing or self._has_failed()):
            for call in list(self._queue):
                self._refuse(call, self._refusal())

    def _serve_queue_on_loop(self) -> None:
        with self.lock:
            self.serve_queue()

    def _closed_first(self) -> PoolClosed:
        return PoolClosed(f"{self.title} was closed before the call could start")

    def _refusal(self) -> Exception:
        if self.is_closing:
            return self._closed_first()
        *_, last = self.slots.values()
        return StubDied(f"every stub has used up its restarts. The last: {last.last_death}", stub=last.name)

    def _is_full(self, max_queue: int) -> bool:
        """Calls that the I/O loop is about to give an idle stub do not count."""
        return len(self._queue) - sum(map(_is_idle, self.stubs)) >= max_queue and not self._has_failed()

    def _idle_stub(self) -> Stub | None:
        stub = self._last_used  # It has the warmest caches.
        if stub is not None and _is_idle(stub):
            return stub
        for stub in self.stubs:
            if stub.call is None and _is_idle(stub):
                return stub
        return None

    def _assign(self, call: PendingCall, stub: Stub, owner: int) -> None:
        call.started_at = _now()
        call.id = self._last_call_id = self._last_call_id + 1
        call.stub, stub.call = stub, call
        call.owner = owner  # Last, because a blocked caller reads it without the lock.

    def _enqueue(self, call: PendingCall, *, is_next: bool) -> None:
        if self.is_closing or self._has_failed():
            self._refuse(call, self._refusal())
            return
        call.queued_at = call.queued_at or _now()
        self._queue[call] = None
        if is_next:
            self._queue.move_to_end(call, last=False)
        if call.ends_at < self._sweep_at:
            self._sweep_at = call.ends_at
            self._loop.check_at(call.ends_at)
        self.serve_queue()

    def _refuse(self, call: PendingCall, error: Exception) -> None:
        self._queue.pop(call, None)
        self.settle(call, error=error)
        self.changed.notify_all()

    def _has_failed(self) -> bool:
        for slot in self.slots.values():  # noqa: SIM110  Every queued call comes here, and `all` is slower.
            if not slot.has_failed:
                return False
        return True

    # For the I/O loop, which holds the lock.

    def expire_queued_calls(self, now: float) -> None:
        if self._sweep_at <= now:
            for call in [call for call in self._queue if call.ends_at <= now]:
                self._refuse(call, call.never_started(self.name))
            self._sweep_at = max(min((call.ends_at for call in self._queue), default=math.inf), now + _SWEEP_GAP_S)
        self._loop.check_at(self._sweep_at)

    def remove(self, stub: Stub) -> None:
        """For a stub whose death has been logged."""
        stub.phase = Phase.REMOVED
        stub.channel.shut_down()
        if stub.call is None:
            self._close_stub(stub)
        else:
            self.end_call_of_dead(stub)

    def _close_stub(self, stub: Stub) -> None:
        stub.channel.close()
        self.stubs = [other for other in self.stubs if other is not stub]

    # For whoever starts, watches or closes the pool.

    def wait_until_started(self) -> None:
        """Raises the first failure to start."""
        with self.lock:
            while not all(slot.has_been_ready for slot in self.slots.values()):
                if self.is_closing:
                    raise PoolClosed(f"{self.title} was closed while it was starting")
                for slot in self.slots.values():
                    if slot.has_failed and slot.last_death is not None:
                        raise slot.last_death
                self.changed.wait()

    def health(self) -> Health:
        with self.lock:
            stubs = tuple(slot.health(is_closing=self.is_closing) for slot in self.slots.values())
            return Health(stubs, queued=len(self._queue), is_open=self.is_open)

    def metrics(self) -> _metrics.Metrics:
        with self.lock:
            counts = {method: each.read() for method, each in self._counts.items()}
            in_flight, queued = sum(stub.call is not None for stub in self.stubs), len(self._queue)
            restarts = sum(slot.restarts for slot in self.slots.values())
        return _metrics.snapshot(self.name, counts, in_flight=in_flight, queued=queued, restarts=restarts)

    def stop_admitting(self) -> list[Stub]:
        """Refuses new calls. Returns the stubs that are busy with calls of this very thread.

        There are such calls if a signal handler has interrupted them. They cannot go on until it returns, so closing
        must not wait for them.
        """
        thread = threading.get_ident()
        with self.lock:
            self.is_open = False
            self._closing_threads.add(thread)
            self._loop.check_at(0)
            for call in [call for call in self._queue if call.blocked_thread == thread]:
                self._refuse(call, self._closed_first())
            return [stub for stub in self.stubs if stub.call is not None and _needs(stub.call, thread)]

    def wait_until_all_taken(self, deadline: Deadline) -> None:
        """Until a stub has begun every call. One that is only sent may yet need another stub, if its own dies."""
        thread = threading.get_ident()

        def has_untaken_call(stub: Stub) -> bool:
            return stub.call is not None and not _needs(stub.call, thread) and not stub.channel.was_taken(stub.call.id)

        def are_all_taken() -> bool:
            return not self._queue and not any(map(has_untaken_call, self.stubs))

        with self.lock:  # A stub takes a call without notifying us, so poll.
            deadline.wait(lambda wait_s: self.changed.wait_for(are_all_taken, min(wait_s, _POLL_S)))

    def close(self) -> None:
        """Refuses the calls that still wait."""
        with self.lock:
            self.is_open, self.is_closing = False, True
            self.serve_queue()
            self.changed.notify_all()


def _is_idle(stub: Stub) -> bool:
    return stub.call is None and stub.phase is _SERVING and not stub.is_suspended


def _needs(call: PendingCall, thread: int) -> bool:
    """Whether the call cannot end without that thread."""
    return not call.is_finished and thread in (call.blocked_thread, call.owner)
