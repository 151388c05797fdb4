"""A run's progress: a bar on a terminal, and plain lines otherwise. Warnings and errors show in both."""

import contextlib
import io
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, TextIO, cast

from pbbackend._util import console
from pbbackend._util.console import wants_color
from pbbackend.federation import Federation
from pbbackend.log import ConsoleSink

_QUIET_S = 1.0  # Between plain lines, for rounds that were not evaluated.


def _measures(row: Mapping[str, Any]) -> str:
    names = [name for name in ("accuracy", "loss") if name in row] or [name for name in ("train_loss",) if name in row]
    return ", ".join(f"{name} {row[name]:.4f}" for name in names)


@contextlib.contextmanager
def showing_progress(federation: Federation) -> Iterator[None]:
    with (_bar if sys.stdout.isatty() and sys.stderr.isatty() else _lines)(federation):
        yield


@contextlib.contextmanager
def _lines(federation: Federation) -> Iterator[None]:
    rounds, last_at = federation.config.train.rounds, 0.0

    def show(row: Mapping[str, Any]) -> None:
        nonlocal last_at
        if "loss" in row or time.monotonic() - last_at >= _QUIET_S:
            last_at = time.monotonic()
            with contextlib.suppress(BrokenPipeError):  # The run matters more than who is watching it.
                console.write(sys.stdout, f"round {row['round']}/{rounds}: {_measures(row) or 'no updates'}\n")

    federation._console, federation._progress = [ConsoleSink(level="WARNING")], show
    yield


@contextlib.contextmanager
def _bar(federation: Federation) -> Iterator[None]:
    from rich import progress
    from rich.text import Text

    bar = progress.Progress(
        progress.TextColumn("round"),
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        transient=True,
        refresh_per_second=5,
    )

    class AboveTheBar(io.TextIOBase):
        def write(self, text: str) -> int:
            bar.console.print(Text.from_ansi(text.removesuffix("\n")), soft_wrap=True)
            return len(text)

    task = bar.add_task("starting", total=federation.config.train.rounds)
    federation._console = [ConsoleSink(cast(TextIO, AboveTheBar()), level="WARNING", color=wants_color(sys.stderr))]
    federation._progress = lambda row: bar.update(task, completed=row["round"], description=_measures(row))
    with bar:
        yield
