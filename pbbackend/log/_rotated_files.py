"""The names of a log's rotated files: `path.N` or `path.N.gz`, where a higher number is always an older file."""

import contextlib
import os
import re
import time
from collections import deque
from pathlib import Path

from pbbackend._util.deadline import Deadline
from pbbackend.log._claimed_file import ClaimedFile, InUse

# With no limit on how many are kept, renaming them all at each rotation would take ever longer. So only this many of
# the newest are renamed. Older ones are numbered down from HIGHEST_NUMBER, and keep their names.
RENAMED_FILES = 20
HIGHEST_NUMBER = 999_999  # Longer numbers are dates or the like, on somebody's copy.

PLAIN, COMPRESSED = ENDINGS = "", ".gz"  # In the order in which a file has them.

_NUMBERED = re.compile(rf"([1-9][0-9]{{0,{len(str(HIGHEST_NUMBER)) - 1}}})({re.escape(COMPRESSED)}|)")
_POLL_S = 0.001


def numbered(path: Path, number: int, ending: str = PLAIN) -> str:
    return f"{path}.{number}{ending}" if number else str(path)


def endings_of(path: Path, number: int) -> list[str]:
    """Those with which the number exists. It has both only if another program has put a file there."""
    return [ending for ending in ENDINGS if os.access(numbered(path, number, ending), os.F_OK, follow_symlinks=False)]


def listed_numbers(path: Path, endings: tuple[str, ...] = ENDINGS) -> list[int]:
    """In no order. It may miss a file that is being renamed."""
    prefix = f"{path.name}."
    with contextlib.suppress(PermissionError, FileNotFoundError):
        ends = [_NUMBERED.fullmatch(name, len(prefix)) for name in os.listdir(path.parent) if name.startswith(prefix)]
        return [int(end[1]) for end in ends if end and end[2] in endings]
    return []


def claim_next_file(path: Path, *, timeout_s: float) -> ClaimedFile:
    """The file that a rotation puts at the path. Only its holder, in any process, may rename the rotated files."""
    deadline = Deadline(timeout_s)
    while True:
        try:
            return ClaimedFile(path.with_name(f".{path.name}.next"))
        except InUse:
            if deadline.passed:
                raise InUse("another hub has stopped while it renamed the files") from None
        time.sleep(_POLL_S)


class RotatedFiles:
    """A sink that does not compress keeps the order of compressed files, but deletes none: they are somebody else's."""

    def __init__(self, path: Path, keep: int | None, *, compresses: bool) -> None:
        self.to_compress: deque[int] = deque()  # Numbers that counting up from 1 may not reach. Any thread takes them.
        self._path = path
        self._keep = keep
        self._compresses = compresses
        self._next_lasting = 0  # The number for the next file that keeps its name, if nobody else has changed them.

    def free_first(self) -> None:
        """Makes number 1 free. Numbers only rise, oldest file first, so the order holds if this stops at any step."""
        moving: list[list[str]] = []  # The endings of each number from 1 up.
        while (expiring := endings_of(self._path, len(moving) + 1)) and not self._expires(len(moving) + 1, expiring):
            moving.append(expiring)
        if self._keep is None and len(moving) >= RENAMED_FILES:
            self._give_lasting_names(moving)
        for ending in expiring:
            if not moving or ending not in moving[-1]:  # Otherwise a rename replaces it.
                os.unlink(numbered(self._path, len(moving) + 1, ending))
        while moving:
            self._rename_last(moving, len(moving) + 1)

    def _expires(self, number: int, endings: list[str]) -> bool:
        return self._keep is not None and number >= self._keep and (self._compresses or endings == [PLAIN])

    def _give_lasting_names(self, moving: list[list[str]]) -> None:
        """Moves the files from number RENAMED_FILES up."""
        gap, target = len(moving) + 1, self._next_lasting
        if target <= gap or endings_of(self._path, target) or not endings_of(self._path, target + 1):
            target = min((each for each in listed_numbers(self._path) if each > gap), default=HIGHEST_NUMBER + 1) - 1
        if target < gap or endings_of(self._path, target):
            return
        while len(moving) >= RENAMED_FILES:
            if self._rename_last(moving, target) == [PLAIN] and self._compresses:
                self.to_compress.append(target)
            target -= 1
        self._next_lasting = target

    def _rename_last(self, moving: list[list[str]], new_number: int) -> list[str]:
        for ending in reversed(moving[-1]):
            os.replace(numbered(self._path, len(moving), ending), numbered(self._path, new_number, ending))
        return moving.pop()
