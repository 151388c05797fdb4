"""Bringing one receiver up to date with a metrics file. A running hub and `pbbackend replay` both use this."""

import time
from collections.abc import Callable
from pathlib import Path

from pbbackend.tracking import reader
from pbbackend.tracking._cursor import Cursor
from pbbackend.tracking._lines import SUFFIXES, Point
from pbbackend.tracking._receiver import Job, Receiver, Session


class Abandoned(BaseException):
    """Ends a delivery that nobody waits for any more. No tracker's `except Exception` swallows it."""


class Delivery:
    """One thread works; any may call `is_silent` and `abandon`."""

    def __init__(self, path: Path, receiver: Receiver, report: Callable[[str], None]) -> None:
        self.sent = 0
        self._path = path
        self._receiver = receiver
        self._report = report
        self._reported: set[str] = set()
        self._busy_since: float | None = None
        self._is_abandoned = False
        self._cursor: Cursor | None = None
        self._session: Session | None = None
        self._rewind()

    def _rewind(self) -> None:
        self._reader = reader.Reader(self._path, self._report_once)
        self._read = 0
        self._unsent: list[Point] = []

    def is_silent(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > self._receiver._timeout_s

    def abandon(self) -> None:
        """Frees the cursor for a replay. A request that is under way may still arrive, but no other is made."""
        self._is_abandoned = True
        if (cursor := self._cursor) is not None:
            cursor.close()

    def _progress(self) -> None:
        if self._is_abandoned:
            raise Abandoned
        self._busy_since = time.monotonic()

    def _report_once(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            self._report(message)

    def step(self) -> bool:
        """Sends the next batch. False if there is none. After an exception it may be called again."""
        try:
            self._progress()
            return self._step()
        finally:
            self._busy_since = None

    def _step(self) -> bool:
        if self._reader.has_shrunk():
            self.close(is_complete=False)
            self._rewind()
        if self._session is None:
            self._open()
        if self._session is None or self._cursor is None:
            return False
        if not self._unsent:
            if (points := self._reader.read()) is None:
                return False
            self._unsent = points[max(self._cursor.delivered - self._read, 0) :]
            self._read += len(points)
        if self._unsent:
            points = [point for point in self._unsent if self._can_take(point)]
            self._session.send(points)
            self._progress()
            self.sent += len(points)
            self._cursor.delivered, self._unsent = self._read, []
            self._cursor.save()
        return True

    def _open(self) -> None:
        if (identity := reader.identity(self._path)) is None:
            return
        if self._cursor is None:
            self._cursor = Cursor(self._receiver._cursor_path(self._path, identity))
        job = Job(
            path=self._path,
            identity=identity,
            cursor=self._cursor,
            progress=self._progress,
            report_once=self._report_once,
        )
        self._session = self._receiver._open(job)

    def _can_take(self, point: Point) -> bool:
        if point.type not in self._receiver._types:
            self._report_once(f"{self._receiver!r} does not support the type {point.type}: it stays in {self._path}")
            return False
        if point.type in SUFFIXES and not point.value.is_file():
            self._report_once(f"{self._receiver!r} skips the points whose files are missing from {point.value.parent}")
            return False
        return True

    def close(self, *, is_complete: bool) -> None:
        session, self._session = self._session, None
        try:
            if session is not None:
                session.close(is_complete=is_complete)
        finally:
            cursor, self._cursor, self._busy_since = self._cursor, None, None
            if cursor is not None:
                cursor.close()
