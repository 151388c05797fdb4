"""Scoring a model. A test set is scored in pieces, so a score is kept as sums that can be added."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import nn

from pbbackend.training.batch import Batch, Loss

BATCH_SIZE = 500


class Score(NamedTuple):
    samples: int = 0
    loss_sum: float = 0.0
    correct: float | None = None  # None if the targets are not classes.

    @classmethod
    def total(cls, pieces: Iterable[Self]) -> Self:
        """Adds in the order given, which decides the last bits."""
        samples, loss_sum, correct = 0, 0.0, None
        for piece in pieces:
            samples, loss_sum = samples + piece.samples, loss_sum + piece.loss_sum
            correct = correct if piece.correct is None else (correct or 0.0) + piece.correct
        return cls(samples, loss_sum, correct)

    @property
    def accuracy(self) -> float | None:
        return None if self.correct is None else self.correct / self.samples

    def as_metrics(self) -> dict[str, float]:
        """`accuracy` and `loss`, as far as there are any."""
        metrics = {} if self.accuracy is None else {"accuracy": self.accuracy}
        return metrics | ({"loss": self.loss_sum / self.samples} if self.samples else {})


def evaluate(model: nn.Module, loss_fn: Loss, batches: Iterable[Batch]) -> Score:
    """Leaves the model in evaluation mode."""

    def score(batch: Batch) -> Score:
        output = batch.output_of(model)
        return Score(batch.size, float(batch.loss_of(output, loss_fn)) * batch.size, batch.count_correct(output))

    model.eval()
    with torch.no_grad():
        return Score.total(map(score, batches))
