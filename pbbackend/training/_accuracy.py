"""Counts the targets that an output gets right, reading the output as its loss does."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pbbackend.training._batch_loss import BatchLoss
from pbbackend.training._forward import loss_of
from pbbackend.training._loss_watch import OVER_CLASSES, THRESHOLDS, Term
from pbbackend.training.batch import Loss

NOT_CLASSES = "the targets are not classes"
_FEWEST_MATCHED = 8


class Count(NamedTuple):
    correct: int
    targets: int


class NoAccuracy(Exception):
    """The message says why."""


def count_correct(scored: BatchLoss, loss_fn: Loss) -> Count:
    """Raises NoAccuracy."""
    output, targets = scored.output, scored.batch.targets
    if scored.plain_count is not None:
        return Count(int((output.argmax(1) == targets).sum()), scored.plain_count)
    are_whole = isinstance(targets, Tensor) and not targets.is_floating_point()
    terms = [term for term in scored.terms if term.has_class_numbers]
    if not terms and are_whole:  # More targets than the batch has are its classes, spread out as one-hot rows.
        terms = [each for each in scored.terms if each.function in THRESHOLDS]
        terms = terms if 0 < sum(term.targets.numel() for term in terms) <= targets.numel() else []
    elif not terms:
        terms = [term for term in scored.terms if term.function in THRESHOLDS or term.function in OVER_CLASSES]
    if are_whole and any(_matches_samples(term, targets) for term in terms):
        raise NoAccuracy("the loss matches a batch's samples with each other, and not with their targets")
    if len(terms) == 1:
        return _count_term(terms[0], output)
    if terms and isinstance(targets, Tensor) and sum(term.targets.numel() for term in terms) <= targets.numel():
        counts = [_count_term(term, None) for term in terms]  # A loop over samples or steps.
        return Count(*map(sum, zip(*counts, strict=True)))
    if terms:
        raise NoAccuracy(f"the loss scores {len(terms)} classifications, and any of them could be meant")
    if not are_whole:
        raise NoAccuracy(NOT_CLASSES)
    return _count_by_trial(output, targets, loss_fn)


def _matches_samples(term: Term, targets: Tensor) -> bool:
    """A contrastive loss has a class for each sample, and each of those classes once."""
    count = term.targets.numel()
    if count < _FEWEST_MATCHED or term.scores.shape != (count, count) or not term.has_class_numbers:
        return False
    return len(set(term.targets.tolist())) == count and len(set(targets.flatten().tolist())) < targets.numel()


def _count_term(term: Term, output: Any) -> Count:
    scores, targets, used = term.scores, term.targets, term.unmasked
    if used is None:
        raise NoAccuracy("the loss leaves out the targets that it fits best, which may or may not be padding")
    if term.function in THRESHOLDS:
        if (weight := term.options.get("weight")) is not None:
            used = used & (weight != 0)
        if not ((targets == 0) | (targets == 1) | ~used).all():
            raise NoAccuracy(NOT_CLASSES)
        return _count((scores > THRESHOLDS[term.function]) == targets, used)
    if _is_adjusted(scores, output):
        scores = output
    axis = min(1, scores.ndim - 1)
    return _count(scores.argmax(axis) == (targets if term.has_class_numbers else targets.argmax(axis)), used)


def _is_adjusted(scores: Tensor, output: Any) -> bool:
    """True if the loss added priors or margins to the output, which predictions do not have. Not if it negated it."""
    if not isinstance(output, Tensor) or output.ndim != 2 or output.shape != scores.shape:
        return False
    return bool(((output - output.mean(0)) * scores).nan_to_num(0, 0, 0).sum(dtype=torch.float64) >= 0)


def _count(is_right: Tensor, used: Tensor) -> Count:
    return Count(int((is_right & used).sum()), int(used.sum()))


# A loss that calls none of torch's classification losses is tried on made-up outputs, to see what it rewards.


def _count_by_trial(output: Any, targets: Tensor, loss_fn: Loss) -> Count:
    counts: list[Count] = []
    for scores, in_output in _tensors_of(output):

        def loss_at(made_up: Tensor, targets: Tensor, in_output: Callable[[Tensor], Any] = in_output) -> Tensor:
            return loss_of(in_output(made_up), targets, loss_fn)

        try:
            counts += (_as_yes_or_no if scores.numel() == targets.numel() else _as_classes)(scores, targets, loss_at)
        except Exception:  # The user's loss need not take a made-up output.
            continue
    if len(counts) != 1:
        raise NoAccuracy("the loss does not read any one part or axis of the output as scores of the targets' classes")
    return counts[0]


def _tensors_of(output: Any) -> Iterator[tuple[Tensor, Callable[[Tensor], Any]]]:
    """Each tensor, with a function that gives the output with another in its place."""

    def replaced(key: Any, tensor: Tensor) -> Any:
        if not isinstance(output, tuple):
            other: MutableMapping[Any, Any] = copy.copy(output)
            other[key] = tensor
            return other
        return getattr(output, "_make", tuple)([*output[:key], tensor, *output[key + 1 :]])

    if isinstance(output, Tensor):
        yield output, lambda tensor: tensor
    elif isinstance(output, Mapping | tuple | list):
        for key, item in output.items() if isinstance(output, Mapping) else enumerate(output):
            if isinstance(item, Tensor) and item.is_floating_point():
                yield item, partial(replaced, key)


def _as_classes(scores: Tensor, targets: Tensor, loss_at: Loss) -> Iterator[Count]:
    """The axis of classes is that along which raising the target's score helps most. Padding has no gradient."""
    axes = [axis for axis in range(scores.ndim) if scores.shape[:axis] + scores.shape[axis + 1 :] == targets.shape]
    if not axes:
        return
    even = torch.full_like(scores, 0.5).requires_grad_()
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(loss_at(even.clone(), targets), even)
    for axis in axes:
        lowest, used = gradient.min(axis), (gradient != 0).any(axis)
        is_alone = (gradient == lowest.values.unsqueeze(axis)).sum(axis) == 1
        if used.any() and ((lowest.indices == targets) & is_alone)[used].all():
            yield _count(scores.argmax(axis) == targets, used)


def _as_yes_or_no(scores: Tensor, targets: Tensor, loss_at: Loss) -> Iterator[Count]:
    """The threshold is the output for which yes and no cost the same: 0.5 for a probability, and 0 for a logit."""

    def lead_of_yes(value: float) -> float:
        no, yes = (loss_at(torch.full_like(scores, value), torch.full_like(targets, label)) for label in (0, 1))
        return float((no - yes) / (no.abs() + yes.abs()))

    if ((targets == 0) | (targets == 1)).all():
        for threshold in 0.5, 0.0:
            if abs(lead_of_yes(threshold)) < 1e-5 < lead_of_yes(threshold + 0.25):
                yield Count(int(((scores.reshape(targets.shape) > threshold) == targets).sum()), targets.numel())
                return
