"""Which of a model's tensors travel between the server and a client, and in what form."""

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from pbbackend.errors import ConfigError
from pbbackend.training.task import Rejected


class Weights(NamedTuple):
    """All that travels, as flat vectors. In an update, `parameters` is their change and `buffers` their values."""

    parameters: Tensor  # float32, or float64 if the model has any.
    buffers: Tensor  # float64, which holds counters exactly.


class Download(NamedTuple):
    """One version of the global model, as clients get it."""

    weights: Weights
    instructions: Mapping[str, Any]  # From the strategy, for every client and its client half.

    def to_message(self) -> dict[str, Any]:
        """Checkpoints hold it in this form too."""
        return {"weights": self.weights, "broadcast": self.instructions}

    @classmethod
    def from_message(cls, message: Mapping[str, Any]) -> Self:
        return cls(Weights(*message["weights"]), message["broadcast"])


class Role(enum.IntEnum):
    """How a tensor travels. The value is the place of its vector in `Weights`."""

    PARAMETER = 0  # Comes back as its change, which the strategy optimises.
    BUFFER = 1  # Comes back as its value, which is averaged.

    @classmethod
    def of(cls, tensor: Tensor) -> "Role":
        return cls.PARAMETER if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() else cls.BUFFER


class Entry(NamedTuple):
    """One tensor of the state_dict."""

    role: Role
    start: int  # In its vector.
    shape: tuple[int, ...]
    dtype: str
    is_tied: bool  # To an earlier entry, whose place it shares.
    has_infinities: bool  # In the newly built model. An attention mask may have them.

    @property
    def place(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    def view(self, weights: Weights) -> Tensor:
        return weights[self.role][self.place].view(self.shape)


@dataclass(frozen=True)
class Exchange:
    entries: dict[str, Entry]

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """Raises ConfigError for a model that cannot be averaged."""
        registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        entries: dict[str, Entry] = {}
        first: dict[int, Entry] = {}
        ends = dict.fromkeys(Role, 0)
        for name, tensor in model.state_dict(keep_vars=True).items():
            _check_tensor(name, tensor, is_registered=id(tensor) in registered)
            if id(tensor) in first:
                entries[name] = first[id(tensor)]._replace(is_tied=True)
                continue
            role, dtype = Role.of(tensor), str(tensor.dtype).removeprefix("torch.")
            # The sum makes no copy, and is finite for nearly every tensor.
            has_infinities = not math.isfinite(tensor.detach().sum()) and bool(tensor.isinf().any())
            entry = Entry(role, ends[role], tuple(tensor.shape), dtype, False, has_infinities)
            entries[name] = first[id(tensor)] = entry
            ends[role] += tensor.numel()
        if not ends[Role.PARAMETER]:
            raise ConfigError("the model has no parameters to train")
        return cls(entries)

    def to_message(self) -> dict[str, Any]:
        return dict(self.entries)

    @classmethod
    def from_message(cls, message: Mapping[str, Any]) -> Self:
        return cls({name: Entry(Role(role), *rest) for name, (role, *rest) in message.items()})

    def untied(self) -> Iterator[tuple[str, Entry]]:
        """Each tensor once, under its first name."""
        return ((name, entry) for name, entry in self.entries.items() if not entry.is_tied)

    @property
    def model_bytes(self) -> int:
        return sum(math.prod(entry.shape) * getattr(torch, entry.dtype).itemsize for _, entry in self.untied())

    def empty(self) -> Weights:
        sizes = dict.fromkeys(Role, 0) | {entry.role: entry.place.stop for _, entry in self.untied()}
        is_double = any(entry.role is Role.PARAMETER and entry.dtype == "float64" for _, entry in self.untied())
        return Weights(
            torch.empty(sizes[Role.PARAMETER], dtype=torch.float64 if is_double else torch.float32),
            torch.empty(sizes[Role.BUFFER], dtype=torch.float64),
        )

    def gather(self, state: Mapping[str, Tensor], weights: Weights) -> None:
        """Copies a model's tensors into `weights`."""
        for name, entry in self.untied():
            entry.view(weights).copy_(state[name].detach())

    @torch.no_grad()
    def scatter(self, weights: Weights, state: Mapping[str, Tensor]) -> None:
        """Copies `weights` into a model's tensors."""
        for name, entry in self.untied():
            state[name].copy_(_as_dtype(entry.view(weights), state[name].dtype))

    def state_dict(self, weights: Weights) -> dict[str, Tensor]:
        """In the model's own dtypes. Where those are the vectors', the tensors are views."""
        return {
            name: _as_dtype(entry.view(weights), getattr(torch, entry.dtype)) for name, entry in self.entries.items()
        }

    @torch.no_grad()
    def write_update(self, state: Mapping[str, Tensor], start: Weights, update: Weights) -> None:
        """Fills `update` from a trained model's tensors. Raises Rejected, naming the tensor, if they do not fit."""
        for name in sorted(state.keys() ^ self.entries.keys(), key=str):
            raise Rejected(f"its weights lack {name}" if name in self.entries else f"the model has no {name}")
        for name, entry in self.untied():
            tensor, before, out = state[name], entry.view(start), entry.view(update)
            if not isinstance(tensor, Tensor) or tensor.shape != entry.shape:
                found = f"has shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else "is not a tensor"
                raise Rejected(f"its {name} {found}, but the model's has shape {entry.shape}")
            if entry.role is Role.BUFFER:
                out.copy_(tensor)
                continue
            if tensor.dtype == out.dtype and tensor.is_cpu:
                torch.sub(tensor, before, out=out)
            else:
                # From what the client was given: in a narrower dtype, that is not quite the global value.
                torch.sub(tensor.to(out), before.to(getattr(torch, entry.dtype)).to(out), out=out)
            if entry.has_infinities:  # Subtracting an infinity from itself gives NaN.
                out[tensor.to(out) == before] = 0


def _check_tensor(name: str, tensor: Tensor, *, is_registered: bool) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ConfigError(f"the model's {name} is lazy: run one batch through it before returning it")
    if not is_registered or tensor.is_complex() or tensor.layout != torch.strided or tensor.is_quantized:
        raise ConfigError(f"the model's {name} cannot be averaged: only dense, real parameters and buffers can")
    if not tensor.is_floating_point() and not torch.equal(tensor.double().to(tensor.dtype), tensor):
        raise ConfigError(f"the model's {name} holds integers past 2**53: register it with persistent=False")


def _as_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.dtype == dtype:
        return values
    return values.to(dtype) if dtype.is_floating_point else values.round().to(dtype)
