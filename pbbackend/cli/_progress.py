"""A run's progress: a bar on a terminal, and plain lines otherwise. Warnings and errors show in both."""

import contextlib
import io
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TextIO, cast

from pbbackend._runfolder.tables import RoundRow
from pbbackend._util import console
from pbbackend.federation.observer import Observer
from pbbackend.log import ConsoleSink

if TYPE_CHECKING:
    from rich.console import Console

_QUIET_S = 1.0  # Between plain lines, for rounds that were not evaluated.


class Progress(Observer):
    has_begun = False

    def on_data(self, notes: Sequence[str]) -> None:
        with contextlib.suppress(BrokenPipeError):
            console.write(sys.stdout, "".join(f"{note}\n" for note in notes))

    def on_begin(self) -> None:
        self.has_begun = True


@contextlib.contextmanager
def showing_progress(rounds: int) -> Iterator[Progress]:
    if sys.stdout.isatty() and sys.stderr.isatty():
        bar = _Bar(rounds)
        with bar.display:
            yield bar
    else:
        yield _Lines(rounds)


def _measures(row: RoundRow) -> str:
    """The test set's if there are any, or else the training loss."""
    on_test_set = {name: value for name, value in row.measures.items() if name != "train_loss"}
    on_validation = {name: row.metrics[name] for name in ("val_accuracy", "val_loss") if name in row.metrics}
    return ", ".join(f"{name} {value:.4f}" for name, value in ((on_test_set or row.measures) | on_validation).items())


class _Lines(Progress):
    def __init__(self, rounds: int) -> None:
        self.sinks = [ConsoleSink(level="WARNING")]
        self._rounds = rounds
        self._last_at = 0.0

    def on_round(self, row: RoundRow) -> None:
        if row.loss is not None or time.monotonic() - self._last_at >= _QUIET_S:
            self._last_at = time.monotonic()
            with contextlib.suppress(BrokenPipeError):  # The run goes on when its reader has gone.
                console.write(sys.stdout, f"round {row.round}/{self._rounds}: {_measures(row) or 'no updates'}\n")


class _Bar(Progress):
    def __init__(self, rounds: int) -> None:
        from rich import progress

        self.display = progress.Progress(
            progress.TextColumn("round"),
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            transient=True,
            refresh_per_second=5,
        )
        self._task = self.display.add_task("starting", total=rounds)
        above = cast(TextIO, _AboveTheBar(self.display.console))
        self.sinks = [ConsoleSink(above, level="WARNING", color=console.wants_color(sys.stderr))]

    def on_round(self, row: RoundRow) -> None:
        self.display.update(self._task, completed=row.round, description=_measures(row))


class _AboveTheBar(io.TextIOBase):
    def __init__(self, terminal: "Console") -> None:
        self._terminal = terminal

    def write(self, text: str) -> int:
        from rich.text import Text

        self._terminal.print(Text.from_ansi(text.removesuffix("\n")), soft_wrap=True)
        return len(text)
