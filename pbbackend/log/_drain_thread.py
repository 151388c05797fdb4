"""The hub's thread. It spends its time in the native drain, and comes out for what needs Python."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from pbbackend._core import native
from pbbackend._util.deadline import POLL_S, Deadline, running_time, watching
from pbbackend._util.text import format_exception
from pbbackend.errors import Error
from pbbackend.ipc import shm
from pbbackend.log import _styles
from pbbackend.log._control import Control
from pbbackend.log._files import LogFile
from pbbackend.log._outputs import SinkAdapter
from pbbackend.log._remote_flush import RemoteFlushes
from pbbackend.log._results import Flushed
from pbbackend.log._sink_set import SinkSet
from pbbackend.log._stderr import warn

_DROP_REPORT_S = 0.9  # Just under the period at which the drain returns to report drops.


@dataclass(eq=False)
class _Flush:
    request: int
    closing: bool
    was_extended: bool = False  # It has been requested again, to wait for notices too.
    served: threading.Event = field(default_factory=threading.Event)
    sinks_done: list[threading.Event] = field(default_factory=list)


class DrainThread:
    """Owns the files and the control from here on. With `must_write`, it stops at the first write that fails."""

    def __init__(
        self,
        control: Control,
        files: Sequence[LogFile],
        adapters: Sequence[SinkAdapter],
        *,
        stall_s: float,
        must_write: bool = False,
    ) -> None:
        self.drain = native.Drain(control.native, control.name, recent_format=_styles.TEXT, must_write=must_write)
        self.damaged = 0
        self.failure: str | None = None  # Why the rings were left in shared memory for recovery.
        self._control = control
        self._must_write = must_write
        self._new_flushes: deque[_Flush] = deque()
        self._flushes: list[_Flush] = []
        self._has_unreadable = False  # A ring whose records cannot be taken for now, as when descriptors are short.
        self._drops_due = Deadline(0)
        self._sinks_closed: list[threading.Event] = []
        self._stopped = False
        self._close_is_served = False
        self._old_claim: native.Claim | None = None  # On a control that has lost its name, until its rings are empty.
        self._is_nameless = False
        self._remote_flushes = RemoteFlushes(lambda: self.flush(Deadline(None)))
        self._sinks = SinkSet(self.drain, control, files, adapters, stall_s=stall_s, must_write=must_write)
        if not must_write:
            self.drain.start_upkeep(control.claim.inode() or 0)
        self._thread = threading.Thread(target=self._run, name="pbbackend-hub", daemon=True)
        self._thread.start()

    # On any thread.

    def is_own_thread(self) -> bool:
        return threading.current_thread() in [self._thread, *(each.thread for each in self._sinks.threads)]

    def flush(self, deadline: Deadline, *, sinks: bool = True) -> Flushed:
        """Without `sinks`, waits only until the files are written."""
        return self._await(self._request(closing=False), deadline, sinks=sinks)

    def finish(self, deadline: Deadline) -> Flushed:
        """Seals the rings, writes what they hold, and removes them. If time runs out, the thread goes on alone."""
        self._control.close()
        for sink_thread in self._sinks.threads:
            sink_thread.limit_wait(deadline.left_s / 2)
        result = self._await(self._request(closing=True), deadline, sinks=True)
        for sink_thread in self._sinks.threads:
            sink_thread.abandon()
        Deadline(max(deadline.left_s, 0.2)).join(self._thread)  # If only a sink held it up, it ends at once.
        if not result.timed_out:
            for sink_thread in self._sinks.threads:
                sink_thread.thread.join()
            self._remote_flushes.join()
        self._sinks.finish_compression(Deadline(deadline.left_s / 2))
        return Flushed(self.unwritten(with_waiting=True), result.timed_out)

    def finish_or_leave(self, deadline: Deadline) -> None:
        """For a process that is about to end. If a sink stays behind, the shared memory is left for recovery."""
        self._control.close()
        flushed = self.flush(deadline)
        if flushed.timed_out:
            warn(f"the process ends before its sinks have everything, so run `pbbackend recover`: {flushed.unwritten}")
        else:
            self.finish(deadline)

    def unwritten(self, *, with_waiting: bool) -> dict[str, int]:
        return self._sinks.unwritten(with_waiting=with_waiting)

    def notice(self, message: str) -> None:
        self._sinks.report(None, message)

    def _request(self, *, closing: bool) -> _Flush:
        # The hub may serve the request before it is in the list, so a second request wakes the hub again.
        flush = _Flush(self.drain.request(closing), closing)
        self._new_flushes.append(flush)
        self.drain.request(False)
        return flush

    def _await(self, flush: _Flush, deadline: Deadline, *, sinks: bool) -> Flushed:
        if not self._stopped:  # Otherwise nobody may be left to serve it.
            deadline.wait(flush.served.wait)
        done = (flush.served.is_set() or self._stopped) and self.failure is None and not self._has_unreadable
        if sinks:
            events = flush.sinks_done or self._sinks_closed  # The latter if the hub closed before it served the flush.
            for sink_thread, event in zip(self._sinks.threads, events, strict=False):
                done &= sink_thread.wait(event, deadline)
        return Flushed(self.unwritten(with_waiting=not done), timed_out=not done)

    # On the hub's thread.

    def _run(self) -> None:
        native.mark_hub_thread(0)
        try:
            while self._goes_on():
                self._step(0.0)
                if self._a_sink_is_at_work():
                    self._step_while_sinks_work()
        except BaseException as error:
            self.failure = format_exception(error)
        try:
            self._release()
        finally:
            self._sinks_closed = [sink_thread.request_close() for sink_thread in self._sinks.threads]
            self._stopped = True
            self._take_new_flushes()
            for flush in self._flushes:
                flush.served.set()
            self._remote_flushes.stop()
            self._sinks.warn_of_notices()

    def _goes_on(self) -> bool:
        return self.failure is None and not self._close_is_served

    def _a_sink_is_at_work(self) -> bool:
        return any(sink_thread.is_at_work() for sink_thread in self._sinks.threads)

    def _step_while_sinks_work(self) -> None:
        """Keeps reading the clock, so that a suspension of the process is not taken for a sink that hangs."""
        with watching():
            while self._goes_on() and self._a_sink_is_at_work():
                self._step(POLL_S)
                running_time()

    def _release(self) -> None:
        self._sinks.close_files()
        self.drain.unmap()
        if self._old_claim is not None:
            self._old_claim.close()
        if self.failure is None:
            self._control.remove()
            return
        self._control.close()
        self._control.claim.close()
        if not self._must_write:
            warn(f"the hub has stopped, and `pbbackend recover` saves its records: {self.failure}")

    def _take_new_flushes(self) -> None:
        while self._new_flushes:
            self._flushes.append(self._new_flushes.popleft())

    def _step(self, limit_s: float) -> None:
        served = self.drain.run(limit_s)
        self.failure = self._sinks.check_files()
        if self.failure is not None:
            return
        self._sinks.offer_batches()
        self._keep_name()
        if not self._must_write:
            self._remote_flushes.take_requests(self._control.native)
        self._take_new_flushes()
        due = [flush for flush in self._flushes if flush.request <= served]
        self._report_losses(at_flush=any(not flush.was_extended for flush in due), closing=any(f.closing for f in due))
        notices = self._sinks.notices
        had_notices = bool(notices)
        self._sinks.inject_notices()
        for flush in due:
            if notices or (had_notices and (flush.closing or not flush.was_extended)):
                flush.request, flush.was_extended = self.drain.request(False), True  # It covers the notices too.
            elif flush.closing:
                self._close_is_served = True
            else:
                self._flushes.remove(flush)
                flush.sinks_done = [sink_thread.request_flush() for sink_thread in self._sinks.threads]
                flush.served.set()
        if notices:
            self.failure = self.failure or self._sinks.check_files()
            self.drain.request(False)

    def _keep_name(self) -> None:
        """A removed segment cannot get its name back. So a new one takes the name, and the writers move to it."""
        if self._old_claim is not None and self.drain.has_left():
            self._report_losses(at_flush=True, closing=False)
            self.drain.move(self._control.native)
            self.drain.start_upkeep(self._control.claim.inode() or 0)
            self._old_claim.close()
            self._old_claim = None
        if not self.drain.name_is_gone():
            return
        removed = f"the hub's shared memory was removed from {shm.FOLDER}"
        try:
            self._old_claim = self._control.renew()
        except (Error, OSError) as error:
            if not self._is_nameless:
                self.notice(f"{removed}, and no process can join until it can be made again: {error}")
            self._is_nameless = True
            return
        if self._old_claim is not None:
            self._is_nameless = False
            self.drain.leave()
            self.notice(f"{removed}, and has been made again. Under systemd, set RemoveIPC=no in logind.conf")

    def _report_losses(self, *, at_flush: bool, closing: bool) -> None:
        with_drops = at_flush or self._drops_due.passed
        unreadable = None
        for pid, dropped, damaged, open_error in self.drain.losses(with_drops):
            if dropped:
                self._drops_due = Deadline(_DROP_REPORT_S)
                self.notice(f"dropped {dropped} records of process {pid}, whose ring was full")
            if damaged:
                self.damaged += damaged
                self.notice(f"the ring of process {pid} is damaged: records in {damaged} places are lost")
            if open_error:
                unreadable = f"cannot take the records of process {pid}: {os.strerror(open_error)}"
        if unreadable and closing:
            self.failure = unreadable
        elif unreadable and not self._has_unreadable:
            self.notice(unreadable)
        self._has_unreadable = unreadable is not None
