"""pbbackend sweep"""

import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from pbbackend._runfolder import names
from pbbackend._runfolder.sweep import Grid, Row, Spread, best_of
from pbbackend._runfolder.tables import VALIDATION_PREFIX
from pbbackend._util import console
from pbbackend._util.text import one_line
from pbbackend._util.wording import counted
from pbbackend.cli._run import stopping_on_signals
from pbbackend.cli._stdout import say

_SHOWN = ("accuracy", "loss", "val_accuracy", "val_loss", "epsilon")


def sweep(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML or JSON config.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the runs and their table.")],
    vary: Annotated[
        list[str] | None, typer.Option(metavar="SECTION.KEY=A,B,C", help="The values of one key. May be repeated.")
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Seeds for each setting, from the config's up. [default: 1]")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Override a key in every run.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="As for run. A sweep resumes without it too.")] = False,
) -> None:
    """Run every combination of settings and seeds, and tabulate the results.

    The same command carries on after a stop, a kill or a failed run.
    """
    from pbbackend.cli._sweep_progress import showing_progress
    from pbbackend.federation.sweep import Plan, Sweep

    with warnings.catch_warnings(record=True) as caught:
        plan = Plan.of(config, overrides=overrides or (), vary=vary or (), seeds=seeds)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        console.warn(message)
    going = Sweep(plan, out)
    with stopping_on_signals(going.stop) as received, showing_progress(plan) as progress:
        rows = going.run(progress)
    say(
        "",
        *_table(rows, plan.grid),
        "",
        _choice(rows, plan.grid),
        f"The table is in {going.out / names.SWEEP_TABLE}",
        f"For a page of charts: {shlex.join(['pbbackend', 'report', str(going.out)])}",
    )
    if unfinished := len(plan.runs) - sum(row.finished for row in rows):
        ending = "did not finish" if received else f"failed, as {going.out / names.SWEEP_LOG} says"
        console.warn(f"{unfinished:,} of {counted(len(plan.runs), 'run')} {ending}. The same command carries on")
        raise typer.Exit(128 + received[0] if received else 1)


def _table(rows: Sequence[Row], grid: Grid) -> list[str]:
    measures = [name for name in _SHOWN if any(name in row.measures for row in rows)]
    lines = [[*grid.keys, "runs", *measures]]
    for row in rows:
        count = f"{row.finished}" + ("" if row.finished == len(row.setting.runs) else f" of {len(row.setting.runs)}")
        values = [one_line(value) or "unset" for value in row.setting.values]
        lines.append([*values, count, *(_cell(row.measures.get(name)) for name in measures)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _cell(spread: Spread | None) -> str:
    if spread is None:
        return "-"
    mean, std = (f"{value or 0:.4f}" if abs(value or 0) < 1e6 else f"{value:.3g}" for value in spread)
    return mean if spread.std is None else f"{mean} +- {std}"


def _choice(rows: Sequence[Row], grid: Grid) -> str:
    name = VALIDATION_PREFIX + grid.select_by
    if not any(row.finished for row in rows):
        return "No run has finished."
    if len(rows) == 1:
        return "A cell is the mean over seeds, and the standard deviation if there are several."
    if (best := best_of(rows, grid)) is not None:
        return f"Best by {name}: {grid.name_of(best.setting)}"
    if any("epsilon" in row.measures for row in rows):
        return "No setting is selected: an epsilon is that of one run, and covers no choice among runs."
    if any(name in row.measures for row in rows):
        return f"No setting is selected, since none has a finite {name} from every seed."
    if grid.common.get("flower.client", "varied") is not None:
        return "No setting is selected, since Flower clients have no validation part."
    return "No setting is selected, since choosing by the test score would flatter it: set data.validation_share."
