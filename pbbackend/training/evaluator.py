"""Scoring a model. A test set is scored in pieces, so a score is kept in a form that can be added."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from pbbackend.config import Config
from pbbackend.errors import ConfigError
from pbbackend.training._accuracy import NOT_CLASSES, NoAccuracy, count_correct
from pbbackend.training._batch_loss import BatchLoss, LossSums
from pbbackend.training.batch import Batch, Loss
from pbbackend.training.metrics import MetricFailed, Metrics, OnFailure

__all__ = ["NOT_CLASSES", "Score", "check_trial", "evaluate"]

_NO_METRICS = Metrics()


class Score(NamedTuple):
    """Plain data: `list(score)` can be sent, and `Score(*that)` is the score again."""

    samples: int = 0
    loss_sums: Sequence[Any] = LossSums()
    correct: int = 0
    targets: int = 0  # Those that the loss does not ignore.
    why_no_accuracy: str | None = None
    pieces: Sequence[Any] = ()  # For `Metrics.compute`.

    @classmethod
    def total(cls, scores: Iterable[Self]) -> Self:
        """Adds in the order given, which decides the last bits."""
        parts = list(scores)
        return cls(
            samples=sum(part.samples for part in parts),
            loss_sums=LossSums.total(part.loss_sums for part in parts),
            correct=sum(part.correct for part in parts),
            targets=sum(part.targets for part in parts),
            why_no_accuracy=next(filter(None, (part.why_no_accuracy for part in parts)), None),
            pieces=[piece for part in parts for piece in part.pieces],
        )

    @property
    def accuracy(self) -> float | None:
        return self.correct / self.targets if self.targets and self.why_no_accuracy is None else None

    @property
    def loss(self) -> float | None:
        return LossSums(*self.loss_sums).mean

    def as_metrics(self, metrics: Metrics = _NO_METRICS, on_failure: OnFailure | None = None) -> dict[str, float]:
        """`accuracy`, `loss` and the metrics that `evaluate` was given, as far as there are any."""
        built_in = {"accuracy": None if "accuracy" in metrics else self.accuracy, "loss": self.loss}
        own = metrics.compute(self.pieces, on_failure)
        return {name: value for name, value in built_in.items() if value is not None} | own


def evaluate(model: nn.Module, loss_fn: Loss, batches: Iterable[Batch], metrics: Metrics = _NO_METRICS) -> Score:
    """Leaves the model in evaluation mode."""
    piece = metrics.new_piece()

    def score(batch: Batch) -> Score:
        scored = BatchLoss(batch, model, loss_fn, is_training=False)
        sums = scored.sums(float(scored.loss.detach()))
        piece.add(scored)
        try:
            return Score(batch.size, sums, *count_correct(scored, loss_fn))
        except NoAccuracy as reason:
            return Score(batch.size, sums, why_no_accuracy=str(reason))

    model.eval()
    with torch.no_grad():
        total = Score.total(map(score, batches))
    return total._replace(pieces=[piece.to_message()]) if metrics and total.samples else total


def check_trial(score: Score, metrics: Metrics, config: Config, *, has_own_client: bool) -> None:
    """Given the score of a few samples, raises ConfigError for what would go wrong with all of them."""

    def refuse(failure: MetricFailed) -> None:
        if not isinstance(failure.__cause__, ValueError | ArithmeticError):  # So few samples may lack a class.
            raise ConfigError(str(failure)) from failure

    if metrics:
        with warnings.catch_warnings(action="ignore"):
            score.as_metrics(metrics, refuse)
    if score.why_no_accuracy is None or "accuracy" in metrics:
        return
    needs = {
        "train.target_accuracy": config.train.target_accuracy is not None,
        "train.select_by": config.train.select_by == "accuracy",
        "strategy.weighting": config.strategy.weighting == "accuracy" and not has_own_client,  # That may have its own.
    }
    for key in filter(needs.get, needs):
        raise ConfigError(
            f"{key} needs an accuracy, but {score.why_no_accuracy}: "
            'say what it is with Federation(metrics={"accuracy": ...})'
        )
