"""A call to a generator: its parts pile up in an inbox, and its deadline starts anew with each."""

import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from functools import partial

from pbbackend._util.deadline import running_time
from pbbackend.pool import messages
from pbbackend.pool._call import NO_REQUEST, PendingCall
from pbbackend.pool._exchange import Exchange
from pbbackend.pool._streams import WINDOW, Inbox
from pbbackend.pool._stub_table import StubTable
from pbbackend.pool._waiters import this_waiter
from pbbackend.pool.outgoing import pack_likely_plain


class StreamCall(PendingCall, Inbox):
    def __init__(
        self,
        method: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        timeout_s: float | None,
        table: StubTable,
        exchange: Exchange,
    ) -> None:
        PendingCall.__init__(self, method, args, kwargs, timeout_s, messages.Stream)
        Inbox.__init__(self)
        self.is_linked, self.is_awaited = True, False
        self.reader = this_waiter()
        self.has_had_part = False
        self._table = table
        self._exchange = exchange
        self._pid = os.getpid()
        self._unread = 0  # The weight that the stub has sent and not been told of as taken.

    def start(self) -> None:
        self._exchange.send_soon(self)

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        if not self.is_finished:
            self.is_finished, self.request = True, NO_REQUEST
            if self.stalled_at < math.inf:
                self._restart_deadline()
            self.end(error)

    def add_part(self, part: object, weight: int) -> None:
        if self.is_finished:
            return
        self._unread += weight
        self.has_had_part = True
        if self._unread >= WINDOW:  # The stub now waits for the reader, which is not held against it.
            self.stalled_at, self.ends_at, self.kill_at = running_time(), math.inf, math.inf
            self._table.check_for_stalls()
        else:
            self._restart_deadline()
        self.put(part, weight)

    def _restart_deadline(self) -> None:
        self.stalled_at = math.inf
        if self.timeout_s is not None:
            self.ends_at = running_time() + self.timeout_s
            self.kill_at = self.ends_at + self._table.grace_s
            self._table.loop.check_at(self.ends_at)

    def report_taken(self, weight: int) -> None:
        with self._table.lock:
            if self.stub is not None and not self.is_finished:
                self._unread -= weight
                if self.stalled_at < math.inf:
                    self._restart_deadline()
                self.stub.post(pack_likely_plain(messages.Taken, weight), self.id)

    def before_blocking(self) -> None:
        self._table.refuse_to_block_parent_loop("reading a stream()", "astream()")
        self.before_waiting()

    def before_waiting(self) -> None:
        self.reader = this_waiter()
        if self.stub is None and not self.is_finished:
            self._table.note_waiting(self)
        elif not self.has_had_part:
            self._table.note_blocking(self)
        elif self.stalled_at < math.inf:  # The stub hears of several parts at once, but the reader has not stopped.
            with self._table.lock:
                if self.stalled_at < math.inf:
                    self.stalled_at = running_time()

    def cancel(self, *, in_finalizer: bool) -> None:
        if self._pid == os.getpid():
            cancel = partial(self._table.cancel, self, CancelledError())
            if in_finalizer:
                self._table.loop.post(cancel)
            else:
                cancel()
