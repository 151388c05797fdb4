"""Reading metrics.jsonl, finished or still growing."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from pbbackend.errors import DataError
from pbbackend.log import get_logger
from pbbackend.tracking import _lines
from pbbackend.tracking._lines import Point, RunState
from pbbackend.tracking._point_filter import PointFilter

_CHUNK_BYTES = 256 << 10


def identity(path: Path) -> str | None:
    """A digest of a metrics file's first line, which a move does not change. None while it has no line."""
    with path.open("rb") as file:
        first = file.readline()
    return hashlib.blake2b(first, digest_size=8).hexdigest() if first.endswith(b"\n") else None


class Reader:
    """Holds no descriptor between reads. `report` gets a message about the first damaged line."""

    def __init__(self, path: Path, report: Callable[[str], None]) -> None:
        self.state: RunState | None = None  # From the latest resume or end line that has been read.
        self._path = path
        self._report = report
        self._filter = PointFilter()
        self._offset = self._line_number = 0
        self._has_damage = False

    def has_shrunk(self) -> bool:
        return self._path.stat().st_size < self._offset

    def read(self) -> list[Point] | None:
        """Reads more lines, and returns the points that pass the PointFilter. None if there is no new whole line."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            # The file may grow after half a line was read, and what follows is then not the start of a line.
            texts = list(itertools.takewhile(lambda text: text.endswith(b"\n"), file.readlines(_CHUNK_BYTES)))
        if not texts:
            return None
        points = []
        for line in [_lines.parse(text, self._path) for text in texts]:
            self._line_number += 1
            if line is not None:
                points += self._filter.add(line)
                self.state = line.state or self.state
            elif not self._has_damage:
                self._has_damage = True
                self._report(f"{self._path}:{self._line_number} is damaged: it is skipped, as are others like it")
        self._offset += sum(map(len, texts))
        return points


def read_metrics(path: str | os.PathLike[str]) -> Iterator[Point]:
    """Yields the points as receivers get them: none of a failed attempt, and none twice after a resume.

    Raises DataError if the file cannot be read.
    """
    reader = Reader(Path(os.path.realpath(path)), get_logger("pbbackend").warning)
    try:
        while (points := reader.read()) is not None:
            yield from points
    except OSError as error:
        raise DataError(f"cannot read {os.fspath(path)}: {error.strerror}") from None
