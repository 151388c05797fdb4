"""The operations of a Program. The commonest have their gradients written out, and the rest are left to autograd."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from pbbackend.training.engines.fused._program import Backward, Own, Shared, Step, Term, Value


@functools.lru_cache(maxsize=16)
def _ones(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(count, dtype=dtype, device=device)


@dataclass(frozen=True)
class Linear:
    """`source @ weight.T + bias`, or with `is_transposed`, `source @ weight + bias`."""

    source: Value
    weight: Own
    bias: Own | None
    is_transposed: bool = False

    def run(self, step: Step) -> tuple[Tensor, Backward]:
        source, weight = step.values[self.source.index], step.own[self.weight.name]
        bias = None if self.bias is None else step.own[self.bias.name]
        weight = weight.mT if self.is_transposed else weight
        is_flat = not step.stacked and source.ndim == 2
        rows = source if is_flat else source.reshape(*step.stacked, -1, source.shape[-1])
        multiply = torch.bmm if step.stacked else torch.mm
        if bias is None:
            result = step.compute(multiply, rows, weight.mT)
        elif step.stacked:
            result = step.compute(torch.baddbmm, bias.unsqueeze(1), rows, weight.mT)
        else:
            result = step.compute(torch.addmm, bias, rows, weight.mT)

        def backward(gradient: Tensor) -> None:
            gradient = gradient if is_flat else gradient.reshape(result.shape)
            if self.source.needs_gradient:
                passed = step.compute(multiply, gradient, weight)
                step.send_back(self.source, passed if is_flat else passed.view(source.shape))
            columns = gradient.mT
            if self.weight.needs_gradient:
                step.terms[self.weight.name].append(
                    Term(rows.mT, gradient) if self.is_transposed else Term(columns, rows)
                )
            if self.bias is not None and self.bias.needs_gradient:
                term = (
                    Term(step.compute(torch.sum, gradient, 1))
                    if step.stacked
                    else Term(columns, _ones(rows.shape[0], rows.dtype, rows.device))
                )
                step.terms[self.bias.name].append(term)

        return result if is_flat else result.view(*source.shape[:-1], -1), backward


@dataclass(frozen=True)
class Relu:
    source: Value

    def run(self, step: Step) -> tuple[Tensor, Backward]:
        result = step.compute(torch.clamp_min, step.values[self.source.index], 0)

        def backward(gradient: Tensor) -> None:
            step.send_back(self.source, step.compute(torch.mul, gradient, step.compute(torch.sign, result)))

        return result, backward


@dataclass(frozen=True)
class Reshape:
    source: Value
    shape: tuple[int, ...]  # Of a sample.

    def run(self, step: Step) -> tuple[Tensor, Backward]:
        source = step.values[self.source.index]
        result = source.reshape(source.shape[0], *self.shape)
        return result, lambda gradient: step.send_back(self.source, gradient.reshape(source.shape))


@dataclass(frozen=True)
class Dropout:
    """Each client draws its mask as torch's own dropout would on the CPU."""

    source: Value
    share: float
    mask_shape: tuple[int, ...]  # For a sample.

    def run(self, step: Step) -> tuple[Tensor, Backward]:
        source = step.values[self.source.index]
        kept = source.new_ones(source.shape[0], *self.mask_shape)
        for rows, generator in zip(step.by_client(kept), step.generators, strict=False):
            step.change(rows.bernoulli_, 1 - self.share, generator=generator)
        mask = step.compute(torch.div, kept, 1 - self.share)

        def backward(gradient: Tensor) -> None:
            step.send_back(self.source, step.compute(torch.mul, gradient, mask))

        return step.compute(torch.mul, source, mask), backward


@dataclass(frozen=True)
class Replay:
    """A call of torch's own function. `sources` are the values and the clients' tensors among its arguments.

    A function that keeps rows apart is called once: as it is, or with the clients as a further dimension against which
    their own tensors broadcast. Any other is called for each client.
    """

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    sources: tuple[Value | Own, ...]
    how: Literal["once", "broadcast", "each"]

    def run(self, step: Step) -> tuple[Tensor, Backward]:
        tensors = {
            source: step.values[source.index] if isinstance(source, Value) else step.own[source.name]
            for source in self.sources
        }
        leaves = {
            source: tensor.detach().requires_grad_() for source, tensor in tensors.items() if source.needs_gradient
        }
        tensors |= leaves
        with torch.enable_grad():
            if self.how == "once" or not step.stacked:
                result = self._call(tensors)
            else:
                result = self._broadcast(step, tensors) if self.how == "broadcast" else self._call_each(step, tensors)

        def backward(gradient: Tensor) -> None:
            for source, found in zip(leaves, gradients_of(result, gradient, list(leaves.values())), strict=True):
                if found is not None:
                    step.send_back(source, found)

        return result.detach(), backward

    def _call(self, tensors: Mapping[Any, Tensor]) -> Tensor:
        def filled(argument: Any) -> Any:
            if isinstance(argument, Value | Own):
                return tensors[argument]
            if type(argument) in (tuple, list):
                return type(argument)(map(filled, argument))
            return argument.tensor if isinstance(argument, Shared) else argument

        return self.function(*filled(self.args), **{name: filled(each) for name, each in self.kwargs.items()})

    def _broadcast(self, step: Step, tensors: Mapping[Value | Own, Tensor]) -> Tensor:
        clients = len(step.counts)
        rank = max(tensor.ndim for source, tensor in tensors.items() if isinstance(source, Value))
        widened = {
            source: torch.unflatten(tensor, 0, (clients, -1))
            if isinstance(source, Value)
            else tensor.view(clients, *[1] * (rank + 1 - tensor.ndim), *tensor.shape[1:])
            for source, tensor in tensors.items()
        }
        return self._call(widened).flatten(0, 1)

    def _call_each(self, step: Step, tensors: Mapping[Value | Own, Tensor]) -> Tensor:
        columns = [
            step.by_client(each) if isinstance(source, Value) else each.unbind() for source, each in tensors.items()
        ]
        width, parts = max(step.counts), []
        for own in zip(*columns, strict=True):
            parts.append(rows := self._call(dict(zip(tensors, own, strict=True))))
            if len(rows) < width:
                parts.append(rows[:1].detach().expand(width - len(rows), *rows.shape[1:]))
        return torch.cat(parts)


class _WithGradient(torch.autograd.Function):
    """A number whose gradient is the given one. Handing that to autograd itself would import sympy, which is slow."""

    @staticmethod
    def forward(context: Any, result: Tensor, gradient: Tensor) -> Tensor:
        context.gradient = gradient
        return result.new_zeros(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, None]:
        return context.gradient, None


def gradients_of(result: Tensor, gradient: Tensor, leaves: list[Tensor]) -> tuple[Tensor | None, ...]:
    with torch.enable_grad():
        return torch.autograd.grad(_WithGradient.apply(result, gradient), leaves, allow_unused=True)  # type: ignore[no-untyped-call]
