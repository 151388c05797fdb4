"""A pool while it is open: it puts the parts together, takes calls from callers' threads, and closes."""

import atexit
import contextlib
import os
import threading
from concurrent.futures import Future
from typing import Any

from pbbackend._util.deadline import Deadline
from pbbackend.log import Flushed, LogHub
from pbbackend.log.routing import PoolHub, flush_process_hub
from pbbackend.pool._call import BlockingCall
from pbbackend.pool._event_loop import EventLoop
from pbbackend.pool._exchange import Exchange
from pbbackend.pool._future import FutureCall, FutureContext
from pbbackend.pool._job_threads import JobThreads
from pbbackend.pool._slot import Slot
from pbbackend.pool._starter import StubSettings
from pbbackend.pool._stub_table import StubTable
from pbbackend.pool._supervisor import Supervisor

_QUICK_CLOSE_S = 2.0
_LEAST_JOIN_S = 1.0

open_dispatchers: list["Dispatcher"] = []
os.register_at_fork(after_in_child=open_dispatchers.clear)


class Dispatcher:
    def __init__(
        self, name: str | None, slots: list[Slot], settings: StubSettings, hub: PoolHub, *, owns_hub: bool
    ) -> None:
        loop = EventLoop()
        self.table = StubTable(name, slots, loop)
        self.pid = os.getpid()
        self._hub = hub
        self._own_hub = hub if owns_hub else None
        self._copy_threads = JobThreads("pbbackend-copy", max_threads=len(slots))
        self._exchange = Exchange(self.table, loop, self._copy_threads)
        self._futures = FutureContext(
            table=self.table,
            send_soon=self._exchange.send_soon,
            callback_thread=JobThreads("pbbackend-callback", max_threads=1),
            closing_thread=JobThreads("pbbackend-closing", max_threads=1),
        )
        try:
            self._supervisor = Supervisor(self.table, loop, self._exchange, settings, hub)
        except Exception:
            loop.close()
            raise
        atexit.register(self.close_at_once)
        open_dispatchers.append(self)

    def call(self, call: BlockingCall, max_queue: int | None) -> Any:
        thread = call.blocked_thread = threading.get_ident()
        try:
            if self.table.enter(call, thread, max_queue):
                self._exchange.send(call, True)
            while not call.is_finished:
                if call.owner == thread:
                    self._exchange.send(call, True)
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

    def submit(self, call: FutureCall, *, max_queue: int | None, has_user_callbacks: bool = True) -> Future[Any]:
        """A plain call that finds a stub free is sent from this thread, which is quicker than waking the I/O loop.

        On two idle cores, that makes the caller and the stub swap cores at each call, which costs arrays more than it
        saves.
        """
        future = call.make_future(self._futures, has_user_callbacks=has_user_callbacks)
        thread = threading.get_ident()
        try:
            with self.table.lock:
                if not self.table.enter(call, thread, max_queue):
                    return future
                if not call.request.plain:
                    call.start()
                    return future
                call.mark_running()
            try:
                self._exchange.send(call, False)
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
        return future

    def flush(self, deadline: Deadline) -> Flushed:
        is_read = self._supervisor.flush_output(deadline)
        results = [self._hub.flush(timeout_s=deadline.left_s)]
        if isinstance(self._own_hub, LogHub):  # It passes its records on to any hub that the host logs to by now.
            results.append(flush_process_hub(timeout_s=deadline.left_s))
        unwritten = {sink: count for each in results for sink, count in each.unwritten.items()}
        return Flushed(unwritten, timed_out=not is_read or any(each.timed_out for each in results))

    def mute_deaths(self) -> None:
        self._supervisor.mute_deaths()

    def close(self, deadline: Deadline, *, drain: bool) -> None:
        """Several threads may be in here at once. The earliest deadline counts."""
        if self.pid != os.getpid():
            return
        try:
            self._supervisor.kill_for_close(self.table.stop_admitting())
            if drain:
                self.table.wait_until_all_taken(deadline)
            self.table.close()
            if not drain:
                self._supervisor.kill_for_close([stub for stub in self.table.stubs if stub.call is not None])
            self._supervisor.stop(deadline)
        except BaseException:  # Such as a second Ctrl-C, after which nothing gets the rest of the time.
            self._supervisor.stop(deadline := Deadline(0))
            raise
        finally:
            rest = Deadline(max(deadline.left_s, _LEAST_JOIN_S))
            for threads in self._copy_threads, self._futures.closing_thread, self._futures.callback_thread:
                threads.close(rest)
            if self._own_hub is not None:
                self._own_hub.close(timeout_s=max(deadline.left_s, _QUICK_CLOSE_S))
            atexit.unregister(self.close_at_once)
            with contextlib.suppress(ValueError):
                open_dispatchers.remove(self)

    def close_at_once(self) -> None:
        """Kills the stubs that are busy, and gives the others a moment to finalize."""
        self.close(Deadline(_QUICK_CLOSE_S), drain=False)
