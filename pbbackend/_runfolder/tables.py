"""history.csv, with a row a round, and clients.csv, with a row a task.

Each has fixed columns, and after them one for each of the rows' `metrics`, added when a row first has it.
"""

import contextlib
import csv
import enum
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeVar

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import writing
from pbbackend._util.whole_files import replacing
from pbbackend.errors import RunError

_NO_METRICS: Mapping[str, float] = MappingProxyType({})
_LONGEST_NAME = 200


class Outcome(enum.StrEnum):
    USED = "used"
    DROPPED = "dropped"
    LATE = "late"
    FAILED = "failed"
    UNWEIGHTED = "unweighted"
    PROFILED = "profiled"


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
    metrics: Mapping[str, float] = _NO_METRICS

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
    metrics: Mapping[str, float] = _NO_METRICS


MEASURES = ("accuracy", "loss", "train_loss")
VALIDATION_PREFIX = "val_"  # Before the name of each measure that is taken on the validation part.
TRAFFIC = ("bytes_up", "bytes_down")  # Among a round's `metrics`, since a run of format 1 has no such columns.

_Row = TypeVar("_Row", RoundRow, TaskRow)


def fault_of_name(name: object, *tables: "Table[Any]") -> str | None:
    """Why a metric of this name cannot be a column of those tables, as in "is taken by a column of history.csv"."""
    if not isinstance(name, str):
        return "is not text"
    if not (name[:1].isalnum() and name.isprintable() and len(name) <= _LONGEST_NAME) or {",", '"'} & set(name):
        return f'must start with a letter or digit, and be at most {_LONGEST_NAME} printable characters with no , or "'
    return next((f"is taken by a column of {table.name}" for table in tables if name in table.taken_names), None)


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
    def __init__(self, name: str, row: type[_Row], *, reserved: tuple[str, ...] = ()) -> None:
        self.name = name
        self.columns: tuple[str, ...] = row._fields[:-1]
        self.taken_names: tuple[str, ...] = (*self.columns, *reserved)
        self._row: type[_Row] = row

    def with_free_names(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """A user's metric that is named like one of our columns gets `own_` before its name."""
        return {f"own_{name}" if name in self.taken_names else name: value for name, value in metrics.items()}

    def writer(self, folder: Path, *, keep_bytes: int | None) -> "TableWriter[_Row]":
        """Starts the table anew, or with `keep_bytes` carries on from that length."""
        return TableWriter(folder / self.name, self.columns, keep_bytes)

    def read(self, folder: Path) -> Iterator[_Row | None]:
        """Gives None for a damaged line, and for a last line with no end: a number in it may have lost digits.

        A column that has a default may be missing.
        """
        readers = {name: _CELL_READERS[self._row.__annotations__[name]] for name in self.columns}
        with (folder / self.name).open(encoding="utf-8", errors="replace") as file:
            rows = csv.reader((line if line.endswith("\n") else "\n" for line in file), quoting=csv.QUOTE_NONE)
            heading: list[str] | None = None
            while True:
                try:
                    heading = next(rows) if heading is None else heading
                    cells = dict(zip(heading, next(rows), strict=True))
                    fixed = {name: read(cells.pop(name)) for name, read in readers.items() if name in cells}
                    yield self._row(**fixed, metrics={name: float(cell) for name, cell in cells.items() if cell})
                except StopIteration:
                    return
                except (csv.Error, ValueError, TypeError):
                    yield None


class TableWriter(Generic[_Row]):
    """A table's length counts only its fixed columns, so that adding a column moves no checkpoint's length."""

    def __init__(self, path: Path, columns: tuple[str, ...], keep_bytes: int | None) -> None:
        self._path = path
        self._fixed = len(columns)
        self._added: dict[str, None] = {}  # The metrics' columns, in order.
        self._length = keep_bytes or 0
        with writing(path):
            if keep_bytes is not None:
                self._cut()
            self._file = path.open("wb" if keep_bytes is None else "ab")
            if keep_bytes is None:
                self._length = self._file.write(",".join(columns).encode() + b"\n")

    def extend(self, rows: Iterable[_Row]) -> None:
        """The names of their metrics must pass `fault_of_name`."""
        with writing(self._path):
            for row in rows:
                fixed = ",".join(["" if cell is None else str(cell) for cell in row[:-1]])
                if row.metrics and (new := [name for name in row.metrics if name not in self._added]):
                    self._add_columns(new)
                added = "".join([f",{row.metrics.get(name, '')}" for name in self._added]) if self._added else ""
                self._file.write(f"{fixed}{added}\n".encode())
                self._length += len(fixed) + 1

    def _add_columns(self, new: list[str]) -> None:
        self._file.close()
        with self._path.open("rb") as lines, replacing(self._path, durable=True) as path, path.open("wb") as wider:
            wider.write(b",".join([next(lines)[:-1], *map(str.encode, new)]) + b"\n")
            wider.writelines(line[:-1] + b"," * len(new) + b"\n" for line in lines)
        self._file = self._path.open("ab")
        self._added |= dict.fromkeys(new)

    def _cut(self) -> None:
        """Leaves the file as it was at that length: without the later rows, and the columns that they added."""
        rows, width, left = 0, self._fixed, self._length
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as lines:
            while left > 0 and (line := lines.readline()).endswith(b"\n"):
                left -= len(b",".join(line[:-1].split(b",")[: self._fixed])) + 1
                width = max(width, line.rstrip(b",\n").count(b",") + 1 if rows else 0)
                rows += 1
        if left > 0:
            raise RunError(f"{self._path} is shorter than it was at the checkpoint, so the run cannot be resumed")
        with self._path.open("rb") as lines, replacing(self._path, durable=True) as path, path.open("wb") as kept:
            heading = lines.readline().decode(errors="replace").rstrip("\n").split(",")
            self._added = dict.fromkeys(heading[self._fixed : width])
            lines.seek(0)
            kept.writelines(b",".join(line[:-1].split(b",")[:width]) + b"\n" for line in itertools.islice(lines, rows))

    def flush(self) -> None:
        with writing(self._path):
            self._file.flush()

    def sync(self) -> int:
        """Returns the table's length, once all of it is on the disk."""
        with writing(self._path):
            self._file.flush()
            os.fsync(self._file.fileno())
        return self._length

    def close(self) -> None:
        """Rows are unwritten here only if their round did not end, and then a failure must not hide the cause."""
        with contextlib.suppress(OSError):
            self._file.close()


HISTORY = Table(names.HISTORY, RoundRow, reserved=TRAFFIC)
CLIENTS = Table(names.CLIENTS, TaskRow)
