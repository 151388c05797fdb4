"""All the sinks of a running hub: handing them what the native drain has made, and reporting those that fail."""

import contextlib
import logging
import os
import sys
from collections import Counter, deque
from collections.abc import Sequence

from pbbackend._core import native
from pbbackend._util.deadline import Deadline
from pbbackend._util.text import format_exception
from pbbackend.errors import BadValue
from pbbackend.log import _styles
from pbbackend.log._compression import Compressor
from pbbackend.log._control import Control
from pbbackend.log._file_output import FileOutput
from pbbackend.log._files import LogFile
from pbbackend.log._line_format import preamble
from pbbackend.log._outputs import SinkAdapter
from pbbackend.log._raw_record import RawRecord
from pbbackend.log._record import Record
from pbbackend.log._redaction import Redactor
from pbbackend.log._sink_thread import SinkThread
from pbbackend.log._stderr import StderrAdapter, warn


class SinkSet:
    """With `must_write`, it is for a recovery: a file's failure is left to the caller, and there is no journal."""

    def __init__(
        self,
        drain: native.Drain,
        control: Control,
        files: Sequence[LogFile],
        adapters: Sequence[SinkAdapter],
        *,
        stall_s: float,
        must_write: bool,
    ) -> None:
        self.notices: deque[Record] = deque()  # Not yet in the log.
        self._drain = drain
        self._control = control
        self._redactor = Redactor(control.manifest.redact) if control.manifest.redact else None
        self._stall_s = stall_s
        self._must_write = must_write
        self._is_closed = False
        self._offered_pos = 0  # The journal's records before it have been offered to the threads.
        self._stderr: SinkThread | None = None
        manifest = control.manifest
        zone = manifest.time_zone if must_write else b""
        start = preamble(hub_fields=manifest.fields, time_zone=zone)
        try:
            self.files = [FileOutput(drain, number, log, start, zone, self.report) for number, log in enumerate(files)]
            self._outputs = [
                drain.add_output(
                    each.filter.kinds, each.filter.min_level, start + each.line_format, -1, each.skipped_flags
                )
                for each in adapters
            ]
        except ValueError as error:
            raise BadValue(str(error)) from None
        if (journal := control.manifest.journal) is not None and not must_write:
            drain.add_journal(journal.kinds, journal.min_level, start + _styles.TEXT, control.journal_offset)
        self._mend_files()
        self.threads = [self._start_thread(adapter) for adapter in adapters]  # `_stderr` may be added at the end.
        self._compressors: list[Compressor] = []
        if not must_write:  # Rotated files are safe as they are, so a recovery leaves them to the next hub.
            self._rotate_earlier_files()
            self._compressors = [self._start_compressor(file) for file in self.files if file.log.settings.compress]

    def _mend_files(self) -> None:
        self._drain.begin_turn()
        try:
            self._drain.undo_uncommitted()
            for file in self.files:
                file.log.end_line()
        finally:
            self._drain.end_turn()

    def _rotate_earlier_files(self) -> None:
        self._drain.begin_turn()
        try:
            for file in self.files:
                file.rotate_if_earlier()
        finally:
            self._drain.end_turn()

    def _start_compressor(self, file: FileOutput) -> Compressor:
        compressor = Compressor(file.log.path, file.log.rotated.to_compress, lambda text: self.report(None, text))
        file.on_rotation = compressor.wake
        return compressor

    def _start_thread(self, adapter: SinkAdapter) -> SinkThread:
        return SinkThread(adapter, stall_s=self._stall_s, report=self.report, on_batch_done=self._release_journal)

    # On any thread.

    def unwritten(self, *, with_waiting: bool) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for file in self.files:
            totals[file.name] += file.unwritten
        for thread in self.threads:
            totals[thread.name] += thread.unwritten(with_waiting=with_waiting)
        return {name: count for name, count in totals.items() if count}

    def report(self, failed_sink: object, message: str, cause: BaseException | None = None) -> None:
        """Logs the message as a notice, or writes it to standard error if no other sink would show it."""
        if not any(sink.filter.takes(native.KIND_NOTICE) for sink in self._working() if sink is not failed_sink):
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
        self.notices.append(record)
        self._drain.request(False)
        if self._is_closed:
            self.warn_of_notices()

    def finish_compression(self, deadline: Deadline) -> None:
        for compressor in self._compressors:
            compressor.close(deadline)

    def warn_of_notices(self) -> None:
        """For a hub that has stopped: writes the notices that came too late, and all later ones, to standard error."""
        self._is_closed = True
        with contextlib.suppress(IndexError):
            while True:
                warn(self.notices.popleft().message)

    def _working(self) -> list[FileOutput | SinkThread]:
        sinks: list[FileOutput | SinkThread] = [*self.files, *self.threads]
        return [sink for sink in sinks if not sink.is_failing]

    def _release_journal(self) -> None:
        pos = self._offered_pos  # Read first: a batch that is offered after this starts no earlier.
        for thread in self.threads:
            pos = thread.oldest_journal_pos(at_most=pos)
        self._control.native.release_journal(pos)

    # On the hub's thread.

    def check_files(self) -> str | None:
        """Returns why a recovery cannot go on, if it cannot."""
        refusals = [(file, *file.check(must_write=self._must_write)) for file in self.files]
        shown: list[FileOutput] = []
        for file, lines, count in refusals:
            if self._must_write and file.error:
                return f"cannot write {file.name}: {os.strerror(file.error)}"
            if lines and file.filter.takes(native.KIND_LOG):
                others = [sink for sink in self._working() if sink is not file] + shown
                if not any(other.filter.covers(file.filter) for other in others):
                    shown.append(file)
                    self._offer_to_stderr(lines, count)
        return None

    def _offer_to_stderr(self, lines: bytes, count: int) -> None:
        if self._stderr is None:
            try:
                self._stderr = self._start_thread(StderrAdapter())
            except RuntimeError:  # No thread can be started. The records have been counted and reported.
                return
            self.threads.append(self._stderr)
        self._stderr.offer(lines, count, self._offered_pos)

    def offer_batches(self) -> None:
        for output, thread in zip(self._outputs, self.threads, strict=False):
            batch, count = self._drain.take(output)
            if batch:
                thread.offer(batch, count, self._offered_pos)
        if self._outputs:
            self._offered_pos = self._control.native.journal_span()[1]
            self._release_journal()

    def inject_notices(self) -> None:
        """Leaves those that must wait for a rotation."""
        while self.notices:
            notice = RawRecord.of(self.notices[0], kind=native.KIND_NOTICE).redacted(self._redactor)
            if not self._drain.inject(native.encode_record(notice, "hub")):
                return
            self.notices.popleft()

    def close_files(self) -> None:
        for file in self.files:
            try:
                file.log.close()
            except OSError as error:  # A network file system may report a failed write only at close.
                warn(f"{file.name} may miss its last records: {error.strerror}")
