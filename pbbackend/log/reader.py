"""Reading a log's lines in order, across its rotated files, while a hub may be writing and rotating them."""

import contextlib
import fcntl
import itertools
import os
import stat
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pbbackend.log._files import CLAIMED_BYTE

_CHUNK_BYTES = 1 << 16
_POLL_S = 0.05
_FLOCK = struct.Struct("hhqqi4x")


def _is_claimed(file: BinaryIO) -> bool:
    """Whether a hub holds the file. Unlike a Claim, this needs no permission to write."""
    try:
        answer = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, CLAIMED_BYTE, 1, 0))
    except OSError:  # A file system without locks, on which no hub could have started.
        return False
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def is_being_written(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return _is_claimed(file)
    return False


class LogReader:
    """The file at `path` has number 0, and `path.N` has number N.

    A rotation renames from the oldest file down, so a file's number only ever rises and the files keep their order.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.missed_part = False  # A file was removed or shortened before the reader was done with it.

    def batches(self, *, follow: bool) -> Iterator[list[bytes]]:
        """Lines without their ends, oldest first. With `follow`, goes on for as long as a hub holds the log.

        Raises FileNotFoundError if there is no such log.
        """
        number, file = self._after(None, 0) or (0, self.path.open("rb", buffering=0))
        unfinished = bytearray()
        try:
            while True:
                # Both are checked before reading, so no line is written between the last read and leaving the file.
                is_live = _is_claimed(file)
                newer = self._after(os.fstat(file.fileno()), number)
                try:
                    yield from self._read(file, unfinished)
                    if unfinished and (newer or not is_live):
                        yield [bytes(unfinished)]
                        unfinished.clear()
                finally:
                    if newer:
                        file.close()
                        number, file = newer
                if not newer:
                    if not (follow and is_live):
                        return
                    time.sleep(_POLL_S)
        finally:
            file.close()

    def _read(self, file: BinaryIO, unfinished: bytearray) -> Iterator[list[bytes]]:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_size < file.tell():
            self.missed_part = True
            file.seek(status.st_size)
            unfinished.clear()
        while chunk := file.read(_CHUNK_BYTES):
            unfinished += chunk
            if b"\n" in chunk:
                *lines, unfinished[:] = bytes(unfinished).split(b"\n")
                yield lines

    def _numbered(self, number: int) -> Path:
        return self.path.with_name(f"{self.path.name}.{number}") if number else self.path

    def _status(self, number: int) -> os.stat_result | None:
        try:
            return self._numbered(number).stat()
        except FileNotFoundError:
            return None

    def _is_at(self, status: os.stat_result, number: int) -> bool:
        found = self._status(number)
        return found is not None and os.path.samestat(found, status)

    def _listed_top(self) -> int:
        prefix = f"{self.path.name}."
        with contextlib.suppress(PermissionError, FileNotFoundError):
            ends = [name.removeprefix(prefix) for name in os.listdir(self.path.parent) if name.startswith(prefix)]
            # Longer numbers are dates or the like, on somebody's copy.
            return max((int(end) for end in ends if end.isdecimal() and len(end) <= 6), default=0)
        return 0

    def _number_of(self, status: os.stat_result | None, at_least: int) -> tuple[int, bool]:
        """Where the file is now, and True; or the number above the oldest file, and False."""
        if status is not None and self._is_at(status, at_least):
            return at_least, True
        top = self._listed_top()
        for number in itertools.count(at_least if status else top):
            if status is not None and self._is_at(status, number):
                return number, True
            # A listing can miss a file that is being renamed, and a rotation under way leaves a gap of one.
            if number > top and self._status(number) is None and self._status(number + 1) is None:
                break
        return number, False

    def _after(self, status: os.stat_result | None, number: int) -> tuple[int, BinaryIO] | None:
        """Opens the file that follows this one, which was last seen at `number`. With no file, opens the oldest."""
        while True:
            number, is_there = self._number_of(status, number)
            # Of a removed file's neighbours, those last written before it have already been read.
            newer = self._open_below(number, since_ns=status.st_mtime_ns if status and not is_there else None)
            if newer is None:
                return None
            below, file, skipped = newer
            if status is not None and os.path.samestat(status, os.fstat(file.fileno())):
                file.close()  # Halfway through a rotation, the newest file has two names.
                return None
            # Checked from low numbers to high, the way that files move, so none is missed. If one moved, start again.
            if all(self._status(each) is None for each in reversed(skipped)) and (
                self._is_at(status, number) if status and is_there else self._number_of(None, 0)[0] <= number
            ):
                self.missed_part |= status is not None and not is_there
                return below, file
            file.close()

    def _open_below(self, number: int, *, since_ns: int | None) -> tuple[int, BinaryIO, list[int]] | None:
        """The nearest file with a lower number, and the numbers in between that had no file."""
        skipped = []
        for below in reversed(range(number)):
            try:
                file = self._numbered(below).open("rb", buffering=0)
            except FileNotFoundError:
                skipped.append(below)
                continue
            if since_ns is None or below == 0 or os.fstat(file.fileno()).st_mtime_ns >= since_ns:
                return below, file, skipped
            file.close()
        return None
