"""A sweep's progress: a line for each run that ends, and a bar on a terminal or else a line now and then."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence

from pbbackend._util import console
from pbbackend._util.text import one_line
from pbbackend._util.wording import counted
from pbbackend.federation.sweep import Outcome, Plan, PlannedRun, SweepObserver

_QUIET_S = 10.0
_MOST_WARNINGS = 20


@contextlib.contextmanager
def showing_progress(plan: Plan) -> Iterator[SweepObserver]:
    if sys.stdout.isatty() and sys.stderr.isatty():
        bar = _Bar(plan)
        with bar.display:
            yield bar
    else:
        yield _Lines(plan)


class _Lines(SweepObserver):
    def __init__(self, plan: Plan) -> None:
        self._runs = len(plan.runs)
        self._rounds = sum(run.config.train.rounds for run in plan.runs)
        self._ended = 0
        self._noted: set[str] = set()
        self._warned: set[str] = set()
        self._last_at = time.monotonic()

    def _show(self, line: str, *, is_trouble: bool = False) -> None:
        self._last_at = time.monotonic()
        if is_trouble:
            console.warn(line)
        else:
            with contextlib.suppress(BrokenPipeError):  # The sweep goes on when its reader has gone.
                console.write(sys.stdout, f"{one_line(line)}\n")

    def on_data(self, notes: Sequence[str]) -> None:
        for note in notes:
            if note not in self._noted:
                self._noted.add(note)
                self._show(note)

    def on_progress(self, rounds: int) -> None:
        if time.monotonic() - self._last_at >= _QUIET_S:
            self._show(f"round {rounds:,} of {self._rounds:,}, over {counted(self._runs, 'run')}")

    def on_outcome(self, run: PlannedRun, outcome: Outcome) -> None:
        self._ended += 1
        start = f"run {self._ended}/{self._runs} {run.name}"
        if outcome.error is not None:
            self._show(f"{start} failed: {outcome.error}", is_trouble=True)
            return
        scores = {"accuracy": outcome.accuracy, "loss": outcome.loss}
        measured = ", ".join(f"{name} {value:.4f}" for name, value in scores.items() if value is not None)
        self._show(f"{start}: {(measured or 'finished') if outcome.is_finished else 'stopped'}")
        for warning in outcome.warnings:
            if warning not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(warning)
                is_last = len(self._warned) == _MOST_WARNINGS
                self._show(f"{run.name}: {warning}" + is_last * ". The runs' logs have any more", is_trouble=True)


class _Bar(_Lines):
    def __init__(self, plan: Plan) -> None:
        from rich import progress

        super().__init__(plan)
        self.display = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            transient=True,
            refresh_per_second=5,
        )
        self._task = self.display.add_task("starting", total=self._rounds)

    def _show(self, line: str, *, is_trouble: bool = False) -> None:
        self.display.console.out(one_line(line), style="yellow" if is_trouble else None, highlight=False)

    def on_progress(self, rounds: int) -> None:
        self.display.update(self._task, completed=rounds, description=f"{self._ended}/{self._runs} runs")
