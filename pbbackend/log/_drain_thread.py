"""The hub's thread. It spends its time in the native drain, and comes out for what needs Python."""

import contextlib
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from pbbackend._core import native
from pbbackend._util.console import warn
from pbbackend._util.deadline import Deadline
from pbbackend._util.text import format_exception
from pbbackend.errors import BadValue
from pbbackend.log import _styles
from pbbackend.log._control import Control, Filter
from pbbackend.log._files import InUse, LogFile
from pbbackend.log._outputs import SinkAdapter
from pbbackend.log._raw_record import RawRecord
from pbbackend.log._record import Record
from pbbackend.log._results import Flushed
from pbbackend.log._sink_thread import SinkThread

_DROP_REPORT_S = 0.9  # Just under the period at which the drain returns to report drops.


@dataclass(eq=False)
class _File:
    log: LogFile
    output: int
    unwritten: int = 0
    is_failing: bool = False
    reported: set[object] = field(default_factory=set)

    @property
    def name(self) -> str:
        return str(self.log.path)

    @property
    def filter(self) -> Filter:
        return self.log.settings.filter


@dataclass(eq=False)
class _Flush:
    request: int
    closing: bool
    was_extended: bool = False
    served: threading.Event = field(default_factory=threading.Event)
    sinks_done: list[threading.Event] = field(default_factory=list)


def _encode_notice(record: Record) -> bytes:
    return native.encode_record(RawRecord.of(record, kind=native.KIND_NOTICE), "hub")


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
        self._notices: deque[Record] = deque()
        self._new_flushes: deque[_Flush] = deque()
        self._flushes: list[_Flush] = []
        self._has_unreadable = False
        self._drops_due = Deadline(0)
        self._sinks_closed: list[threading.Event] = []
        self._stopped = False
        try:
            self._files = [self._add_file(number, log) for number, log in enumerate(files)]
            outputs = [self._add_output(adapter.filter, adapter.line_format) for adapter in adapters]
        except ValueError as error:
            raise BadValue(str(error)) from None
        self._sink_threads = {
            output: SinkThread(adapter, stall_s=stall_s, report=self._report)
            for output, adapter in zip(outputs, adapters, strict=True)
        }
        self._thread = threading.Thread(target=self._run, name="pbbackend-hub", daemon=True)
        self._thread.start()

    def _add_output(self, filter: Filter, line_format: bytes, file_number: int = -1) -> int:
        return self.drain.add_output(filter.kinds, filter.min_level, line_format, file_number)

    def _add_file(self, number: int, log: LogFile) -> _File:
        output = self._add_output(log.settings.filter, log.settings.line_format, number)
        log.end_line()
        self.drain.set_file(output, log.fd, log.settings.max_bytes or 0)
        if log.settings.points_folder is not None:
            self.drain.set_folder(output, os.fsencode(log.settings.points_folder))
        return _File(log, output)

    # On any thread.

    def is_own_thread(self) -> bool:
        return threading.current_thread() in [
            self._thread,
            *(sink_thread.thread for sink_thread in self._sink_threads.values()),
        ]

    def flush(self, deadline: Deadline, *, sinks: bool = True) -> Flushed:
        """Without `sinks`, waits only until the files are written."""
        return self._await(self._request(closing=False), deadline, sinks=sinks)

    def finish(self, deadline: Deadline) -> Flushed:
        """Seals the rings, writes what they hold, and removes them. If time runs out, the thread goes on alone."""
        self._control.native.close()
        for sink_thread in self._sink_threads.values():
            sink_thread.limit_wait(deadline.left_s / 2)
        result = self._await(self._request(closing=True), deadline, sinks=True)
        for sink_thread in self._sink_threads.values():
            sink_thread.abandon()
        self._thread.join(max(deadline.left_s, 0.2))  # A hub held up only by a sink now gets through at once.
        if not result.timed_out:
            for sink_thread in self._sink_threads.values():
                sink_thread.thread.join()
        return Flushed(self.unwritten(with_waiting=True), result.timed_out)

    def unwritten(self, *, with_waiting: bool) -> dict[str, int]:
        counts = [(file.name, file.unwritten) for file in self._files]
        counts += [
            (sink_thread.name, sink_thread.unwritten(with_waiting=with_waiting))
            for sink_thread in self._sink_threads.values()
        ]
        totals: dict[str, int] = {}
        for name, count in counts:
            if count:
                totals[name] = totals.get(name, 0) + count
        return totals

    def _request(self, *, closing: bool) -> _Flush:
        # The hub may serve the request before it is in the list, so a second request wakes the hub again.
        flush = _Flush(self.drain.request(closing), closing)
        self._new_flushes.append(flush)
        self.drain.request(False)
        return flush

    def _await(self, flush: _Flush, deadline: Deadline, *, sinks: bool) -> Flushed:
        if not self._stopped:  # Otherwise nobody may be left to serve it.
            flush.served.wait(deadline.left_s)
        done = (flush.served.is_set() or self._stopped) and self.failure is None and not self._has_unreadable
        if sinks:
            events = flush.sinks_done or self._sinks_closed  # The latter if the hub closed before it served the flush.
            for sink_thread, event in zip(self._sink_threads.values(), events, strict=False):
                done &= sink_thread.wait(event, deadline)
        return Flushed(self.unwritten(with_waiting=not done), timed_out=not done)

    def notice(self, message: str) -> None:
        self._report(None, message)

    def _report(self, failed_sink: object, message: str, cause: BaseException | None = None) -> None:
        """Logs the message as a notice, or writes it to standard error if no other sink would show it."""
        sinks: list[_File | SinkThread] = [*self._files, *self._sink_threads.values()]
        working = [sink for sink in sinks if sink is not failed_sink and not sink.is_failing]
        if not any(sink.filter.takes(native.KIND_NOTICE) for sink in working):
            warn(message)
            return
        frame = sys._getframe(1)
        record = Record(
            frame.f_code.co_filename,
            frame.f_lineno,
            logging.WARNING if failed_sink is None else logging.ERROR,
            message,
            logger="pbbackend",
            function=frame.f_code.co_name,
            exception=format_exception(cause),
        )
        self._notices.append(record)
        self.drain.request(False)
        if self._stopped:
            self._warn_of_notices()

    def _warn_of_notices(self) -> None:
        """Writes the notices that came too late for the log to standard error."""
        with contextlib.suppress(IndexError):
            while True:
                warn(self._notices.popleft().message)

    # On the hub's thread.

    def _run(self) -> None:
        native.mark_hub_thread(0)
        try:
            while self.failure is None and not self._step():
                pass
        except BaseException as error:
            self.failure = format_exception(error)
        try:
            self._release()
        finally:
            self._sinks_closed = [sink_thread.request_close() for sink_thread in self._sink_threads.values()]
            self._stopped = True
            self._take_new_flushes()
            for flush in self._flushes:
                flush.served.set()
            self._warn_of_notices()

    def _release(self) -> None:
        for file in self._files:
            try:
                file.log.close()
            except OSError as error:  # A network file system may report a failed write only at close.
                warn(f"{file.name} may miss its last records: {error.strerror}")
        self.drain.unmap()
        if self.failure is None:
            self._control.remove()
            return
        self._control.native.close()
        self._control.claim.close()
        if not self._must_write:
            warn(f"the hub has stopped, and `pbbackend recover` saves its records: {self.failure}")

    def _take_new_flushes(self) -> None:
        while self._new_flushes:
            self._flushes.append(self._new_flushes.popleft())

    def _step(self) -> bool:
        """Returns whether the close has been served."""
        served = self.drain.run()
        for file in self._files:
            self._check_file(file)
        if self.failure is not None:
            return False
        for output, sink_thread in self._sink_threads.items():
            batch, count = self.drain.take(output)
            if batch:
                sink_thread.offer(batch, count)
        self._take_new_flushes()
        due = [flush for flush in self._flushes if flush.request <= served]
        self._report_losses(at_flush=any(not flush.was_extended for flush in due), closing=any(f.closing for f in due))
        had_notices = bool(self._notices)
        while self._notices and self.drain.inject(_encode_notice(self._notices[0])):
            self._notices.popleft()
        is_closed = False
        for flush in due:
            if self._notices or (had_notices and (flush.closing or not flush.was_extended)):
                flush.request, flush.was_extended = self.drain.request(False), True  # It covers the notices too.
            elif flush.closing:
                is_closed = True
            else:
                self._flushes.remove(flush)
                flush.sinks_done = [sink_thread.request_flush() for sink_thread in self._sink_threads.values()]
                flush.served.set()
        if self._notices:
            for file in self._files:
                self._check_file(file)
            self.drain.request(False)
        return is_closed

    def _check_file(self, file: _File) -> None:
        error, file.unwritten, must_rotate = self.drain.status(file.output)
        file.is_failing = bool(error)
        if error and self._must_write:
            self.failure = f"cannot write {file.name}: {os.strerror(error)}"
        elif error and error not in file.reported:
            file.reported.add(error)
            self._report(file, f"{file.name} failed, and misses records until it works again: {os.strerror(error)}")
        if not must_rotate or self.failure is not None:
            return
        max_bytes = file.log.settings.max_bytes or 0
        try:
            file.log.rotate()
        except (OSError, InUse) as problem:
            max_bytes += os.fstat(file.log.fd).st_size  # Grow, and try again later.
            if "rotation" not in file.reported:
                file.reported.add("rotation")
                self._report(None, f"{file.name} cannot be rotated, and grows past its limit: {problem}")
        self.drain.set_file(file.output, file.log.fd, max_bytes)

    def _report_losses(self, *, at_flush: bool, closing: bool) -> None:
        with_drops = at_flush or self._drops_due.passed
        unreadable = None
        for pid, dropped, damaged, open_error in self.drain.losses(with_drops):
            if dropped:
                self._drops_due = Deadline(_DROP_REPORT_S)
                self._report(None, f"dropped {dropped} records of process {pid}, whose ring was full")
            if damaged:
                self.damaged += damaged
                self._report(None, f"the ring of process {pid} is damaged: records in {damaged} places are lost")
            if open_error:
                unreadable = f"cannot take the records of process {pid}: {os.strerror(open_error)}"
        if unreadable and closing:
            self.failure = unreadable
        elif unreadable and not self._has_unreadable:
            self._report(None, unreadable)
        self._has_unreadable = unreadable is not None
