"""Scores a version of the global model on the test set, in pieces that the stubs share."""

from collections.abc import Callable
from typing import Any

from pbbackend.errors import RunError, StubDied, StubError
from pbbackend.federation.executors import Executor, Version
from pbbackend.training.evaluator import Score

_PIECE_ROWS = 2500  # Fixed, so that the sums do not depend on the number of stubs.


def evaluate(executor: Executor, version: Version, *, rows: int, retries: int) -> Score:
    def result(wait: Callable[[], Any], start: int, stop: int, retries_left: int) -> Score:
        while True:
            try:
                return Score(*wait())
            except StubError as error:
                if not retries_left or not isinstance(error, StubDied):
                    raise RunError(f"the model cannot be evaluated: {error}") from error
            wait, retries_left = executor.evaluate(version, start, stop), retries_left - 1

    pieces = [(start, min(start + _PIECE_ROWS, rows)) for start in range(0, rows, _PIECE_ROWS)]
    waits = [executor.evaluate(version, *piece) for piece in pieces]
    return Score.total(result(wait, *piece, retries) for wait, piece in zip(waits, pieces, strict=True))
