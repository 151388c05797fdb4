"""What Python does for a file that the native drain writes: it rotates it, reopens it, and reports its failures."""

import errno
import os
import time
from collections.abc import Callable

from pbbackend._core import native
from pbbackend.log._claimed_file import InUse
from pbbackend.log._files import LogFile
from pbbackend.log._periods import Calendar

Report = Callable[[object, str], None]  # The sink that failed, if any, and the message.

_RENAMING_WAIT_S = 2.0  # For a compression's two renames, which take longer only in a stopped process.
_LATEST_NS = (1 << 63) - 1


class FileOutput:
    """Only the hub's thread may call its methods."""

    def __init__(
        self, drain: native.Drain, number: int, log: LogFile, preamble: bytes, time_zone: bytes, report: Report
    ) -> None:
        settings = log.settings
        self.log = log
        self.name = str(log.path)
        self.filter = settings.filter
        self.unwritten = 0
        self.error = 0  # The errno of the last write.
        self.on_rotation: Callable[[], None] = lambda: None
        self._renaming_wait_s = _RENAMING_WAIT_S
        self._calendar = settings.period and Calendar(settings.period, time_zone)
        self._drain = drain
        self._report = report
        self._reported: set[object] = set()
        self._max_bytes = settings.max_bytes or 0
        self._output = drain.add_output(
            self.filter.kinds, self.filter.min_level, preamble + settings.line_format, number
        )
        drain.set_file(self._output, log.fd, self._max_bytes)
        drain.set_path(self._output, os.fsencode(log.path))
        if settings.period is not None:  # The first record then asks for its period.
            drain.set_period(self._output, 0, 0, 0)
        if settings.points_folder is not None:
            drain.set_folder(self._output, os.fsencode(settings.points_folder))

    @property
    def is_failing(self) -> bool:
        return bool(self.error)

    def check(self, *, must_write: bool) -> tuple[bytes, int]:
        """Does what the drain waits for. Returns the lines that the file has refused, and how many records they are."""
        unwritten_before = self.unwritten
        self.error, self.unwritten, must_rotate, must_reopen, waiting_ns, refused = self._drain.status(self._output)
        if self.error and must_write:
            return b"", 0
        if self.error:
            reason = os.strerror(self.error)
            self._report_once(self.error, self, f"failed, and misses records until it works again: {reason}")
        if must_rotate or must_reopen or waiting_ns is not None:
            has_partner = self._drain.begin_turn()
            try:
                is_lost = not self.log.is_open() or self.log.is_moved()
                is_replaced = self._reopen(has_partner) if is_lost else must_rotate and self._rotate()
                if is_replaced:
                    self._drain.set_file(self._output, self.log.fd, self._max_bytes)
                elif must_rotate and self.log.is_open():  # Grow, and try again later.
                    self._drain.set_file(self._output, self.log.fd, self._max_bytes + self.log.size_bytes)
                if waiting_ns is not None:
                    self._enter_period(waiting_ns)
            finally:
                self._drain.end_turn()
        return refused, self.unwritten - unwritten_before

    def rotate_if_earlier(self) -> None:
        """For a hub that starts, in its turn."""
        calendar = self._calendar
        end_ns = None if calendar is None else self._file_end_ns(calendar)
        if end_ns is not None and end_ns <= time.time_ns() and self._rotate():
            self._drain.set_file(self._output, self.log.fd, self._max_bytes)

    def _enter_period(self, time_ns: int) -> None:
        """Makes the file ready for a record of this time."""
        if (calendar := self._calendar) is None:
            return
        now_ns = time.time_ns()
        end_ns, clock_end_ns = calendar.end_ns(time_ns), calendar.end_ns(now_ns)
        if (file_end_ns := self._file_end_ns(calendar)) is not None:
            # A late record joins the current file, unless a wrong clock has put that file in the future.
            if end_ns <= file_end_ns <= max(end_ns, clock_end_ns):
                end_ns = file_end_ns
            elif not self.log.is_moved() and self._rotate():
                self._drain.set_file(self._output, self.log.fd, self._max_bytes)
        self._drain.set_period(self._output, min(end_ns, _LATEST_NS), now_ns, min(clock_end_ns, _LATEST_NS))

    def _file_end_ns(self, calendar: Calendar) -> int | None:
        """When the period of the file's records ends. The drain keeps the newest one's time as the file's own."""
        status = os.fstat(self.log.fd) if self.log.is_open() else None
        return calendar.end_ns(min(status.st_mtime_ns, _LATEST_NS)) if status and status.st_size else None

    def _rotate(self) -> bool:
        try:
            self.log.rotate(timeout_s=self._renaming_wait_s)
        except (OSError, InUse) as problem:
            if isinstance(problem, InUse):
                self._renaming_wait_s = 0
            self._report_once("rotation", None, f"cannot be rotated, and grows past its limit: {problem}")
            return False
        self._renaming_wait_s = _RENAMING_WAIT_S
        self.on_rotation()
        return True

    def _reopen(self, has_partner: bool) -> bool:
        is_closed = not self.log.is_open()
        is_deleted = not is_closed and not os.fstat(self.log.fd).st_nlink
        try:
            self.log.reopen(may_share=has_partner)
        except (OSError, InUse) as problem:
            if is_closed:  # Each write then fails with EBADF.
                self._report_once(errno.EBADF, self, f"was closed by the program, and cannot be opened: {problem}")
            elif is_deleted:  # Each write then fails with ENOENT.
                self._report_once(
                    errno.ENOENT, self, f"was deleted, and misses records until it can be made: {problem}"
                )
            else:
                self._report_once("moved", None, f"was moved, and is written there until it can be made: {problem}")
            return False
        self._reported -= {errno.ENOENT, errno.EBADF, "moved"}
        self.error = 0
        self.log.end_line()
        is_partners_doing = has_partner and (self.log.is_shared() or self.log.size_bytes > 0)
        if is_closed:
            self._report(None, f"{self.name} was closed by the program, and has been opened anew")
        elif not is_partners_doing:
            self._report(None, f"{self.name} was {'deleted' if is_deleted else 'moved'}, and has been opened anew")
        return True

    def _report_once(self, kind: object, failed_sink: object, what: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            self._report(failed_sink, f"{self.name} {what}")
