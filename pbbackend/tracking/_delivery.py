"""Bringing one receiver up to date with a metrics file. A running hub and `pbbackend replay` both use this."""

import time
from collections.abc import Callable
from pathlib import Path

from pbbackend.tracking import reader
from pbbackend.tracking._cursor import Cursor
from pbbackend.tracking._lines import SUFFIXES, Point
from pbbackend.tracking._receiver import Receiver, Session, SessionContext


class Abandoned(BaseException):
    """Ends a delivery that the hub has stopped waiting for. Not an Exception, so that no tracker's code catches it."""


class Delivery:
    """One thread sends and closes. Any thread may call `has_timed_out` and `abandon`."""

    def __init__(self, path: Path, receiver: Receiver, report: Callable[[str], None]) -> None:
        self.sent = 0
        self._path = path
        self._receiver = receiver
        self._report = report
        self._reported: set[str] = set()
        self._request_began_at: float | None = None
        self._is_abandoned = False
        self._cursor: Cursor | None = None
        self._session: Session | None = None
        self._is_connected = False
        self._rewind()

    def _rewind(self) -> None:
        self._reader = reader.Reader(self._path, self._report_once)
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
            self._open()
        if self._session is None or self._cursor is None:
            return False
        if not self._is_connected:
            self._session.connect()
            self._is_connected = True
        if not self._unsent:
            if (points := self._reader.read()) is None:
                return False
            self._unsent = points[max(self._cursor.delivered - self._points_read, 0) :]
            self._points_read += len(points)
        if self._unsent:
            points = [point for point in self._unsent if self._can_take(point)]
            self._session.send(points)
            self._start_timeout()  # Once abandoned, the cursor may belong to a replay and must not be saved.
            self.sent += len(points)
            self._cursor.delivered, self._unsent = self._points_read, []
            self._cursor.save()
        return True

    def _open(self) -> None:
        """Does nothing while the file has no line."""
        if (identity := reader.identity(self._path)) is None:
            return
        if self._cursor is None:
            self._cursor = Cursor(self._receiver._cursor_path(self._path, identity))
        context = SessionContext(
            path=self._path,
            identity=identity,
            cursor=self._cursor,
            before_request=self._start_timeout,
            before_local_work=self._stop_timeout,
            report_once=self._report_once,
        )
        self._session, self._is_connected = self._receiver._session(context), False

    def _can_take(self, point: Point) -> bool:
        if point.type not in self._receiver._types:
            self._report_once(f"{self._receiver!r} does not support the type {point.type}: it stays in {self._path}")
            return False
        if point.type in SUFFIXES and not point.value.is_file():
            self._report_once(f"{self._receiver!r} skips the points whose files are missing from {point.value.parent}")
            return False
        return True

    def close(self, *, is_complete: bool) -> None:
        try:
            if self._session is not None:  # It stays set meanwhile, so that `abandon` can interrupt its last requests.
                self._session.close(is_complete=is_complete)
        finally:
            cursor, self._cursor, self._session = self._cursor, None, None
            if cursor is not None:
                cursor.close()
            self._stop_timeout()
