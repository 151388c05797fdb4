"""Bringing one receiver up to date with a metrics file. A running hub and `pbbackend replay` both use this."""

import time
from collections.abc import Callable
from pathlib import Path

from pbbackend._util.addresses import hide_in_text
from pbbackend._util.text import safely
from pbbackend.errors import Error
from pbbackend.tracking import reader
from pbbackend.tracking._cursor import Cursor
from pbbackend.tracking._lines import END_STATES, SUFFIXES, Point, RunState
from pbbackend.tracking._names import UniqueNames
from pbbackend.tracking._receiver import Receiver, Session, SessionContext, apart_by_type


class Abandoned(BaseException):
    """Ends a delivery that the hub has stopped waiting for. Not an Exception, so that no tracker's code catches it."""


def describe(error: BaseException) -> str:
    text = hide_in_text(safely(str, error)).strip().partition("\n")[0][:400]
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"


class Delivery:
    """One thread sends and closes. Any thread may call `has_timed_out` and `abandon`.

    `replayed` is None in a hub. In a replay it is the run's state, which counts unless the file has an end line.
    """

    def __init__(
        self, path: Path, receiver: Receiver, report: Callable[[str], None], *, replayed: RunState | None
    ) -> None:
        self.sent = 0
        self._replayed = replayed
        self._path = path
        self._receiver = receiver
        self._report = report
        self._reported: set[str] = set()
        self._rejected_tags: set[str] = set()
        self._rejected = 0  # Of the batch that is being sent.
        self._request_began_at: float | None = None
        self._is_abandoned = False
        self._cursor: Cursor | None = None
        self._session: Session | None = None
        self._is_connected = False
        self._rewind()

    def _rewind(self) -> None:
        self._reader = reader.Reader(self._path, self._report_once)
        self._names = UniqueNames()
        self._points_read = 0
        self._unsent: list[Point] = []

    def has_timed_out(self) -> bool:
        began_at = self._request_began_at
        return began_at is not None and time.monotonic() - began_at > self._receiver._timeout_s

    def abandon(self) -> None:
        """Frees the cursor for a replay. A request that is under way may still arrive, but no other is made."""
        self._is_abandoned = True
        if (session := self._session) is not None:
            session.interrupt()
        if (cursor := self._cursor) is not None:
            cursor.close()

    def _raise_if_abandoned(self) -> None:
        if self._is_abandoned:
            raise Abandoned

    def _start_timeout(self) -> None:
        self._raise_if_abandoned()
        self._request_began_at = time.monotonic()

    def _stop_timeout(self) -> None:
        self._request_began_at = None
        self._raise_if_abandoned()

    def _report_once(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            self._report(message)

    def _report_rejected(self, tag: str, error: Exception) -> None:
        self._rejected += 1
        if tag not in self._rejected_tags:
            self._rejected_tags.add(tag)
            self._report(f"{self._receiver!r} skips a point of {tag!r}, which stays in {self._path}: {describe(error)}")

    def send_batch(self) -> bool:
        """Sends the next batch. False if there is none. After an exception it may be called again."""
        try:
            self._start_timeout()
            return self._send_batch()
        finally:
            self._stop_timeout()  # Also replaces the error of an interrupted request with Abandoned.

    def _send_batch(self) -> bool:
        if self._reader.has_shrunk():
            self.close(is_complete=False)
            self._rewind()
        if self._session is None:
            if (identity := reader.identity(self._path)) is None:
                return False
            self._session, self._is_connected = self._receiver._session(self._context(identity)), False
        if self._cursor is None:
            self._cursor = Cursor(self._session.cursor_path())
        if not self._is_connected:
            self._session.connect(self._cursor)
            self._is_connected = True
        if not self._unsent:
            if (points := self._reader.read()) is None:
                if self._replayed is None and self._reader.state is RunState.RUNNING:
                    self._session.mark_running()
                return False
            points = list(map(self._named, points))  # Those that were delivered too, since they have taken names.
            self._unsent = points[max(self._cursor.delivered - self._points_read, 0) :]
            self._points_read += len(points)
        if self._unsent:
            points, self._rejected = [point for point in self._unsent if self._can_take(point)], 0
            self._session.send(points)
            self._start_timeout()  # Once abandoned, the cursor may belong to a replay and must not be saved.
            self.sent += len(points) - self._rejected
            self._cursor.delivered, self._unsent = self._points_read, []
            self._cursor.save()
        return True

    def _context(self, identity: str) -> SessionContext:
        return SessionContext(
            path=self._path,
            identity=identity,
            before_request=self._start_timeout,
            before_local_work=self._stop_timeout,
            report_once=self._report_once,
            report_rejected=self._report_rejected,
        )

    def _named(self, point: Point) -> Point:
        return apart_by_type(point, self._names) if point.type in self._receiver._types_sharing_names else point

    def _can_take(self, point: Point) -> bool:
        if point.type not in self._receiver._types:
            self._report_once(f"{self._receiver!r} does not support the type {point.type}: it stays in {self._path}")
            return False
        if point.type in SUFFIXES and not point.value.is_file():
            self._report_once(f"{self._receiver!r} skips the points whose files are missing from {point.value.parent}")
            return False
        return True

    def _final_state(self) -> RunState:
        recorded = self._reader.state
        return recorded if recorded in END_STATES else self._replayed or RunState.FINISHED

    def close(self, *, is_complete: bool) -> None:
        try:
            if self._session is not None:  # It stays set meanwhile, so that `abandon` can interrupt its last requests.
                self._session.close(self._final_state() if is_complete else None)
        finally:
            cursor, self._cursor, self._session = self._cursor, None, None
            if cursor is not None:
                cursor.close()
            self._stop_timeout()
