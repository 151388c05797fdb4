"""A sweep's folder: sweep.json, which lists its runs, and sweep.csv, the table of their results."""

import csv
import io
import math
import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import FORMAT, Damaged, parsing, read_json, write_json, writing
from pbbackend._runfolder.summary import Summary, read_summary
from pbbackend._runfolder.tables import VALIDATION_PREFIX
from pbbackend._util.whole_files import write_whole
from pbbackend.errors import RunError


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One point of the grid."""

    values: list[str]  # By varied key, as typed.
    runs: list[str]  # By seed, the name of a folder in the sweep's.


@dataclass(frozen=True, kw_only=True)
class Grid:
    keys: list[str]
    seeds: list[int]
    settings: list[Setting]
    select_by: str
    common: dict[str, Any]  # What decides a result and is the same in every run, by dotted key.

    def name_of(self, setting: Setting) -> str:
        pairs = zip(self.keys, setting.values, strict=True)
        return ", ".join(f"{key}={value}" if value else f"{key} unset" for key, value in pairs) or "all seeds"


def write_grid(folder: Path, grid: Grid) -> None:
    write_json(folder / names.SWEEP, {"format": FORMAT, **asdict(grid)})


def read_grid(folder: Path) -> Grid:
    path = folder / names.SWEEP
    stored = read_json(path)
    with parsing(path):
        grid = Grid(
            keys=list(map(str, stored["keys"])),
            seeds=list(map(int, stored["seeds"])),
            settings=[
                Setting(values=list(map(str, each["values"])), runs=list(map(str, each["runs"])))
                for each in stored["settings"]
            ],
            select_by=str(stored["select_by"]),
            common=dict(stored["common"]),
        )
    for setting in grid.settings:
        if len(setting.values) != len(grid.keys) or any("/" in run or run in ("", "..") for run in setting.runs):
            raise Damaged(path, "a setting does not fit the keys, or names a run outside the sweep's folder")
    return grid


class Spread(NamedTuple):
    """A measure over seeds. The deviation is the sample's, so one run has none."""

    mean: float
    std: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        if not all(map(math.isfinite, values)):
            return cls(sum(values) / len(values), None)
        return cls(statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None)


class Row(NamedTuple):
    setting: Setting
    finished: int  # How many runs the measures are of.
    measures: dict[str, Spread]


def tabulate(folder: Path, grid: Grid, *, without: Collection[str] = ()) -> list[Row]:
    """Of the runs that have finished, less those named in `without`."""
    rows = []
    for setting in grid.settings:
        runs = list(_finished(folder / run for run in setting.runs if run not in without))
        # A run that lacks a measure, as one whose loss is not finite does, must not just drop out of the mean.
        by_name = {name: [run.get(name, math.nan) for run in runs] for each in runs for name in each}
        rows.append(Row(setting, len(runs), {name: Spread.of(values) for name, values in by_name.items()}))
    return rows


def _finished(folders: Iterable[Path]) -> Iterable[dict[str, float]]:
    for folder in folders:
        try:
            summary = read_summary(folder)
        except (OSError, RunError):
            continue
        if summary.finished:
            yield _measures(summary)


def _measures(summary: Summary) -> dict[str, float]:
    own = {name: getattr(summary, name, None) for name in ("epsilon", "best_round", "rounds", "virtual_s")}
    measures = {"accuracy": summary.accuracy, "loss": math.nan if summary.loss is None else summary.loss}
    return {name: float(value) for name, value in {**measures, **summary.metrics, **own}.items() if value is not None}


def best_of(rows: Sequence[Row], grid: Grid) -> Row | None:
    """By the validation score alone, among the settings whose runs have all finished. The first of equals.

    None is chosen among private runs: their scores have no noise, so no epsilon would cover the choice.
    """
    if any("epsilon" in row.measures for row in rows):
        return None
    name, sign = VALIDATION_PREFIX + grid.select_by, -1 if grid.select_by == "accuracy" else 1
    whole = [row for row in rows if row.finished == len(row.setting.runs) and name in row.measures]
    scored = [row for row in whole if math.isfinite(row.measures[name].mean)]
    return min(scored, key=lambda row: sign * row.measures[name].mean, default=None)


def table_as_csv(rows: Sequence[Row], grid: Grid) -> bytes:
    measures, best = dict.fromkeys(name for row in rows for name in row.measures), best_of(rows, grid)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    headings = (f"{name}_{part}" for name in measures for part in Spread._fields)
    writer.writerow([*grid.keys, "runs", "unfinished", *headings, "selected"])
    for row in rows:
        cells = (cell for name in measures for cell in row.measures.get(name, (None, None)))
        counts = row.finished, len(row.setting.runs) - row.finished
        writer.writerow([*row.setting.values, *counts, *cells, int(row is best)])
    return text.getvalue().encode(errors="backslashreplace")


def write_table(folder: Path, rows: Sequence[Row], grid: Grid) -> None:
    with writing(folder / names.SWEEP_TABLE):
        write_whole(folder / names.SWEEP_TABLE, table_as_csv(rows, grid), durable=True)
