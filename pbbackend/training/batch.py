"""How a batch enters the model and is scored. The trainer and the evaluator know a batch only by `Batch`."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

Loss = Callable[[Any, Any], Tensor]


class Batch(Protocol):
    """Some samples, on the training device. `Samples.batches` makes them."""

    @property
    def size(self) -> int:
        """How many samples it holds."""

    @property
    def targets(self) -> Any:
        """What the output is scored against: a tensor, a tuple or dict of them, or None if it has none."""

    def output_of(self, model: nn.Module) -> Any: ...

    def loss_of(self, output: Any, loss_fn: Loss) -> Tensor:
        """The mean over its samples."""


class Pair(NamedTuple):
    """Inputs and targets, with a row a sample."""

    x: Tensor
    y: Tensor

    @property
    def size(self) -> int:
        return len(self.y)

    @property
    def targets(self) -> Tensor:
        return self.y

    def output_of(self, model: nn.Module) -> Any:
        return model(self.x)

    def loss_of(self, output: Any, loss_fn: Loss) -> Tensor:
        return loss_fn(output, self.y)
