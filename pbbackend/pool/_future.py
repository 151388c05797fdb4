"""A call whose caller holds a future, as from `submit` and `acall`."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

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
    def make_future(self, context: FutureContext, *, has_user_callbacks: bool) -> Future[Any]:
        """Call it once, first. Callbacks that are not a user's run on the I/O loop, and must return at once."""
        self._context = context
        self._future = _CallFuture(self, context, has_user_callbacks=has_user_callbacks)
        return self._future

    def mark_running(self) -> None:
        self._future.leave_queue()

    def start(self) -> None:
        self.mark_running()
        self._context.send_soon(self)

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        if self.is_finished:
            return
        self.is_finished, self.request = True, NO_REQUEST
        future = self._future
        del self._future  # An error's traceback may refer to this call.
        future.leave_queue()
        set_outcome = partial(future.set_result, result) if error is None else partial(future.set_exception, error)
        if self._context.table.is_open:
            set_outcome()
        else:
            self._context.closing_thread.run(set_outcome)


class _CallFuture(Future[Any]):
    def __init__(self, call: FutureCall, context: FutureContext, *, has_user_callbacks: bool) -> None:
        super().__init__()
        self._queued_call: FutureCall | None = call
        self._context = context
        self._has_user_callbacks = has_user_callbacks

    def leave_queue(self) -> None:
        """Needs the table's lock, so that it cannot race with `cancel`."""
        if self._queued_call is not None:
            self._queued_call = None
            self.set_running_or_notify_cancel()

    def cancel(self) -> bool:
        """Withdraws a call that is waiting for a stub. False for one that has started, which goes on."""
        with self._context.table.lock:
            if not super().cancel():
                return False
            if self._queued_call is not None:
                self._context.table.release(self._queued_call)
                self.leave_queue()
            return True

    def add_done_callback(self, fn: Callback) -> None:
        if not self._has_user_callbacks or self.done():
            super().add_done_callback(fn)
        else:
            thread = self._context.callback_thread
            thread.add_thread()  # Here, where a failure to start it reaches the user.
            super().add_done_callback(lambda future: thread.run(partial(_run_callback, fn, future)))


def _run_callback(callback: Callback, future: Future[Any]) -> None:
    try:
        callback(future)
    except BaseException:
        logging.getLogger("concurrent.futures").exception("exception calling callback for %r", future)
