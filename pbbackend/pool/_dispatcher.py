"""A pool while it is open: it puts the parts together, takes calls from callers' threads, and closes."""

import atexit
import contextlib
import os
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from pbbackend._util.deadline import Deadline
from pbbackend.errors import PoolClosed
from pbbackend.log import Flushed, LogHub
from pbbackend.log.routing import PoolHub, flush_process_hub
from pbbackend.pool import _closing, _metrics, _resizing
from pbbackend.pool._asyncio_calls import LoopCall, LoopCaller, OnDone
from pbbackend.pool._batches import Batches
from pbbackend.pool._call import BlockingCall, PendingCall
from pbbackend.pool._event_loop import EventLoop
from pbbackend.pool._exchange import Exchange
from pbbackend.pool._future import FutureCall, FutureContext
from pbbackend.pool._health import Health
from pbbackend.pool._job_threads import JobThreads
from pbbackend.pool._loop_queue import LoopQueue
from pbbackend.pool._parent_methods import Methods, ParentMethods
from pbbackend.pool._slot import Slot
from pbbackend.pool._starter import StubSettings
from pbbackend.pool._stub import Phase
from pbbackend.pool._stub_table import StubTable
from pbbackend.pool._supervisor import Supervisor
from pbbackend.pool._watcher import Listener, Watcher

if TYPE_CHECKING:
    import asyncio

_QUICK_CLOSE_S = 2.0
_LEAST_JOIN_S = 1.0

open_dispatchers: list["Dispatcher"] = []
os.register_at_fork(after_in_child=open_dispatchers.clear)


class Dispatcher:
    def __init__(
        self,
        name: str | None,
        slots: list[Slot],
        settings: StubSettings,
        hub: PoolHub,
        *,
        owns_hub: bool,
        parent: Methods,
        listener: Listener | None,
    ) -> None:
        self._parent = ParentMethods(parent, hub.get_logger("pbbackend.pool"))
        self._watcher = Watcher(None)
        self._callers: dict[asyncio.AbstractEventLoop, LoopCaller] = {}
        loop = EventLoop()
        self.table = StubTable(name, slots, loop, concurrency=settings.concurrency)
        self.table.on_gone = self._watcher.on_gone
        if listener is not None:
            self.attach(listener)
        self.pid = os.getpid()
        self._hub = hub
        self._own_hub = hub if owns_hub else None
        self._copy_threads = JobThreads("pbbackend-copy")
        self.exchange = Exchange(self.table, self._copy_threads)
        self.batches = Batches(self.table, self.exchange, max_batch=settings.max_batch, max_wait_s=settings.max_wait_s)
        self._futures = FutureContext(
            table=self.table,
            send_soon=self.exchange.send_soon,
            callback_thread=JobThreads("pbbackend-callback", max_threads=1),
            closing_thread=JobThreads("pbbackend-closing", max_threads=1),
        )
        try:
            self.supervisor = Supervisor(
                self.table, self.exchange, self.batches, self._parent, self._watcher, settings, hub
            )
        except Exception:
            loop.close()
            raise
        atexit.register(self.close_at_once)
        open_dispatchers.append(self)

    def attach(self, listener: Listener) -> None:
        with self.table.lock:
            self._watcher.listener, self._parent.queue = listener, listener.queue
            if self._parent.async_names:
                self.table.parent_loop = listener.queue.loop
            for stub in self.table.stubs:
                if stub.phase is Phase.SERVING:
                    self._watcher.announce(stub)

    def call(self, call: BlockingCall, max_queue: int | None) -> Any:
        thread = call.blocked_thread = threading.get_ident()
        try:
            if self.table.enter(call, thread, max_queue):
                self.exchange.send(call, True)
            while not call.is_finished:
                if call.owner == thread:
                    self.exchange.send(call, True)
                else:
                    call.wait()
        except BaseException:
            try:
                self.table.leave(call)
            except BaseException:  # Ctrl-C during the clearing up after an error, or after another Ctrl-C.
                self.table.leave(call)
                raise
            raise
        if call.error is None:
            return call.result
        try:
            raise call.error
        finally:
            call.error = None  # Its traceback refers to the call, and that cycle would keep the caller's arrays.

    def submit(self, call: FutureCall, *, max_queue: int | None, may_send_here: bool = True) -> Future[Any]:
        """On two idle cores, a caller that sends arrays swaps cores with the stub, which costs more than it saves."""
        future = call.make_future(self._futures)
        self.begin(call, max_queue, may_send_here and call.request.plain != b"")
        return future

    def begin_on_loop(
        self, call: LoopCall, loop: "asyncio.AbstractEventLoop", on_done: OnDone, max_queue: int | None
    ) -> None:
        call.caller, call.on_done = self._callers.get(loop) or self._new_caller(loop), on_done
        self.begin(call, max_queue, not call.request.is_slow_to_copy)

    def _new_caller(self, loop: "asyncio.AbstractEventLoop") -> LoopCaller:
        with self.table.lock:
            for closed in [each for each in self._callers if each.is_closed()]:
                self._callers.pop(closed).close()
            listener = self._watcher.listener
            queue = listener.queue if listener is not None and listener.queue.loop is loop else LoopQueue(loop)
            caller = self._callers[loop] = LoopCaller(queue, self.table, self.exchange)
            return caller

    def begin(self, call: PendingCall, max_queue: int | None, sends_here: bool) -> None:
        """With `sends_here`, a call that finds a stub free is sent from this thread, without waking the I/O loop."""
        thread = threading.get_ident()
        try:
            with self.table.lock:
                if not self.table.enter(call, thread, max_queue):
                    return
                if not sends_here or self.table.concurrency > 1:
                    call.start()
                    if call.is_awaited:
                        self.table.note_blocking(call)
                    return
                call.mark_running()
            try:
                self.exchange.send(call, False)
            except Exception as error:
                if call.owner != thread:
                    raise
                self.table.abandon(call, error)  # The future has a failure to send.
        except BaseException:
            try:
                self.table.leave(call)
            except BaseException:
                self.table.leave(call)
                raise
            raise

    def resize(self, count: int, max_restarts: int) -> None:
        table, is_done = self.table, False

        def resize() -> None:
            nonlocal is_done
            with table.lock:
                if table.is_open:
                    _resizing.resize(table, count, max_restarts)
                    is_done = True
                    table.changed.notify_all()

        with table.lock:
            table.loop.post(resize)
            table.changed.wait_for(lambda: is_done or not table.is_open)
        if not is_done:
            raise PoolClosed(f"{table.title} is closed")

    def wait_until_started(self) -> None:
        """Raises the first failure to start."""
        table = self.table
        with table.lock:
            slots = list(table.slots.values())
            while waiting := [slot for slot in slots if not slot.has_been_ready and not slot.is_retiring]:
                if table.is_closing:
                    raise PoolClosed(f"{table.title} was closed while it was starting")
                for slot in waiting:
                    if slot.has_failed and slot.last_death is not None:
                        raise slot.last_death
                table.changed.wait()

    def health(self) -> Health:
        table = self.table
        with table.lock:
            stubs = tuple(slot.health(is_closing=table.is_closing) for slot in table.slots.values())
            return Health(stubs, queued=len(table.queue) + self.batches.extra_queued, is_open=table.is_open)

    def metrics(self) -> _metrics.Metrics:
        table = self.table
        with table.lock:
            counts = {method: each.read() for method, each in table.counts.items()}
            in_flight = sum(len(stub.calls) for stub in table.stubs)
            queued = len(table.queue) + self.batches.extra_queued
            restarts = table.retired_restarts + sum(slot.restarts for slot in table.slots.values())
        return _metrics.snapshot(table.name, counts, in_flight=in_flight, queued=queued, restarts=restarts)

    def flush(self, deadline: Deadline) -> Flushed:
        is_read = self.supervisor.flush_output(deadline)
        results = [self._hub.flush(timeout_s=deadline.left_s)]
        if isinstance(self._own_hub, LogHub):  # It passes its records on to any hub that the host logs to by now.
            results.append(flush_process_hub(timeout_s=deadline.left_s))
        unwritten = {sink: count for each in results for sink, count in each.unwritten.items()}
        return Flushed(unwritten, timed_out=not is_read or any(each.timed_out for each in results))

    def close(self, deadline: Deadline, *, drain: bool) -> None:
        """Several threads may be in here at once. The earliest deadline counts."""
        if self.pid != os.getpid():
            return
        try:
            self.supervisor.kill_soon(_closing.stop_admitting(self.table))
            if drain:
                _closing.wait_until_all_taken(self.table, self.batches, deadline)
            self.table.close()
            if not drain:
                self.supervisor.kill_soon([stub for stub in self.table.stubs if stub.calls])
            self.supervisor.stop(deadline)
        except BaseException:  # Such as a second Ctrl-C, after which nothing gets the rest of the time.
            self.supervisor.stop(deadline := Deadline(0))
            raise
        finally:
            rest = Deadline(max(deadline.left_s, _LEAST_JOIN_S))
            for threads in self._copy_threads, self._futures.closing_thread, self._futures.callback_thread:
                threads.close(rest)
            self._parent.close(rest)
            with self.table.lock:
                while self._callers:
                    self._callers.popitem()[1].close()
            if self._own_hub is not None:
                self._own_hub.close(timeout_s=max(deadline.left_s, _QUICK_CLOSE_S))
            atexit.unregister(self.close_at_once)
            with contextlib.suppress(ValueError):
                open_dispatchers.remove(self)

    def close_at_once(self) -> None:
        """Kills the stubs that are busy, and gives the others a moment to finalize."""
        self.close(Deadline(_QUICK_CLOSE_S), drain=False)
