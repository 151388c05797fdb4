"""Which of a model's tensors travel between the server and a client, and in what form."""

import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from pbbackend._runfolder import state_files
from pbbackend.errors import BadType, ConfigError
from pbbackend.training import _extra_state
from pbbackend.training._sorting import Sorting
from pbbackend.training._spectral_norm import SingularVectors
from pbbackend.training.task import Rejected

_ALIGNMENT = 64  # In bytes. Alignment changes the last bits of sums.


class Weights(NamedTuple):
    """All that travels, as flat vectors. In an update, `parameters` is their change and `buffers` their values."""

    parameters: Tensor  # float32, or float64 if the model has any.
    buffers: Tensor  # float64, which holds counters exactly.

    def to(self, device: torch.device) -> "Weights":
        """A copy from the CPU does not wait for the work that is queued on the device."""
        return Weights(*(vector.to(device, non_blocking=vector.is_cpu) for vector in self))


def rows_like(weights: Weights, count: int) -> Weights:
    """The form of a slot for that many updates, with no memory behind it. Each row is padded, to be aligned."""
    lengths = (-(-vector.nbytes // _ALIGNMENT) * _ALIGNMENT // vector.itemsize for vector in weights)
    return Weights(*(each.new_empty(()).expand(count, length) for each, length in zip(weights, lengths, strict=True)))


def rows_of(slot: Weights, like: Weights) -> list[Weights]:
    return list(map(Weights, *(rows[:, : len(vector)].unbind() for rows, vector in zip(slot, like, strict=True))))


def add_weights(total: Weights, other: Weights) -> None:
    for vector, added in zip(total, other, strict=True):
        vector.add_(added)


def changes_from(start: Tensor, buffers: Tensor) -> Tensor:
    return torch.where(buffers == start, 0.0, buffers - start)  # A mask may hold infinities.


class Initial(NamedTuple):
    """The model as one stub built it."""

    weights: Weights
    fixed: dict[str, Tensor]  # The frozen tensors, and the values from which each client's local ones start.
    thawed: list[str]  # Frozen parameters that travel after all, since the model itself changes them.

    @classmethod
    def from_message(cls, message: Sequence[Any]) -> Self:
        return cls(Weights(*message[0]), *message[1:])

    @property
    def is_read_by_stubs(self) -> bool:
        return bool(self.fixed or self.thawed)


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


class Staying(NamedTuple):
    """A tensor that does not travel: it is frozen, or each client has its own."""

    is_local: bool
    is_saved: bool  # In the state_dict.
    first_name: str  # Another's, if it is tied to that.
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Exchange:
    entries: dict[str, Entry]  # What travels.
    staying: dict[str, Staying]
    extra_states: dict[str, Any]  # As built. Each is also an entry, of its numbers, or else is local.
    singular_vectors: list[SingularVectors]
    changing_buffers: list[str] = field(default_factory=list)  # Those that training changes. Only with [privacy].

    @classmethod
    def of(cls, model: nn.Module, *, local: Sequence[str] = (), unfrozen: Sequence[str] = ()) -> Self:
        """Takes the config's patterns. Raises ConfigError for a model that cannot be averaged."""
        sorting = Sorting(model, local=local, unfrozen=unfrozen)
        registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        exchange, ends = cls({}, {}, {}, sorting.singular_vectors), dict.fromkeys(Role, 0)
        for name, tensor in sorting.values.items():
            first, stays = sorting.first_names[name], name in sorting.local or name in sorting.frozen
            if name in sorting.extra:
                built = exchange.extra_states[name] = _plain_copy(name, tensor)
                tensor = _extra_state.pack(built, built)
            elif stays or name in sorting.saved:
                _check_tensor(name, tensor, is_registered=id(tensor) in registered, travels=not stays)
            else:
                continue
            role, shape, dtype = Role.of(tensor), tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
            if stays:
                exchange.staying[name] = Staying(name in sorting.local, name in sorting.saved, first, shape, dtype)
            elif first != name:
                exchange.entries[name] = exchange.entries[first]._replace(is_tied=True)
            else:
                # The sum makes no copy, and is finite for nearly every tensor.
                has_infinities = not math.isfinite(tensor.detach().sum()) and bool(tensor.isinf().any())
                exchange.entries[name] = Entry(role, ends[role], shape, dtype, False, has_infinities)
                ends[role] += tensor.numel()
        if not ends[Role.PARAMETER]:
            why = ": all are frozen, or in model.local. model.unfrozen names those that clients unfreeze"
            raise ConfigError(f"the model has no parameters to train{why if exchange.staying else ''}")
        return exchange

    def to_message(self) -> list[Any]:
        return [self.entries, self.staying, self.extra_states, self.singular_vectors, self.changing_buffers]

    @classmethod
    def from_message(cls, message: Sequence[Any]) -> Self:
        entries, staying, extra_states, singular_vectors, changing_buffers = message
        return cls(
            {name: Entry(Role(role), *rest) for name, (role, *rest) in entries.items()},
            {name: Staying(*fields) for name, fields in staying.items()},
            extra_states,
            [SingularVectors(*fields) for fields in singular_vectors],
            changing_buffers,
        )

    @cached_property
    def local_names(self) -> list[str]:
        return [name for name, each in self.staying.items() if each.is_local and each.first_name == name]

    @cached_property
    def frozen_names(self) -> list[str]:
        return [name for name, each in self.staying.items() if not each.is_local and each.first_name == name]

    @cached_property
    def fixed_names(self) -> list[str]:
        """The keys of `Initial.fixed`."""
        return [name for name in (*self.frozen_names, *self.local_names) if name not in self.extra_states]

    def describe(self) -> dict[str, str]:
        """Each tensor in words, for comparing two models."""
        described = {name: f"a {each.role.name.lower()}" for name, each in self.entries.items()}
        described |= {name: "local" if each.is_local else "frozen" for name, each in self.staying.items()}
        forms = self.entries | self.staying
        return {name: f"{forms[name].dtype} {list(forms[name].shape)}, {kind}" for name, kind in described.items()}

    def untied(self) -> Iterator[tuple[str, Entry]]:
        """Each tensor that travels, once, under its first name."""
        return ((name, entry) for name, entry in self.entries.items() if not entry.is_tied)

    @cached_property
    def _sizes(self) -> list[dict[str, int]]:
        return [{name: math.prod(each.shape) for name, each in self.untied() if each.role is role} for role in Role]

    def pieces(self, weights: Weights, role: Role) -> dict[str, Tensor]:
        """Flat views of the tensors of that role. It is quicker than a `view` of each."""
        sizes = self._sizes[role]
        return dict(zip(sizes, weights[role].split_with_sizes([*sizes.values()]), strict=True)) if sizes else {}

    @property
    def model_bytes(self) -> int:
        """Of what travels."""
        return sum(map(self.bytes_of, Role))

    def bytes_of(self, role: Role) -> int:
        """In the model's own dtypes."""
        entries = (entry for _, entry in self.untied() if entry.role is role)
        return sum(math.prod(entry.shape) * getattr(torch, entry.dtype).itemsize for entry in entries)

    def size(self, role: Role) -> int:
        """The length of its vector."""
        return max((entry.place.stop for entry in self.entries.values() if entry.role is role), default=0)

    @property
    def parameters_dtype(self) -> torch.dtype:
        is_double = any(entry.role is Role.PARAMETER and entry.dtype == "float64" for entry in self.entries.values())
        return torch.float64 if is_double else torch.float32

    def empty(self) -> Weights:
        return Weights(
            torch.empty(self.size(Role.PARAMETER), dtype=self.parameters_dtype),
            torch.empty(self.size(Role.BUFFER), dtype=torch.float64),
        )

    def gather(self, state: Mapping[str, Any], weights: Weights) -> None:
        """Copies a model's tensors into `weights`."""
        for name, entry in self.untied():
            entry.view(weights).copy_(self.as_tensor(name, state[name]).detach())

    def as_tensor(self, name: str, value: Any) -> Any:
        """Extra state is packed into its numbers. Raises Rejected if more than those have changed."""
        if name not in self.extra_states:
            return value
        if not _extra_state.has_same_outline(value, self.extra_states[name]):
            raise Rejected(
                f"its {name} has changed in more than its numbers, and so cannot be averaged: add it to model.local"
            )
        return _extra_state.pack(value, self.extra_states[name])

    def extra_state(self, name: str, weights: Weights) -> Any:
        """A new object. A local one is as built."""
        built = self.extra_states[name]
        if name not in self.entries:
            return deepcopy(built)
        return _extra_state.unpack(self.entries[name].view(weights).cpu(), built)

    @torch.no_grad()
    def scatter(self, weights: Weights, state: Mapping[str, Tensor]) -> None:
        """Copies `weights` into a model's tensors."""
        for name, entry in self.untied():
            if name not in self.extra_states:
                state[name].copy_(_as_dtype(entry.view(weights), state[name].dtype))

    def state_dict(self, weights: Weights, fixed: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
        """In the model's own dtypes. Where those are the vectors', the tensors are views. `fixed` is the Initial's."""
        state = {name: _as_dtype(each.view(weights), getattr(torch, each.dtype)) for name, each in self.entries.items()}
        if fixed is not None:
            saved = {name: each.first_name for name, each in self.staying.items() if each.is_saved}
            state |= {name: fixed[first] for name, first in saved.items() if first in fixed}
        return state | {name: self.extra_state(name, weights) for name in self.extra_states}

    def estimate_singular_vectors(self, weights: Weights, fixed: Mapping[str, Tensor]) -> None:
        """Makes the buffers of spectral normalisation fit the weights that clients' updates were combined into."""
        for each in self.singular_vectors:
            if each.u in self.entries and each.v in self.entries:
                names = self.entries.keys() & {each.weight, each.u, each.v}
                each.estimate({**fixed} | {name: self.entries[name].view(weights) for name in names})

    @torch.no_grad()
    def write_update(self, state: Mapping[str, Tensor], start: Weights, update: Weights) -> None:
        """Fills `update` from a trained model's tensors. Raises Rejected, naming the tensor, if they do not fit."""
        for name in sorted((state.keys() - self.staying.keys()) ^ self.entries.keys(), key=str):
            raise Rejected(f"its weights lack {name}" if name in self.entries else f"the model has no {name}")
        for name, entry in self.untied():
            tensor, before, out = self.as_tensor(name, state[name]), entry.view(start), entry.view(update)
            if not isinstance(tensor, Tensor) or tensor.shape != entry.shape:
                found = f"has shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else "is not a tensor"
                raise Rejected(f"its {name} {found}, but the model's has shape {entry.shape}")
            if entry.role is Role.BUFFER:
                out.copy_(tensor)
                continue
            if tensor.dtype == out.dtype and tensor.device == out.device:
                torch.sub(tensor, before, out=out)
            else:
                # From what the client was given: in a narrower dtype, that is not quite the global value.
                torch.sub(tensor.to(out), before.to(getattr(torch, entry.dtype)).to(out), out=out)
            if entry.has_infinities:  # Subtracting an infinity from itself gives NaN.
                out[tensor.to(out) == before] = 0

    def check_finite(self, update: Weights, start: Weights) -> None:
        """Raises Rejected, naming the tensor. A buffer may keep an infinity that it had, as a mask does."""
        if all(math.isfinite(vector.sum()) for vector in update):  # A sum finds either without a copy.
            return
        for name, entry in self.untied():
            values = entry.view(update)
            if entry.role is Role.BUFFER:
                values = values[values != entry.view(start)]
            if not values.isfinite().all():
                raise Rejected(f"its {name} holds {'NaN' if values.isnan().any() else 'an infinity'}")


def _plain_copy(name: str, state: object) -> Any:
    try:
        return state_files.loads(state_files.dumps(state))
    except BadType as error:
        raise ConfigError(f"the model's {name} cannot be saved without pickle: {error}") from None


def _check_tensor(name: str, tensor: Tensor, *, is_registered: bool, travels: bool) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ConfigError(f"the model's {name} is lazy: run one batch through it before returning it")
    if not is_registered or tensor.is_complex() or tensor.layout != torch.strided or tensor.is_quantized:
        raise ConfigError(f"the model's {name} cannot be averaged: only dense, real parameters and buffers can")
    if travels and not tensor.is_floating_point() and not torch.equal(tensor.double().to(tensor.dtype), tensor):
        raise ConfigError(f"the model's {name} holds integers past 2**53: register it with persistent=False")


def _as_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.dtype == dtype:
        return values
    return values.to(dtype) if dtype.is_floating_point else values.round().to(dtype)
