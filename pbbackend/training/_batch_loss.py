"""A batch's output and loss, and the mean of many batches' losses.

A loss that ignores or weights targets is a mean over what is left, so its batches do not count by their samples.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from pbbackend.training._forward import needs_targets
from pbbackend.training._loss_watch import THRESHOLDS, LossWatch, Term
from pbbackend.training.batch import Batch, Loss, Pair

IGNORED = -100  # The target that torch's losses leave out by default.


class LossSums(NamedTuple):
    """Losses, added in two ways: each times its batch's samples, and each times what the loss itself divided by."""

    samples: int = 0
    by_samples: float = 0.0
    divisor: float = 0.0
    by_divisor: float = 0.0
    unknown_divisors: int = 0  # Batches.

    @classmethod
    def total(cls, parts: Iterable[Sequence[Any]]) -> Self:
        """Adds in order. `sum` would not give the same bits on every Python."""
        return cls(*(reduce(operator.add, column) for column in zip(*parts, strict=True)))

    @property
    def mean_by_samples(self) -> float | None:
        return self.by_samples / self.samples if self.samples else None

    @property
    def mean(self) -> float | None:
        """The loss that all the samples would have as one batch. None if no target counts."""
        if self.unknown_divisors:
            return self.mean_by_samples
        return self.by_divisor / self.divisor if self.divisor else None


class BatchLoss:
    """Runs the model and its loss on a batch. In training, call `sums` only after `loss.backward()`."""

    output: Any
    loss: Tensor

    def __init__(self, batch: Batch, model: nn.Module, loss_fn: Loss, *, is_training: bool) -> None:
        self.batch = batch
        self.terms: list[Term] = []
        self.is_plain = False  # Cross entropy on a class a sample.
        # Otherwise the model may compute the loss, and is watched too.
        is_pair = type(batch) is Pair and not needs_targets(model)
        if is_pair:
            self.output = batch.output_of(model)
            if _is_plain(self.output, targets := batch.targets, loss_fn):  # Too common to pay for a watch.
                self.loss, self.is_plain = loss_fn(self.output, targets), True
                return
        watch = LossWatch(is_training=is_training)
        with torch.set_grad_enabled(torch.is_grad_enabled()), watch:  # The watch may turn gradients on.
            if not is_pair:
                self.output = batch.output_of(model)
            in_model = len(watch.terms)
            watch.paired = [each for each in (self.output, batch.targets) if isinstance(each, Tensor)]
            self.loss = batch.loss_of(self.output, loss_fn)
        self.terms = watch.terms[in_model:] or watch.terms
        self._is_one_call = self.loss is watch.last_result
        if watch.leaves and self.loss.requires_grad:
            torch.autograd.grad(self.loss, watch.leaves, allow_unused=True)

    @cached_property
    def plain_count(self) -> int | None:
        """Of the targets that are not ignored, if it `is_plain`."""
        return self.batch.size - self.batch.targets.tolist().count(IGNORED) if self.is_plain else None

    def reads_as_logits(self, scores: object) -> bool:
        """Whether the loss took these very values as a logit for each yes or no."""
        read = (term.scores.flatten() for term in self.terms if THRESHOLDS.get(term.function) == 0)
        return isinstance(scores, Tensor) and any(each.equal(scores.flatten().to(each)) for each in read)

    def sums(self, value: float) -> LossSums:
        """`value` is that of `loss`."""
        count = self.plain_count
        return _sums(self.batch.size, value, *(self._divide(value) if count is None else (count, value * count)))

    def unread_divisor(self) -> Tensor | None:
        """That of `sums`, on the device, with -1 for an unknown one. None if finding it takes reading values."""
        if self.is_plain:
            return (self.batch.targets != IGNORED).sum(dtype=torch.float64)  # type: ignore[no-any-return]
        if len(self.terms) != 1:
            return self.loss.new_full((), -1, dtype=torch.float64)
        return self.terms[0].shares.sum(dtype=torch.float64) if self.terms[0].is_mean else None

    def _divide(self, value: float) -> tuple[float | None, float]:
        """The divisor, if it is known, and the loss before the division."""
        if len(self.terms) != 1 or (used := self.terms[0].unmasked) is None:
            return None, 0.0
        term = self.terms[0]
        divisor = float((term.shares * used).sum(dtype=torch.float64))
        if term.is_mean or not (divisor or self._is_one_call):
            return divisor, value * divisor
        total = float((term.result[used] if term.result.shape == used.shape else term.result).sum(dtype=torch.float64))
        tolerance = max(1e-4, 4 * torch.finfo(term.result.dtype).eps)
        if not self._is_one_call and math.isclose(value * divisor, total, rel_tol=tolerance):
            return divisor, value * divisor
        if term.options.get("reduction") != "batchmean" and math.isclose(value, total, rel_tol=tolerance):
            return self.batch.size, value  # A sum, which is reported for a sample.
        return None, 0.0


def _sums(size: int, value: float, divisor: float | None, total: float) -> LossSums:
    if divisor is None:
        return LossSums(size, value * size, unknown_divisors=1)
    if divisor:
        return LossSums(size, value * size, divisor, total)
    return LossSums() if math.isnan(value) else LossSums(size, value * size)  # A mean of no targets is NaN.


class EpochSums:
    """Adds batches' losses in order. On a GPU, reading a number waits for all queued work, so that is put off."""

    def __init__(self) -> None:
        self._parts: list[LossSums] = []
        self._unread: list[tuple[int, Tensor]] = []  # A batch's size, and its loss and divisor.

    def add(self, scored: BatchLoss, value: float | None = None) -> None:
        """`value` is that of its loss, if that has been read."""
        if value is None and not scored.loss.is_cpu and (divisor := scored.unread_divisor()) is not None:
            self._unread.append((scored.batch.size, torch.stack([scored.loss.detach().double().view(()), divisor])))
        else:
            self._read()
            self._parts.append(scored.sums(scored.loss.item() if value is None else value))

    def total(self) -> LossSums:
        self._read()
        return LossSums.total(self._parts)

    def _read(self) -> None:
        if self._unread:
            sizes, numbers = zip(*self._unread, strict=True)
            self._unread = []
            for size, (value, divisor) in zip(sizes, torch.stack(numbers).tolist(), strict=True):
                self._parts.append(_sums(size, value, None if divisor < 0 else divisor, value * divisor))


def _is_plain(output: object, targets: Tensor, loss_fn: Loss) -> bool:
    if type(loss_fn) is nn.CrossEntropyLoss:
        if loss_fn.weight is not None or (loss_fn.reduction, loss_fn.ignore_index) != ("mean", IGNORED):
            return False
    elif loss_fn is not functional.cross_entropy:
        return False
    return isinstance(output, Tensor) and output.ndim == 2 and targets.ndim == 1 and targets.dtype == torch.int64
