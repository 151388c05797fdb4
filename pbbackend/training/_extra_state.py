"""What a module's `get_extra_state` returns travels as one vector of its numbers. The rest of it must not change."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_KEY = "_extra_state"
_LARGEST_EXACT = 2**53


def owners(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that have extra state, by its key in the state_dict."""
    return {
        f"{path}.{_KEY}".removeprefix("."): module
        for path, module in model.named_modules(remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def load(module: nn.Module, state: object) -> None:
    if type(module).set_extra_state is not nn.Module.set_extra_state:
        module.set_extra_state(state)


def _is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Tensor | float) or (isinstance(value, int) and abs(value) <= _LARGEST_EXACT)


def _map_numbers(value: Any, change: Callable[[Any], object]) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_numbers(value[key], change) for key in value}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_map_numbers(item, change) for item in value)
    return change(value) if _is_numeric(value) else value


def _numbers(value: Any, like: Any) -> list[Any]:
    """In the order of `like`, whose outline it has."""
    if isinstance(like, Mapping | list | tuple):
        keys = like if isinstance(like, Mapping) else range(len(like))
        return [number for key in keys for number in _numbers(value[key], like[key])]
    if type(like) is int and _is_numeric(like):  # A sum often starts as 0, and must not be rounded like a counter.
        return [value, torch.as_tensor(value).is_floating_point()]
    return [value] if _is_numeric(like) else []


def has_same_outline(state: object, built: object) -> bool:
    """Whether they differ in nothing but the values of their numbers."""
    outlines = [_map_numbers(each, lambda number: {tuple(np.shape(number))}) for each in (state, built)]
    return bool(outlines[0] == outlines[1])


def pack(state: object, built: object) -> Tensor:
    parts = [torch.as_tensor(each, dtype=torch.float64, device="cpu").detach() for each in _numbers(state, built)]
    return torch.cat([part.flatten() for part in parts]) if parts else torch.empty(0, dtype=torch.float64)


def unpack(values: Tensor, built: object) -> Any:
    """A new state, which shares no memory with `values`."""
    position = 0

    def take(shape: tuple[int, ...]) -> Tensor:
        nonlocal position
        start, position = position, position + math.prod(shape)
        return values[start:position].view(shape).clone()

    def rebuild(like: Any) -> object:
        taken = take(tuple(np.shape(like)))
        if isinstance(like, float) or (type(like) is int and take(()) >= 0.5):
            return taken.item()
        if isinstance(like, int):
            return type(like)(taken.round().item())
        dtype = torch.as_tensor(like).dtype
        taken = (taken if dtype.is_floating_point else taken.round()).to(dtype)
        return taken if isinstance(like, Tensor) else taken.numpy()

    return _map_numbers(built, rebuild)
