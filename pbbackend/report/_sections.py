"""Which charts of lines the page has, and in which of its sections."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from pbbackend._runfolder.tables import TRAFFIC
from pbbackend.report._charts import Chart
from pbbackend.report._curves import draw_lines
from pbbackend.report._run import Run
from pbbackend.report._scalars import MAX_SCALARS
from pbbackend.report._traces import Trace, has_spread, over_seeds, trace_of
from pbbackend.report._words import cut

_MAX_SPREADS = 8
_TITLES = {"accuracy": "Test accuracy", "loss": "Test loss", "train_loss": "Training loss"}
_ON_VALIDATION = {"val_accuracy": "Validation accuracy", "val_loss": "Validation loss"}
_IN_CLIENTS = {"client_accuracy": "Accuracy on own test split", "client_test_loss": "Loss on own test split"}
_COSTS = {"bytes_up": "bytes uploaded", "bytes_both": "bytes sent both ways", "epsilon": "epsilon"}


class Sections:
    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        members = [member for run in runs for member in run.averaged]
        histories = [member.history for member in members if member.history is not None]
        self._columns = list(dict.fromkeys(name for history in histories for name in history.curves))
        self._spread = [name for name in self._columns if any(has_spread(history, name) for history in histories)]
        ours = {*_TITLES, *_ON_VALIDATION, *TRAFFIC, "epsilon"}
        ours |= {f"{name}_{end}" for name in self._spread for end in ("std", "min", "max")}
        self._own = [name for name in self._columns if name not in ours and name not in self._spread]
        self._tags = list(dict.fromkeys(key for member in members for key in member.scalars))
        unread = {key for member in members for key in member.unread_scalars}
        self.scalars_left_out = max(len(self._own) + len({*self._tags, *unread}) - MAX_SCALARS, 0)
        self.spreads_left_out = max(len(self._spread) - _MAX_SPREADS, 0)

    def learning(self) -> Iterator[Chart]:
        for measure, title in _TITLES.items():
            yield from self._of_history(f"{title} by round", measure, "round")
            yield from self._of_history(f"{title} by virtual time", measure, "virtual_s")
        for measure, title in _ON_VALIDATION.items():
            yield from self._of_history(f"{title} by round", measure, "round")

    def costs(self) -> Iterator[Chart]:
        measure = "accuracy" if "accuracy" in self._columns else "loss"
        for against, words in _COSTS.items():
            yield from self._of_history(f"{_TITLES[measure]} by {words}", measure, against)

    def spreads(self) -> Iterator[Chart]:
        for name in self._spread[:_MAX_SPREADS]:
            title = (_TITLES | _ON_VALIDATION | _IN_CLIENTS).get(name) or name.removeprefix("client_")
            yield from self._of_history(f"{title} over clients, by round", name, "round", with_band=True)

    def scalars(self) -> Iterator[Chart]:
        for name in self._own[:MAX_SCALARS]:
            yield from self._of_history(f"{name} by round", name, "round")
        for key in self._tags[: max(MAX_SCALARS - len(self._own), 0)]:
            tag, of_clients = key
            title = f"{cut(tag, 200)}{' over clients,' * of_clients} by step"
            yield from self._draw(title, partial(_scalar, key), tag, "step")

    def _of_history(self, title: str, measure: str, against: str, *, with_band: bool = False) -> Iterator[Chart]:
        return self._draw(
            title, lambda run: trace_of(run.history, measure, against, with_band=with_band), measure, against
        )

    def _draw(self, title: str, trace: Callable[[Run], Trace | None], measure: str, against: str) -> Iterator[Chart]:
        """Nothing, if no run has the numbers."""
        found = (over_seeds([each for each in map(trace, run.averaged) if each is not None]) for run in self._runs)
        if traces := {index: each for index, each in enumerate(found) if each is not None}:
            yield draw_lines(title, traces, [run.name for run in self._runs], measure=measure, against=against)


def _scalar(key: tuple[str, bool], run: Run) -> Trace | None:
    return run.scalars.get(key)
