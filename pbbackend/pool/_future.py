"""A call whose caller holds a future, as from `submit`."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from pbbackend.errors import BadType
from pbbackend.pool._call import NO_REQUEST, PendingCall
from pbbackend.pool._job_threads import JobThreads
from pbbackend.pool._stub_table import StubTable

Callback = Callable[[Future[Any]], object]


@dataclass(frozen=True, kw_only=True)
class FutureContext:
    """What the futures of one pool share."""

    table: StubTable
    send_soon: Callable[[PendingCall], None]
    callback_thread: JobThreads  # So a callback that blocks or uses the pool holds up no stub and no deadline.
    # Sets the outcomes while the pool closes. A signal handler that waits in `close` for the I/O loop may have
    # interrupted a thread that holds a future's lock.
    closing_thread: JobThreads


class FutureCall(PendingCall):
    def make_future(self, context: FutureContext) -> Future[Any]:
        """Call it once, first."""
        self._context = context
        self._future = _CallFuture(self, context)
        return self._future

    def mark_running(self) -> None:
        self._future.leave_queue()

    def start(self) -> None:
        self.mark_running()
        self._context.send_soon(self)

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        if self.is_finished:
            return
        future = self._future
        self.is_finished, self.request = True, NO_REQUEST
        del self._future  # An error's traceback may refer to this call.
        future.leave_queue()
        if self._context.table.is_open:
            future.end(result, error)
        else:
            self._context.closing_thread.run(partial(future.end, result, error))


class _CallFuture(Future[Any]):
    """`done`, `result` and `exception` leave the base class's lock alone until the outcome is set.

    That lock is slow, and Ctrl-C can leave it held, which would block the I/O loop when it came to set the outcome.
    """

    def __init__(self, call: FutureCall, context: FutureContext) -> None:
        super().__init__()
        self._queued_call: FutureCall | None = call
        self.call: FutureCall | None = call  # Until it ends.
        self._context = context
        self._is_ending = False  # The outcome is set, or is about to be.
        self._has_value = False
        self._value: object = None
        self._until_ended = threading.Lock()
        self._until_ended.acquire()

    def end(self, result: object, error: BaseException | None) -> None:
        self._is_ending, self.call = True, None
        if error is None:
            self.set_result(result)
            self._value, self._has_value = result, True
        else:
            self.set_exception(error)
        self._until_ended.release()

    def done(self) -> bool:
        return self._has_value or (self._is_ending and super().done())

    def result(self, timeout: float | None = None) -> Any:
        if not self._is_ending:
            self._wait(timeout)
        try:
            return self._value if self._has_value else super().result()
        finally:
            del self  # The error's traceback refers to this frame.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._is_ending:
            self._wait(timeout)
        return None if self._has_value else super().exception()

    def _wait(self, timeout_s: float | None) -> None:
        if timeout_s is None:
            self._context.table.refuse_to_block_parent_loop("waiting for a future", "acall()")
            if (call := self._queued_call) is not None:
                self._context.table.note_waiting(call)
            elif (call := self.call) is not None and call.is_linked:
                self._context.table.note_blocking(call)
            with self._until_ended:
                return
        if self._until_ended.acquire(timeout=max(timeout_s, 0)):
            self._until_ended.release()
        elif not self._is_ending:
            raise TimeoutError

    def leave_queue(self) -> None:
        """Needs the table's lock, so that it cannot race with `cancel`."""
        if self._queued_call is not None:
            self._queued_call = None
            self.set_running_or_notify_cancel()

    def cancel(self) -> bool:
        """Withdraws a call that is waiting for a stub. False for one that has started, which goes on."""
        with self._context.table.lock:
            if (call := self._queued_call) is None:
                return self.cancelled()
            try:
                self._withdraw(call)
            except BaseException:  # Ctrl-C must not leave it out of the queue and yet not cancelled.
                self._withdraw(call)
                raise
            return True

    def cancel_anyway(self) -> bool:
        with self._context.table.lock:
            if self.cancel():
                return True
            if (call := self.call) is None or call.is_finished:
                return False
            self._context.table.cancel(call, CancelledError())
            return True

    def _withdraw(self, call: FutureCall) -> None:
        self._context.table.release(call)
        if not self._is_ending:
            self._is_ending, self.call = True, None
            self._until_ended.release()
            self._context.table.count_unstarted(call, CancelledError())
        super().cancel()
        self.leave_queue()

    def add_done_callback(self, fn: Callback) -> None:
        if self.done():
            super().add_done_callback(fn)
        else:
            thread = self._context.callback_thread
            thread.add_thread()  # Here, where a failure to start it reaches the user.
            super().add_done_callback(lambda future: thread.run(partial(_run_callback, fn, future)))


def cancel_anyway(future: Future[Any]) -> bool:
    """Also cancels a call that has started. False if it has ended."""
    if not isinstance(future, _CallFuture):
        raise BadType(f"only a future from submit() can be cancelled, not {future!r}")
    return future.cancel_anyway()


def wait_for(future: Future[Any]) -> Any:
    """The result. Ctrl-C cancels the call."""
    try:
        return future.result()
    except BaseException:
        cancel_anyway(future)
        raise
    finally:
        del future  # An error's traceback refers to this frame.


def _run_callback(callback: Callback, future: Future[Any]) -> None:
    try:
        callback(future)
    except BaseException:
        logging.getLogger("concurrent.futures").exception("exception calling callback for %r", future)
