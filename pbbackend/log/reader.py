"""Reading a log's lines in order, across its rotated files, while a hub may be writing, rotating and compressing."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

from pbbackend.log._claimed_file import is_claimed, is_same_file
from pbbackend.log._log_part import LogPart
from pbbackend.log._part_order import PartOrder
from pbbackend.log._rotated_files import COMPRESSED

_POLL_S = 0.05
_LINES_A_BLOCK = 500


def is_being_written(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return is_claimed(file.fileno())
    return False


@dataclass(frozen=True)
class Tail:
    """The last `count` of the lines that `select` picks from blocks."""

    count: int
    select: Callable[[bytes], list[bytes]]


class LogReader:
    """Rotated files that were last written before `written_since_ns` are left out."""

    def __init__(self, path: Path, *, written_since_ns: int | None = None) -> None:
        self.path = path
        self.left_out: list[str] = []  # What could not be read, in words.
        self._written_since_ns = written_since_ns
        self._order = PartOrder(path)
        self._was_shortened = False

    @property
    def missed_part(self) -> bool:
        """Whether a file was removed or shortened before the reader was done with it."""
        return self._order.lost_place or self._was_shortened

    def batches(self, *, follow: bool) -> Iterator[list[bytes]]:
        """As `blocks`, but split into lines without their ends."""
        return (block.removesuffix(b"\n").split(b"\n") for block in self.blocks(follow=follow) if block)

    def blocks(self, *, follow: bool, tail: Tail | None = None) -> Iterator[bytes]:
        """Whole lines, oldest first. Raises FileNotFoundError if there is no such log.

        With `follow`, goes on for as long as a hub holds the log, and gives an empty block before each wait.
        """
        part = (self._order.before(None) if tail else self._order.after(None)) or LogPart(str(self.path), 0)
        try:
            if tail:
                lines = self._last_lines(part, tail)
                for start in range(0, len(lines), _LINES_A_BLOCK):
                    yield b"\n".join(lines[start : start + _LINES_A_BLOCK]) + b"\n"
                del lines
            while follow or not tail:
                # Both are checked before reading, so no line is written between the last read and leaving the file.
                is_live = is_claimed(part.fd)
                newer = self._order.after(part)
                try:
                    if not self._is_too_old(part):
                        yield from part.blocks(is_finished=newer is not None or not is_live)
                finally:
                    if newer:
                        self._leave(part)
                        part = newer
                if not newer:
                    if not (follow and is_live):
                        return
                    yield b""
                    time.sleep(_POLL_S)
        finally:
            self._leave(part)

    def _is_too_old(self, part: LogPart) -> bool:
        since_ns = self._written_since_ns
        return part.number > 0 and since_ns is not None and part.status().st_mtime_ns < since_ns

    def _leave(self, part: LogPart) -> None:
        self._was_shortened |= part.was_shortened
        name = os.path.basename(part.name)
        if part.is_damaged:
            self.left_out.append(f"the rest of {name}, which is damaged or cut short")
        if part.number and os.path.exists(part.name + COMPRESSED) and is_same_file(part.name, part.status()):
            self.left_out.append(f"{name}{COMPRESSED}, which has the same number as {name}")
        part.close()

    def _last_lines(self, newest: LogPart, tail: Tail) -> list[bytes]:
        found: deque[bytes] = deque()
        with contextlib.closing(self._parts_back_from(newest)) as parts:
            for part in parts:
                is_finished = part is not newest or not is_claimed(part.fd)
                for lines in _selected_from_end(part, tail, tail.count - len(found), is_finished=is_finished):
                    found.extendleft(reversed(lines))
                    if len(found) >= tail.count:
                        return list(found)[len(found) - tail.count :]
        return list(found)

    def _parts_back_from(self, newest: LogPart) -> Generator[LogPart, None, None]:
        part = newest
        try:
            while not self._is_too_old(part):
                yield part
                if (older := self._order.before(part)) is None:
                    return
                if part is not newest:
                    self._leave(part)
                part = older
        finally:
            if part is not newest:
                self._leave(part)


def _selected_from_end(part: LogPart, tail: Tail, most: int, *, is_finished: bool) -> Iterator[list[bytes]]:
    if part.can_go_back:
        yield from map(tail.select, part.blocks_from_end(is_finished=is_finished))
    else:
        yield list(deque((line for block in part.blocks(is_finished=True) for line in tail.select(block)), most))
