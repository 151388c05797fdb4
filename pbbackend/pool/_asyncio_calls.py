"""Calls from an asyncio loop, whose own thread sends them and reads their replies.

That saves waking the I/O loop and being woken by it. The event loop may block or stop at any time, so the I/O loop
takes over each call that has waited a tick for it. So it also keeps every deadline, at no cost to a short call.
"""

import contextlib
import contextvars
import select
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from pbbackend.pool._call import EITHER_LOOP, NO_REQUEST, PendingCall
from pbbackend.pool._exchange import Exchange
from pbbackend.pool._loop_queue import LoopQueue
from pbbackend.pool._stub import Stub
from pbbackend.pool._stub_table import StubTable
from pbbackend.pool.sockets import Closed

OnDone = Callable[[Any, BaseException | None], object]

_ONCE = select.EPOLLIN | select.EPOLLONESHOT
_this_thread = threading.get_ident


class LoopCall(PendingCall):
    """Its caller is told the outcome by a callback on its event loop."""

    caller: "LoopCaller"
    on_done: OnDone | None

    def cancel(self) -> None:
        """On its loop. `on_done` is not called after this."""
        self.on_done = None
        self.caller.table.cancel(self, CancelledError())

    def start(self) -> None:
        self.caller.start(self)

    def may_start_on_main_thread(self) -> bool:
        return self.caller.reading_thread == _this_thread() and not self.request.is_slow_to_copy

    def leave_to_reader(self, table: StubTable) -> None:
        self.caller.watch(self)

    def taken_over(self) -> None:
        self.caller.queue.has_run = False

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        if not self.is_finished:
            self.is_finished, self.request = True, NO_REQUEST
            self.caller.queue.put(self._report, result, error)

    def _report(self, result: object, error: BaseException | None) -> None:
        on_done, self.on_done = self.on_done, None
        if on_done is not None:
            on_done(result, error)


class LoopCaller:
    """One event loop's use of one pool."""

    def __init__(self, queue: LoopQueue, table: StubTable, exchange: Exchange) -> None:
        """On the loop's thread."""
        self.queue = queue
        self.table = table
        self.reading_thread = 0  # The loop's thread while it reads replies. It then sends the calls that can start.
        self._exchange = exchange
        self._startable: list[LoopCall] = []
        self._stubs: dict[int, Stub] = {}  # By descriptor.
        self._epoll: select.epoll | None = None
        if table.concurrency == 1 and table.is_open:
            with contextlib.suppress(OSError):  # Without it, the I/O loop reads every reply.
                self._epoll = select.epoll()
                contextvars.Context().run(queue.loop.add_reader, self._epoll.fileno(), self._read_replies)

    def start(self, call: LoopCall) -> None:
        """Needs the table's lock."""
        thread = _this_thread()
        if self.reading_thread == thread and not call.request.is_slow_to_copy:
            call.owner = thread
            self._startable.append(call)
        else:
            self._exchange.send_soon(call)

    def watch(self, call: LoopCall) -> None:
        """For the thread that has just sent the call."""
        with self.table.lock:
            epoll, stub = self._epoll, call.stub
            if epoll is None or stub is None or not self.queue.has_run or not self.table.offer_to_either_loop(call):
                self.table.hand_over(call)
                return
            fd = stub.channel.socket.fileno()
            if self._stubs.get(fd) is stub:
                epoll.modify(fd, _ONCE)
            else:
                self._stubs = {each: other for each, other in self._stubs.items() if other in self.table.stubs}
                epoll.register(fd, _ONCE)
                self._stubs[fd] = stub

    def _read_replies(self) -> None:
        assert self._epoll is not None
        thread, queue = _this_thread(), self.queue
        was_scheduled, queue.is_scheduled = queue.is_scheduled, True
        try:
            self.reading_thread = thread
            for fd, _ in self._epoll.poll(0, 64):
                if (stub := self._stubs.get(fd)) is not None:
                    self._read_reply(stub, thread)
                    while self._startable:
                        self._exchange.or_abandon(self._exchange.send, self._startable.pop(), False)
        except BaseException:  # Ctrl-C.
            self.reading_thread = 0
            self._startable.clear()
            self.table.leave_all(thread)
            raise
        finally:
            self.reading_thread = 0
            if not was_scheduled:
                queue.run_jobs()

    def _read_reply(self, stub: Stub, thread: int) -> None:
        with self.table.lock:
            call = next(iter(stub.calls.values()), None)
            if call is None or call.owner != EITHER_LOOP:
                return
            call.owner = thread
        try:
            if not self._exchange.receive(call, stub):
                self.table.hand_over(call)
        except Closed:
            self.table.hand_over(call)
        except Exception as error:
            self.table.abandon(call, error)

    def close(self) -> None:
        """On any thread. Unless the loop has closed, the rest is done on it."""
        if self.queue.loop.is_closed():
            self._close_epoll()
        else:
            self.queue.put(self._close_epoll)

    def _close_epoll(self) -> None:
        with self.table.lock:
            epoll, self._epoll = self._epoll, None
        if epoll is not None:
            if not self.queue.loop.is_closed():
                self.queue.loop.remove_reader(epoll.fileno())
            epoll.close()
