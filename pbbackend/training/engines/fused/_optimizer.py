"""The config's optimizer for a stack of clients, with each one's correction. Plain SGD stores no gradient."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pbbackend.config import Config
from pbbackend.training.correction import Correction
from pbbackend.training.engines.fused._program import Step, Term
from pbbackend.training.exchange import Exchange, Role

_BETAS, _EPSILON = (0.9, 0.999), 1e-8  # Those of torch's Adam.


def first_clients(stacked: Tensor, count: int) -> Tensor:
    """As a Step has it."""
    return stacked[:count] if count > 1 else stacked[0]


class _Pull(NamedTuple):
    """The corrections for one parameter."""

    start: Tensor
    proximals: Tensor | None
    shifts: Tensor | None


class StackOptimizer:
    def __init__(self, config: Config, lr: float, tensors: Mapping[str, Tensor]) -> None:
        self._kind, self._momentum = config.train.optimizer, config.train.momentum
        self._lr, self._weight_decay = lr, config.train.weight_decay
        self._tensors = tensors
        self._pulls: dict[str, _Pull] = {}
        self._states: dict[tuple[str, str], Tensor] = {}

    def correct(self, corrections: Sequence[Correction], start: Tensor, exchange: Exchange) -> None:
        """`start` is the flat parameters that the clients downloaded, on the device. Their corrections go there too."""
        proximals = shifts = None
        if any(each.proximal for each in corrections):
            proximals = start.new_tensor([each.proximal for each in corrections])
        if any(each.shift is not None for each in corrections):
            shifts = torch.stack(
                [
                    torch.zeros_like(start) if it.shift is None else it.shift.to(start, non_blocking=it.shift.is_cpu)
                    for it in corrections
                ]
            )
        for name, entry in exchange.untied() if proximals is not None or shifts is not None else ():
            if entry.role is Role.PARAMETER:
                self._pulls[name] = _Pull(
                    start[entry.place].view(entry.shape),
                    None if proximals is None else proximals.view(-1, *[1] * len(entry.shape)),
                    None if shifts is None else shifts[:, entry.place].view(len(shifts), *entry.shape),
                )

    def has_pull_outside(self, names: Collection[str]) -> bool:
        """Whether a correction would move some other parameter, which `step` leaves alone."""
        return any(
            (shifts is not None and shifts.any()) or (proximals is not None and (self._tensors[name] != start).any())
            for name, (start, proximals, shifts) in self._pulls.items()
            if name not in names
        )

    def step(self, step: Step) -> None:
        """Adds the corrections to `step.terms`. A parameter that has no terms is left alone."""
        clients = len(step.counts)
        for name, terms in step.terms.items():
            weights = step.own[name]
            if (pull := self._pulls.get(name)) is not None:
                if pull.proximals is not None:
                    terms.append(Term(distance := step.compute(torch.sub, weights, pull.start)))
                    step.change(distance.mul_, first_clients(pull.proximals, clients))
                if pull.shifts is not None:
                    terms.append(Term(first_clients(pull.shifts, clients)))
            if self._kind != "sgd":
                self._step_adam(step, name, weights, terms)
            elif self._momentum:
                step.change((velocity := self._state("velocity", name, clients)).mul_, self._momentum)
                self._add_gradient(step, velocity, weights, terms, 1.0)
                step.change(weights.add_, velocity, alpha=-self._lr)
            else:
                self._add_gradient(step, weights, weights, terms, -self._lr)

    def _add_gradient(self, step: Step, target: Tensor, weights: Tensor, terms: Sequence[Term], factor: float) -> None:
        if self._weight_decay and self._kind != "adamw":  # First, since the target may be the weights.
            step.change(target.add_, weights, alpha=factor * self._weight_decay)
        for term in terms:
            term.add_to(target, factor, step)

    def _step_adam(self, step: Step, name: str, weights: Tensor, terms: Sequence[Term]) -> None:
        gradient, mean, square, steps = (
            self._state(kind, name, len(step.counts)) for kind in ("gradient", "mean", "square", "steps")
        )

        def update() -> None:
            if self._kind == "adamw":
                weights.mul_(1 - self._lr * self._weight_decay)
            mean.lerp_(gradient, 1 - _BETAS[0])
            square.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
            steps.add_(1)  # They differ between clients from the second epoch on.
            first, second = ((1 - beta**steps).to(weights) for beta in _BETAS)
            weights.addcdiv_(mean, square.sqrt().div_(second.sqrt()).add_(_EPSILON).mul_(first), value=-self._lr)

        step.change(gradient.zero_)
        self._add_gradient(step, gradient, weights, terms, 1.0)
        step.change(update)

    def _state(self, kind: str, name: str, clients: int) -> Tensor:
        if (kind, name) not in self._states:
            like = self._tensors[name]
            counts = like.new_zeros(len(like), *[1] * (like.ndim - 1), dtype=torch.float64)
            self._states[kind, name] = counts if kind == "steps" else torch.zeros_like(like)
        return first_clients(self._states[kind, name], clients)
