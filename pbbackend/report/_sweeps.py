"""The folders that a report is asked for: runs, and sweeps, in which each setting stands for its runs."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pbbackend._runfolder import names
from pbbackend._runfolder.names import is_run
from pbbackend._runfolder.status import State, read_status
from pbbackend._runfolder.sweep import Grid, Row, best_of, read_grid, table_as_csv, tabulate
from pbbackend._util.text import one_line
from pbbackend.errors import DataError
from pbbackend.report._curves import PENS
from pbbackend.report._run import Run, read_run


class Sweep(NamedTuple):
    name: str
    grid: Grid
    rows: list[Row]
    places: list[int | None]  # By row, its place among the page's runs. None if it is not drawn.
    best: Row | None
    unfinished: list[tuple[str, str]]  # Each such run's name and state.
    csv: bytes


def read_folders(folders: Sequence[Path]) -> tuple[list[Run], list[Sweep]]:
    """Raises DataError for a folder that holds neither, and DataError or RunError for a newer format."""
    distinct: dict[str, Path] = {}
    for folder in folders:
        try:
            children = list(folder.iterdir())
        except OSError as error:
            raise DataError(f"cannot read the run folder {folder}: {error.strerror}") from None
        if not is_run(folder) and not names.is_sweep(folder):
            advice = f"the runs in it are {folder / '*'}" if any(map(is_run, children)) else "give the --out of a run"
            raise DataError(f"{folder} holds no run: {advice}")
        distinct.setdefault(os.path.realpath(folder), Path(os.path.abspath(folder)))
    paths = list(distinct.values())
    runs: list[Run] = []
    sweeps = []
    for path in paths:
        if is_run(path):
            runs.append(read_run(path, _name(path, paths)))
        else:
            sweeps.append(_read_sweep(path, _name(path, paths), runs, is_alone=len(paths) == 1))
    return runs, sweeps


def _name(path: Path, among: Sequence[Path]) -> str:
    """The shortest end of the path that no other has."""
    depth = 1
    while any(other != path and other.parts[-depth:] == path.parts[-depth:] for other in among):
        depth += 1
    return one_line(str(Path(*path.parts[-depth:])))


def _read_sweep(folder: Path, name: str, runs: list[Run], *, is_alone: bool) -> Sweep:
    """Adds a run for each of its settings to `runs`."""
    try:
        grid = read_grid(folder)
    except OSError as error:
        raise DataError(f"cannot read {folder / names.SWEEP}: {error.strerror}") from None
    states = {run: _state(folder / run) for setting in grid.settings for run in setting.runs}
    unfinished = {run: state for run, state in states.items() if state != State.FINISHED}
    rows = tabulate(folder, grid, without=unfinished)
    best = best_of(rows, grid)
    begun = [row for row in rows if any(is_run(folder / run) for run in row.setting.runs)]
    if len(begun) > PENS:  # The best is always among those that are drawn.
        begun = sorted(begun, key=lambda row: row is not best)[:PENS]
    places: list[int | None] = []
    for row in rows:
        places.append(len(runs) if row in begun else None)
        if row in begun:
            found = sorted((run for run in row.setting.runs if is_run(folder / run)), key=unfinished.__contains__)
            seeds = [read_run(folder / run, one_line(run), is_whole=run == found[0]) for run in found]
            title = one_line(("" if is_alone else f"{name}: ") + grid.name_of(row.setting))
            runs.append(dataclasses.replace(seeds[0], name=title, seeds=tuple(seeds)))
    return Sweep(name, grid, rows, places, best, list(unfinished.items()), table_as_csv(rows, grid))


def _state(folder: Path) -> str:
    with contextlib.suppress(OSError):
        if is_run(folder):
            return read_status(folder, []).state
    return "not begun"
