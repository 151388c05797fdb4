"""The names of a log's rotated files: `path.N`, where a higher number is always an older file."""

import contextlib
import itertools
import os
from pathlib import Path

# With no limit on how many are kept, renaming them all at each rotation would take ever longer. So only this many of
# the newest are renamed. Older ones are numbered down from HIGHEST_NUMBER, and keep their names.
RENAMED_FILES = 20
HIGHEST_NUMBER = 999_999  # Longer numbers are dates or the like, on somebody's copy.


def numbered(path: Path, number: int) -> Path:
    return path.with_name(f"{path.name}.{number}") if number else path


def listed_numbers(path: Path) -> list[int]:
    """In no order. It may miss a file that is being renamed."""
    prefix = f"{path.name}."
    with contextlib.suppress(PermissionError, FileNotFoundError):
        ends = [name.removeprefix(prefix) for name in os.listdir(path.parent) if name.startswith(prefix)]
        return [int(end) for end in ends if end.isdecimal() and len(end) <= len(str(HIGHEST_NUMBER))]
    return []


class RotatedFiles:
    def __init__(self, path: Path, keep: int | None) -> None:
        self._path = path
        self._keep = keep
        self._next_lasting = 0  # The number for the next file that keeps its name, if nobody else has changed them.

    def free_first(self) -> None:
        """Makes `path.1` free. Numbers only rise, oldest file first, so the order holds if this stops at any step."""
        gap = next(number for number in itertools.count(1) if number == self._keep or not self._exists(number))
        if self._keep is None and gap > RENAMED_FILES:
            gap = self._give_lasting_names(gap)
        for number in range(gap, 1, -1):
            self._rename(number - 1, number)
        numbered(self._path, 1).unlink(missing_ok=True)

    def _give_lasting_names(self, gap: int) -> int:
        """Moves the files from number RENAMED_FILES up to the gap. Returns the lowest free number."""
        target = self._next_lasting
        if target <= gap or self._exists(target) or not self._exists(target + 1):
            target = min((each for each in listed_numbers(self._path) if each > gap), default=HIGHEST_NUMBER + 1) - 1
        if target < gap or self._exists(target):
            return gap
        for number in range(gap - 1, RENAMED_FILES - 1, -1):
            self._rename(number, target)
            target -= 1
        self._next_lasting = target
        return RENAMED_FILES

    def _exists(self, number: int) -> bool:
        return os.path.lexists(f"{self._path}.{number}")

    def _rename(self, number: int, new_number: int) -> None:
        os.replace(f"{self._path}.{number}", f"{self._path}.{new_number}")
