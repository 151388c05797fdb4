"""Reading a log's lines in order, across its rotated files, while a hub may be writing and rotating them."""

import contextlib
import fcntl
import os
import stat
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pbbackend.log._files import CLAIMED_BYTES
from pbbackend.log._rotated_files import listed_numbers, numbered

_CHUNK_BYTES = 1 << 16
_POLL_S = 0.05
_FLOCK = struct.Struct("hhqqi4x")


def _is_claimed(file: BinaryIO) -> bool:
    """Whether a hub holds the file. Unlike a Claim, this needs no permission to write."""
    question = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, CLAIMED_BYTES.start, len(CLAIMED_BYTES), 0)
    try:
        answer = fcntl.fcntl(file, fcntl.F_OFD_GETLK, question)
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
    The numbers may have wide gaps, which are crossed by listing the folder.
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

    def _status(self, number: int) -> os.stat_result | None:
        try:
            return numbered(self.path, number).stat()
        except FileNotFoundError:
            return None

    def _is_at(self, status: os.stat_result, number: int) -> bool:
        found = self._status(number)
        return found is not None and os.path.samestat(found, status)

    def _number_of(self, status: os.stat_result | None, at_least: int) -> tuple[int, bool]:
        """Where the file is now, and True; or the number above the oldest file, and False."""
        if status is not None and self._is_at(status, at_least):
            return at_least, True
        number = at_least if status else max(listed_numbers(self.path), default=0)
        while status is None or not self._is_at(status, number):
            # A listing can miss a file that is being renamed, and a rotation under way leaves a gap of one.
            if number == 0 or self._status(number) is not None or self._status(number + 1) is not None:
                number += 1
            elif higher := [each for each in listed_numbers(self.path) if each >= number and self._status(each)]:
                number = min(higher)
            else:
                return number, False
        return number, True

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
        """The nearest file with a lower number, and the numbers on the way that were found to have no file."""
        skipped: list[int] = []
        below, misses = number, 0
        while (below := below - 1) >= 0:
            try:
                file = numbered(self.path, below).open("rb", buffering=0)
            except FileNotFoundError:
                skipped.append(below)
                if (misses := misses + 1) > 2:  # Go on a little above the next listed file, which may be moving up.
                    listed = max((each for each in listed_numbers(self.path) if each < below), default=0)
                    below, misses = min(below, listed + 3), 0
                continue
            if since_ns is None or below == 0 or os.fstat(file.fileno()).st_mtime_ns >= since_ns:
                return below, file, skipped
            file.close()
        return None
