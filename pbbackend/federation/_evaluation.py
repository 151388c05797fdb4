"""Scores a version of the global model on the test set, in pieces that the stubs share."""

from collections.abc import Callable
from typing import Any

from pbbackend._util import seeds
from pbbackend.errors import RunError, StubDied, StubError
from pbbackend.federation.executors import Executor, Version
from pbbackend.log import Logger
from pbbackend.training.evaluator import NOT_CLASSES, Score
from pbbackend.training.metrics import Metrics

# Pieces do not depend on the number of stubs, and so neither do their sums.
LARGEST_PIECE = 2500
_SMALLEST_PIECE = 250
_PIECES = 8


def small_piece(rows: range) -> int:
    """The rows in a piece, if even a small test set is to be spread over the stubs."""
    return min(-(-len(rows) // (_PIECES * _SMALLEST_PIECE)) * _SMALLEST_PIECE, LARGEST_PIECE)


def start_scoring(
    executor: Executor,
    version: Version,
    rows: range,
    retries: int,
    *,
    piece_rows: int = LARGEST_PIECE,
    state: bytes | None = None,
    owner: int | None = None,
) -> Callable[[], Score]:
    """Returns what waits for the score. `state` and `owner` are as for `Runner.evaluate`."""

    def result(wait: Callable[[], Any], start: int, stop: int, retries_left: int) -> Score:
        while True:
            try:
                return Score(*wait())
            except StubError as error:
                if not retries_left or not isinstance(error, StubDied):
                    raise RunError(f"the model cannot be evaluated: {error}") from error
            wait, retries_left = executor.evaluate(version, start, stop, state, owner), retries_left - 1

    pieces = [(start, min(start + piece_rows, rows.stop)) for start in rows[::piece_rows]]
    waits = [executor.evaluate(version, *piece, state, owner) for piece in pieces]
    return lambda: Score.total(result(wait, *piece, retries) for wait, piece in zip(waits, pieces, strict=True))


class ScoreReader:
    """Computes a run's numbers from its scores, and says once why there is no accuracy."""

    def __init__(self, metrics: Metrics, *, seed: int, log: Logger) -> None:
        self._metrics = metrics
        self._seed = seed
        self._log = log
        self._told: set[str | None] = {None}

    def read_where_possible(self, score: Score) -> dict[str, float]:
        """For one client's samples, on which a metric may fail, as AUC does with one class."""
        if not self._metrics:
            return score.as_metrics()
        with seeds.seeded(self._seed, "metrics"):
            return score.as_metrics(self._metrics, lambda failure: None)

    def read(self, score: Score) -> dict[str, float]:
        """Raises RunError if a user's metric does."""
        why = score.why_no_accuracy or (None if score.targets else "the loss ignores every test target")
        if why not in self._told and "accuracy" not in self._metrics:
            self._told.add(why)
            tell = self._log.info if why == NOT_CLASSES else self._log.warning
            tell('there is no accuracy, because %s. Federation(metrics={"accuracy": ...}) gives your own', why)
        if not self._metrics:
            return score.as_metrics()
        with seeds.seeded(self._seed, "metrics"):
            return score.as_metrics(self._metrics)
