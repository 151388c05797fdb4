"""Finding the file before or after another, while a hub may be rotating and compressing them.

The file at `path` has number 0, and `path.N` or `path.N.gz` has number N. A rotation renames from the oldest file down,
so a file's number only ever rises and the files keep their order. The numbers may have wide gaps, which are crossed by
listing the folder. Names are always tried in the order in which a file gets them, so that none slips past.
"""

import contextlib
import os
from pathlib import Path

from pbbackend.log._log_part import LogPart
from pbbackend.log._rotated_files import ENDINGS, listed_numbers, numbered


class PartOrder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.lost_place = False  # A file was removed while it was open, and those next to it may be gone too.

    def after(self, part: LogPart | None) -> LogPart | None:
        """Opens the file that follows this one. With no file, opens the oldest."""
        while True:
            number, is_there = self._number_of(part)
            # Of a removed file's neighbours, those last written before it have already been read.
            since_ns = part.status().st_mtime_ns if part and not is_there else None
            newer, skipped = self._open_below(number, since_ns=since_ns)
            if newer is None:
                return None
            if part is not None and os.path.samestat(part.status(), newer.status()):
                newer.close()  # Halfway through a rotation, the newest file has two names.
                return None
            # If a file has moved meanwhile, start again.
            if not any(map(self._exists, reversed(skipped))) and (
                self._is_at(part, number) if part and is_there else self._number_of(None)[0] <= number
            ):
                self.lost_place |= part is not None and not is_there
                return newer
            newer.close()

    def before(self, part: LogPart | None) -> LogPart | None:
        """Opens the file that precedes this one. With no file, opens the newest."""
        if part is None:
            return self._open_from(0)
        while True:
            number, is_there = self._number_of(part)
            if not is_there:
                self.lost_place = True
                return None
            older = self._open_from(number + 1)
            if older is not None and os.path.samestat(part.status(), older.status()):
                part.number = older.number
            elif number == 0 and self._is_at(part, 1):
                part.number = 1
            elif self._is_at(part, number):
                return older
            if older is not None:
                older.close()

    def _names(self, number: int) -> list[str]:
        return [numbered(self._path, number, ending) for ending in ENDINGS] if number else [str(self._path)]

    def _exists(self, number: int) -> bool:
        return any(map(os.path.exists, self._names(number)))

    def _is_at(self, part: LogPart, number: int) -> bool:
        for name in self._names(number):
            with contextlib.suppress(FileNotFoundError):
                if part.is_named(name):
                    return True
        return False

    def _open(self, number: int) -> LogPart | None:
        for name in self._names(number):
            with contextlib.suppress(FileNotFoundError):
                return LogPart(name, number)
        return None

    def _above(self, number: int) -> int | None:
        """The next number to look at, on the way up. None if there is no file from this number on."""
        # A listing can miss a file that is being renamed, and a rotation under way leaves a gap of one.
        if number == 0 or self._exists(number) or self._exists(number + 1):
            return number + 1
        higher = sorted(each for each in listed_numbers(self._path) if each >= number)
        return next(filter(self._exists, higher), None)

    def _number_of(self, part: LogPart | None) -> tuple[int, bool]:
        """Where the file is now, and True; or the number above the oldest file, and False."""
        number = part.number if part else max(listed_numbers(self._path), default=0)
        while part is None or not self._is_at(part, number):
            if (above := self._above(number)) is None:
                return number, False
            number = above
        if part is not None:
            part.number = number
        return number, True

    def _open_from(self, number: int) -> LogPart | None:
        while (part := self._open(number)) is None and (above := self._above(number)) is not None:
            number = above
        return part

    def _open_below(self, number: int, *, since_ns: int | None) -> tuple[LogPart | None, list[int]]:
        """The nearest file with a lower number, and the numbers on the way that were found to have no file."""
        skipped: list[int] = []
        below, misses = number, 0
        while (below := below - 1) >= 0:
            if (part := self._open(below)) is None:
                skipped.append(below)
                if (misses := misses + 1) > 2:  # Go on a little above the next listed file, which may be moving up.
                    listed = max((each for each in listed_numbers(self._path) if each < below), default=0)
                    below, misses = min(below, listed + 3), 0
            elif since_ns is None or below == 0 or part.status().st_mtime_ns >= since_ns:
                return part, skipped
            else:
                part.close()
        return None, skipped
