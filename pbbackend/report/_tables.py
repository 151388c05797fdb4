"""history.csv and clients.csv as columns of numbers, for charts."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pbbackend._runfolder.tables import CLIENTS, HISTORY, MEASURES, Outcome, RoundRow, Table, TaskRow
from pbbackend._util.wording import counted

Column = NDArray[np.float64]

OUTCOMES: tuple[str, ...] = tuple(Outcome)

_Row = TypeVar("_Row", RoundRow, TaskRow)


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
    curves: dict[str, Curve]  # By column. The fixed ones come first.


class Tasks(NamedTuple):
    round: NDArray[np.int64]
    client: NDArray[np.int64]
    start_s: Column
    finish_s: Column
    staleness: NDArray[np.int64]
    outcome: NDArray[np.int64]  # Its place in OUTCOMES.
    loss: Column  # These two are NaN where the task reported none.
    accuracy: Column


def _whole_rows(table: Table[_Row], folder: Path, notes: list[str]) -> Iterator[_Row]:
    skipped = 0
    for row in table.read(folder):
        if row is None:
            skipped += 1
        else:
            yield row
    if skipped:
        notes.append(f"Left out {counted(skipped, 'unfinished or damaged line')} of {table.name}.")


def read_history(folder: Path, notes: list[str]) -> History | None:
    taken: defaultdict[str, array[float]] = defaultdict(lambda: array("d"), {name: array("d") for name in MEASURES})
    row = None
    for row in _whole_rows(HISTORY, folder, notes):
        for name, value in (*row.measures.items(), *row.metrics.items()):
            taken[name].extend((row.round, row.virtual_s, value))
    curves = {name: Curve(*np.array(cells).reshape(-1, 3).T) for name, cells in taken.items() if cells}
    return History(row.round, row.virtual_s, row.wall_s, curves) if row and (row.round or curves) else None


def read_tasks(folder: Path, notes: list[str]) -> Tasks | None:
    cells = array("d")
    for row in _whole_rows(CLIENTS, folder, notes):
        cells.extend((row.round, row.client, row.start_s, row.finish_s, row.staleness, OUTCOMES.index(row.outcome)))
        cells.extend(math.nan if value is None else value for value in (row.loss, row.accuracy))
    if not cells:
        return None
    table = np.frombuffer(cells).reshape(-1, len(Tasks._fields)).T
    round, client, staleness, outcome = table[[0, 1, 4, 5]].astype(np.int64)
    return Tasks(round, client, table[2], table[3], staleness, outcome, table[6], table[7])
