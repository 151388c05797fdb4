"""How a batch enters the model and is scored. The trainer and the evaluator know a batch only by `Batch`."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from pbbackend._util.samples import target_key
from pbbackend.training import _forward

Loss = Callable[[Any, Any], Tensor]
Collate = Callable[[list[Any]], Any]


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
        return _forward.call(model, self.x, self.y)

    def loss_of(self, output: Any, loss_fn: Loss) -> Tensor:
        return _forward.loss_of(output, self.y, loss_fn)


class Items(tuple[Any, ...]):
    """Inputs of any kind, and then the targets. A single item is an input."""

    size: int

    @property
    def targets(self) -> Any:
        return self[-1] if len(self) > 1 else None

    def output_of(self, model: nn.Module) -> Any:
        return _forward.call(model, self[:-1] if len(self) > 2 else self[0], self.targets)

    def loss_of(self, output: Any, loss_fn: Loss) -> Tensor:
        return _forward.loss_of(output, self.targets, loss_fn)


class Fields(dict[Any, Any]):
    """Named inputs, with any targets among them."""

    size: int

    @property
    def targets(self) -> Any:
        return self.get(target_key(self))

    def output_of(self, model: nn.Module) -> Any:
        return _forward.call_with_fields(model, self)

    def loss_of(self, output: Any, loss_fn: Loss) -> Tensor:
        return _forward.loss_of(output, self.targets, loss_fn)


def as_batch(value: Any, size: int) -> Batch:
    """`value` is what a collate function or a callback made of `size` samples. The batch is still a tuple or a dict."""
    if isinstance(value, Mapping):
        batch: Fields | Items = Fields(value)
    elif not isinstance(value, tuple | list):
        batch = Items([value])
    elif len(value) == 2 and all(isinstance(part, Tensor) and part.shape[:1] == (size,) for part in value):
        return Pair(*value)
    else:
        batch = Items(value)
    batch.size = size
    return batch


def to_device(value: Any, device: torch.device | str) -> Any:
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = (to_device(item, device) for item in value)
        return getattr(value, "_make", type(value))(items)
    return value


def type_for_floats(model: nn.Module, output_for: Callable[[torch.dtype], object]) -> torch.dtype:
    """float32, unless the model takes only float64."""
    has_float64 = any(each.dtype == torch.float64 for each in (*model.parameters(), *model.buffers()))
    return _first_taken(output_for, torch.float64) if has_float64 else torch.float32


def type_for_bytes(output_for: Callable[[torch.dtype], object]) -> torch.dtype:
    """Few layers take uint8. It becomes float32, unless the model takes only integers, as an embedding does."""
    return _first_taken(output_for, torch.int64)


def _first_taken(output_for: Callable[[torch.dtype], object], other: torch.dtype) -> torch.dtype:
    for dtype in torch.float32, other:
        with contextlib.suppress(Exception), torch.no_grad():
            output_for(dtype)
            return dtype
    return torch.float32
