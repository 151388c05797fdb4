"""history.csv and clients.csv, which may be growing or torn."""

import math
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pbbackend._util.wording import counted

Column = NDArray[np.float64]

MEASURES = ("accuracy", "loss", "train_loss")
OUTCOMES = ("used", "dropped", "late", "failed", "unweighted")


class Curve(NamedTuple):
    """The rounds in which a measure was taken. Its value may be NaN or infinite."""

    round: Column
    virtual_s: Column
    value: Column


@dataclass(frozen=True)
class History:
    rounds: int
    virtual_s: float
    wall_s: float
    curves: dict[str, Curve]


class Tasks(NamedTuple):
    round: NDArray[np.int64]
    client: NDArray[np.int64]
    start_s: Column
    finish_s: Column
    staleness: NDArray[np.int64]
    outcome: NDArray[np.int64]  # Its place in OUTCOMES.


def _whole(cell: str) -> int:
    if not 0 <= (value := int(cell)) < 1 << 53:
        raise ValueError(cell)
    return value


def _seconds(cell: str) -> float:
    if not 0 <= (value := float(cell)) < 1e100:
        raise ValueError(cell)
    return value


def _measure(cell: str) -> float | None:
    return float(cell) if cell else None


def _rows(path: Path, columns: Mapping[str, Callable[[str], Any]], notes: list[str]) -> Iterator[list[Any]]:
    """A last line with no end is passed over: a number in it may have lost digits."""
    skipped = 0
    with path.open(encoding="utf-8", errors="replace") as file:
        heading = file.readline().rstrip("\n").split(",")
        places = {name: place for place, name in enumerate(heading)}
        for line in file:
            cells = line.rstrip("\n").split(",")
            try:
                if len(cells) != len(heading) or not line.endswith("\n"):
                    raise ValueError(line)
                yield [read(cells[places[name]]) for name, read in columns.items()]
            except (ValueError, KeyError):
                skipped += 1
    if skipped:
        notes.append(f"Left out {counted(skipped, 'unfinished or damaged line')} of {path.name}.")


def read_history(path: Path, notes: list[str]) -> History | None:
    columns = {"round": _whole, "virtual_s": _seconds, "wall_s": _seconds} | dict.fromkeys(MEASURES, _measure)
    taken = {name: array("d") for name in MEASURES}
    round, virtual_s, wall_s = 0, math.nan, math.nan
    for round, virtual_s, wall_s, *values in _rows(path, columns, notes):  # noqa: B007
        for cells, value in zip(taken.values(), values, strict=True):
            if value is not None:
                cells.extend((round, virtual_s, value))
    curves = {name: Curve(*np.array(cells).reshape(-1, 3).T) for name, cells in taken.items() if cells}
    return History(round, virtual_s, wall_s, curves) if round else None


def read_tasks(path: Path, notes: list[str]) -> Tasks | None:
    readers = _whole, _whole, _seconds, _seconds, _whole, OUTCOMES.index
    cells = array("d")
    for row in _rows(path, dict(zip(Tasks._fields, readers, strict=True)), notes):
        cells.extend(row)
    if not cells:
        return None
    table = np.frombuffer(cells).reshape(-1, len(readers)).T
    round, client, staleness, outcome = table[[0, 1, 4, 5]].astype(np.int64)
    return Tasks(round, client, table[2], table[3], staleness, outcome)
