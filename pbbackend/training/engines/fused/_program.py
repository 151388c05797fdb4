"""A model's forward pass as a list of operations, and one step of a stack of clients through it.

A value has the rows of all the clients' batches, one client after the other. Shorter batches are padded with copies of
a sample, which get no gradient. A client's tensor has the clients as its first dimension, unless there is only one.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Unsupported(Exception):
    """The fused engine cannot show that it would do what the reference does. The message follows "because"."""


@dataclass(frozen=True)
class Value:
    """The model's input, which is 0, or the result of an operation."""

    index: int
    needs_gradient: bool


@dataclass(frozen=True)
class Own:
    """A parameter or a buffer, of which each client has its own."""

    name: str
    needs_gradient: bool


@dataclass(frozen=True)
class Shared:
    """A tensor that is the same for all clients, and that nothing changes."""

    identity: int
    tensor: Tensor = field(compare=False)


class Term(NamedTuple):
    """Part of a tensor's gradient: `left`, or the product `left @ right`, which need never be stored."""

    left: Tensor
    right: Tensor | None = None

    def add_to(self, target: Tensor, factor: float, step: "Step") -> None:
        if self.right is None:
            step.change(target.add_, self.left, alpha=factor)
        else:
            add_product = (target.addmv_, target.addmm_, target.baddbmm_)[self.right.ndim - 1]
            step.change(add_product, self.left, self.right, alpha=factor)


class Step:
    """`counts` has the samples in each client's batch, and `generators` each client's source of dropout masks.

    If all its arithmetic has gone through `compute` and `change`, it can be repeated on another batch of the same
    counts. That makes no tensor and runs almost no Python, which is much of a small model's step.
    """

    def __init__(self, counts: Sequence[int], own: Mapping[str, Tensor], generators: Sequence[torch.Generator]) -> None:
        self.counts = counts
        self.own = own
        self.generators = generators
        self.stacked: tuple[int, ...] = (len(counts),) if len(counts) > 1 else ()  # What `own`'s shapes start with.
        self.values: list[Tensor] = []
        self.gradients: dict[int, Tensor] = {}
        self.terms: defaultdict[str, list[Term]] = defaultdict(list)
        self._calls: list[Callable[[], object]] = []

    def compute(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """For a function that takes `out`."""
        result = function(*args)
        self._calls.append(partial(function, *args, out=result))
        return result

    def change(self, function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """For a function that works in place."""
        self._calls.append(call := partial(function, *args, **kwargs))
        call()

    def repeat(self) -> None:
        for call in self._calls:
            call()

    def by_client(self, value: Tensor) -> list[Tensor]:
        """Views of each client's rows, without the padding."""
        if not self.stacked:
            return [value]
        return [rows[:count] for rows, count in zip(value.chunk(len(self.counts)), self.counts, strict=True)]

    def send_back(self, source: Value | Own, gradient: Tensor) -> None:
        if isinstance(source, Own):
            self.terms[source.name].append(Term(gradient))
        else:
            earlier = self.gradients.get(source.index)
            self.gradients[source.index] = gradient if earlier is None else self.compute(torch.add, earlier, gradient)


Backward = Callable[[Tensor], None]  # Takes the gradient of an operation's result, and must not change it.


class Operation(Protocol):
    def run(self, step: Step) -> tuple[Tensor, Backward]: ...


@dataclass(frozen=True)
class Program:
    operations: tuple[Operation, ...]
    output: Value
    output_shape: tuple[int, ...]  # This and the next two are for one sample.
    multiplications: int
    numbers: int  # In all its values.
    needs_autograd: bool

    def forward(self, step: Step, inputs: Tensor) -> tuple[Tensor, Backward]:
        """Going backward fills `step.terms`, and changes no parameter."""
        step.values.append(inputs)
        tape = []
        for operation in self.operations:
            value, back = operation.run(step)
            step.values.append(value)
            tape.append(back)

        def backward(gradient: Tensor) -> None:
            step.gradients[self.output.index] = gradient
            while tape:
                index, back = len(tape), tape.pop()
                if (found := step.gradients.pop(index, None)) is not None:
                    back(found)

        return step.values[self.output.index], backward
