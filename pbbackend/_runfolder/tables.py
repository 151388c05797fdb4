"""history.csv, with a row a round, and clients.csv, with a row a task."""

import contextlib
import csv
import enum
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import writing
from pbbackend.errors import RunError


class Outcome(enum.StrEnum):
    USED = "used"
    DROPPED = "dropped"
    LATE = "late"
    FAILED = "failed"
    UNWEIGHTED = "unweighted"


class RoundRow(NamedTuple):
    round: int
    wall_s: float
    virtual_s: float
    accuracy: float | None
    loss: float | None
    train_loss: float | None
    reports: int
    failed: int
    version: int

    @property
    def measures(self) -> dict[str, float]:
        """The measures that were taken in this round."""
        return {name: value for name in MEASURES if (value := getattr(self, name)) is not None}


class TaskRow(NamedTuple):
    task: int
    round: int
    client: int
    start_s: float
    finish_s: float
    staleness: int
    outcome: Outcome
    samples: float | None = None
    loss: float | None = None
    accuracy: float | None = None


MEASURES = ("accuracy", "loss", "train_loss")

_Row = TypeVar("_Row", RoundRow, TaskRow)


def _count(cell: str) -> int:
    if not 0 <= (value := int(cell)) < 1 << 53:
        raise ValueError(cell)
    return value


def _seconds(cell: str) -> float:
    if not 0 <= (value := float(cell)) < 1e100:
        raise ValueError(cell)
    return value


def _optional_number(cell: str) -> float | None:
    return float(cell) if cell else None


_CELL_READERS: Mapping[object, Callable[[str], Any]] = {
    int: _count,
    float: _seconds,
    float | None: _optional_number,
    Outcome: Outcome,
}


class Table(Generic[_Row]):
    def __init__(self, name: str, row: type[_Row]) -> None:
        self.name = name
        self._row: type[_Row] = row

    def writer(self, folder: Path, *, keep_bytes: int | None) -> "TableWriter[_Row]":
        """Starts the table anew, or with `keep_bytes` carries on from that length."""
        return TableWriter(folder / self.name, self._row._fields, keep_bytes)

    def read(self, folder: Path) -> Iterator[_Row | None]:
        """Gives None for a damaged line, and for a last line with no end: a number in it may have lost digits.

        A column that has a default may be missing, so that one can be added without a new format.
        """
        readers = {name: _CELL_READERS[kind] for name, kind in self._row.__annotations__.items()}
        with (folder / self.name).open(encoding="utf-8", errors="replace") as file:
            rows = csv.reader((line if line.endswith("\n") else "\n" for line in file), quoting=csv.QUOTE_NONE)
            heading: list[str] | None = None
            while True:
                try:
                    heading = next(rows) if heading is None else heading
                    cells = dict(zip(heading, next(rows), strict=True))
                    yield self._row(**{name: read(cells[name]) for name, read in readers.items() if name in cells})
                except StopIteration:
                    return
                except (csv.Error, ValueError, TypeError):
                    yield None


class TableWriter(Generic[_Row]):
    def __init__(self, path: Path, columns: tuple[str, ...], keep_bytes: int | None) -> None:
        if keep_bytes is not None and (not path.exists() or path.stat().st_size < keep_bytes):
            raise RunError(f"{path} is shorter than it was at the checkpoint, so the run cannot be resumed")
        self._path = path
        with writing(path):
            self._file = path.open("a", encoding="utf-8", newline="")
            self._file.truncate(keep_bytes or 0)
        self._rows = csv.writer(self._file, lineterminator="\n")
        if keep_bytes is None:
            self._rows.writerow(columns)

    def append(self, row: _Row) -> None:
        with writing(self._path):
            self._rows.writerow(row)

    def flush(self) -> None:
        with writing(self._path):
            self._file.flush()

    def sync(self) -> int:
        """Returns the file's length, once all of it is on the disk."""
        with writing(self._path):
            self._file.flush()
            os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        """Rows are unwritten here only if their round did not end, and then a failure must not hide the cause."""
        with contextlib.suppress(OSError):
            self._file.close()


HISTORY = Table(names.HISTORY, RoundRow)
CLIENTS = Table(names.CLIENTS, TaskRow)
