"""Everything mutable that some objects hold, recorded so that it can be put back in place."""

import contextlib
import io
import math
import operator
import socket
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_RESOURCES = (type(threading.Lock()), type(threading.RLock()), threading.Thread, io.IOBase, socket.socket)
_UNSET = object()


def bits_of(tensor: Tensor) -> Tensor:
    width = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.int64)
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(width)


def same_bits(one: Tensor, other: Tensor) -> bool:
    """Unlike `torch.equal`, takes a NaN to be itself."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return torch.equal(bits_of(one), bits_of(other).to(one.device))


class Snapshot:
    """Follows attributes, containers and closures, and tensors on classes, but not globals or a lock's or file's owner.

    The values of the tensors in `managed` are not recorded, because the caller sets those itself. Nor are
    those of a tensor or array over `most_bytes`. The objects in `skipped` are not recorded at all.
    """

    def __init__(
        self,
        roots: Iterable[object],
        *,
        managed: Iterable[Tensor],
        most_bytes: float = math.inf,
        skipped: Iterable[object] = (),
    ) -> None:
        self._most_bytes = most_bytes
        self._managed = set(map(id, managed))
        self._dicts: list[tuple[dict[Any, Any], list[Any], list[Any]]] = []
        self._sequences: list[tuple[Any, list[Any]]] = []
        self._slots: list[tuple[object, MemberDescriptorType, object]] = []
        self._on_classes: list[tuple[type, str, object]] = []
        self._cells: list[tuple[CellType, object]] = []
        self._arrays: list[tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]] = []
        self._values: list[tuple[Tensor, Tensor]] = []
        self._leaves: dict[int, tuple[Tensor, Tensor | None, bool]] = {}
        seen, waiting = {id(each): each for each in skipped}, list(roots)
        while waiting:
            if type(value := waiting.pop()) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                waiting.extend(self._record(value))
                waiting.extend(self._record_attributes(value))
        self._hooks = {key for tensor, _, _ in self._leaves.values() for hooks in hooks_of(tensor) for key in hooks}

    def _record(self, value: Any) -> Iterable[object]:
        """Returns what it holds."""
        if isinstance(value, dict):
            self._dicts.append((value, list(value), list(value.values())))
            return value.values()
        if isinstance(value, list | set | deque):
            self._sequences.append((value, list(value)))
            return value
        if isinstance(value, tuple | frozenset):
            return value
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, FunctionType):  # The rest of a closure belongs to the program around the model.
            cells = [(cell, _contents(cell)) for cell in value.__closure__ or ()]
            self._cells += [(cell, held) for cell, held in cells if held is not _UNSET]
            return [held for _, held in cells if isinstance(held, Tensor | nn.Module)]
        if isinstance(value, type) and not value.__module__.startswith(("torch.", "builtins")):
            found = {name: held for name, held in vars(value).items() if held is None or isinstance(held, Tensor)}
            self._on_classes += [(value, name, held) for name, held in found.items() if not name.startswith("__")]
            return found.values()
        if isinstance(value, Tensor) and not value.is_meta:
            self._record_tensor(value)
        elif type(value) is np.ndarray and value.flags.writeable and value.nbytes <= self._most_bytes:
            self._arrays.append((value, value.copy()))
        return ()

    def _record_tensor(self, tensor: Tensor) -> None:
        is_dense = _is_dense(tensor)
        if tensor.is_leaf:
            self._leaves[id(tensor)] = tensor, tensor.data if is_dense else None, tensor.requires_grad
        if id(tensor) not in self._managed and tensor.numel() * tensor.itemsize <= self._most_bytes:
            target = tensor
            if is_dense:  # An expanded tensor can be written only where its elements are distinct.
                target = tensor.data[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
            self._values.append((target, target.detach().clone()))

    def _record_attributes(self, value: object) -> Iterable[object]:
        if isinstance(value, type | ModuleType):
            return ()
        attributes = getattr(value, "__dict__", None)
        if not isinstance(value, nn.Module | Tensor | SimpleNamespace) and (
            is_machinery(type(value)) or any(isinstance(each, _RESOURCES) for each in (attributes or {}).values())
        ):
            return ()
        classes = [vars(each) for each in type(value).__mro__ if "__slots__" in vars(each)]
        members = [each for names in classes for each in names.values() if isinstance(each, MemberDescriptorType)]
        slots = [(value, member, getattr(value, member.__name__, _UNSET)) for member in members]
        self._slots += slots
        return [attributes, *(held for _, _, held in slots), *type(value).__mro__]

    def move(self, tensor: Tensor, memory: Tensor) -> None:
        """From now on, a managed tensor is restored to this memory."""
        tensor.data = memory
        self._leaves[id(tensor)] = tensor, memory, self._leaves[id(tensor)][2]

    def restore(self) -> None:
        self._restore_containers()
        for tensor, data, requires_grad in self._leaves.values():
            tensor.grad = None
            if data is not None:
                tensor.data = data
            tensor.requires_grad = requires_grad
            for hooks in hooks_of(tensor):
                for key in hooks.keys() - self._hooks:
                    del hooks[key]
        with torch.no_grad():
            for target, value in self._values:
                if not (target.is_cpu and _is_dense(target) and same_bits(target, value)):  # It may be read-only.
                    target.copy_(value)
        for array, elements in self._arrays:
            array[...] = elements

    def has_changed(self) -> bool:
        """Whether anything has, but for the leaf tensors' own attributes and the managed ones' values."""
        return not (
            all(same_items(held, keys) and same_items(held.values(), values) for held, keys, values in self._dicts)
            and all(same_items(sequence, items) for sequence, items in self._sequences)
            and all(getattr(owner, member.__name__, _UNSET) is held for owner, member, held in self._slots)
            and all(_contents(cell) is held for cell, held in self._cells if isinstance(held, Tensor))
            and all(_is_dense(target) and same_bits(target, value) for target, value in self._values)
            and all(array.tobytes() == elements.tobytes() for array, elements in self._arrays)
        )

    def _restore_containers(self) -> None:
        for mapping, keys, values in self._dicts:
            if (keys or mapping) and not (same_items(mapping, keys) and same_items(mapping.values(), values)):
                kind: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
                kind.clear(mapping)
                for key, value in zip(keys, values, strict=True):
                    kind.__setitem__(mapping, key, value)
        for sequence, items in self._sequences:
            if not same_items(sequence, items):
                sequence.clear()
                sequence.update(items) if isinstance(sequence, set) else sequence.extend(items)
        for owner, member, held in self._slots:
            with contextlib.suppress(AttributeError):
                member.__delete__(owner) if held is _UNSET else member.__set__(owner, held)
        for kind, name, held in self._on_classes:
            if (found := vars(kind).get(name)) is not held and (held is not None or isinstance(found, Tensor)):
                setattr(kind, name, held)
        for cell, held in self._cells:
            if isinstance(held, Tensor) or isinstance(_contents(cell), Tensor):
                cell.cell_contents = held

    def drop_gradients(self) -> None:
        for tensor, _, _ in self._leaves.values():
            tensor.grad = None


def is_machinery(kind: type) -> bool:
    """Such as a logger, or the caches of torch's compiler."""
    module = f"{kind.__module__}."
    is_standard = module != "__main__." and module.partition(".")[0] in sys.stdlib_module_names
    return is_standard or module.startswith(("pbbackend.", "torch._", "torch.jit."))


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def same_items(found: Any, recorded: list[Any]) -> bool:
    return len(found) == len(recorded) and all(map(operator.is_, found, recorded))


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def hooks_of(tensor: Tensor) -> list[dict[int, Any]]:
    """torch has no public way to find a hook without its handle, and one that stayed would reach the next client."""
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]
