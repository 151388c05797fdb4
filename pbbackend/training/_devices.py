"""Which device a process trains on, and how data, a loss and a client's state get there."""

import contextlib
import copy
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pbbackend._util import gpus
from pbbackend.errors import ConfigError
from pbbackend.training.batch import Loss

CPU = torch.device("cpu")
_SHARE_TO_KEEP = 0.25  # Of a GPU's free memory. Training needs the rest, and other stubs may share the GPU.


def choose(setting: str) -> torch.device:
    """For `runtime.device`. Stubs take the GPUs in turn, and a user's own process uses its current one."""
    if not (count := gpus.count(setting)):
        if setting == "cuda":
            raise ConfigError(
                f'runtime.device is "cuda", but torch {torch.__version__} finds no GPU: use "cpu" or "auto"'
            )
        return CPU
    if stub := os.environ.get("PBBACKEND_STUB"):  # So that a plain "cuda" in users' code is the same GPU.
        torch.cuda.set_device(int(stub.rpartition("-")[2]) % count)
    return torch.device("cuda", torch.cuda.current_device())


def kept_on(device: torch.device, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Copies on the device if it has room to keep them, and otherwise the tensors themselves."""
    if device != CPU and sum(each.nbytes for each in tensors) <= _SHARE_TO_KEEP * torch.cuda.mem_get_info(device)[0]:
        with contextlib.suppress(torch.OutOfMemoryError):  # Another process was quicker.
            return [each.to(device) for each in tensors]
    return tensors


def loss_on(device: torch.device, loss: Loss) -> Loss:
    """The loss, for outputs on that device. The object that was given stays as it is."""
    is_users = not (getattr(loss, "__module__", None) or "").startswith(("torch.", "pbbackend."))
    if device == CPU or not isinstance(loss, nn.Module):
        return partial(_with_constants_moved, loss) if device != CPU and is_users else loss
    moved = copy.deepcopy(loss).to(device)
    if is_users:
        moved.forward = partial(_with_constants_moved, moved.forward)
    return moved


def _with_constants_moved(loss: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Class weights may be in a global, a closure or a plain attribute, and so are found only as they are used."""
    with _MovingConstants():
        return loss(*args, **kwargs)


class _MovingConstants(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        device = next((each.device for each in tensors if not each.is_cpu), None)
        name = func.__name__
        is_in_place = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
        if device is None or name in ("to", "type_as") or (is_in_place and tensors[0].is_cpu):
            return func(*args, **kwargs)

        def moved(each: Any) -> Any:
            return each.to(device, non_blocking=True) if isinstance(each, Tensor) and each.is_cpu else each

        return func(*map(moved, args), **{key: moved(each) for key, each in kwargs.items()})


def places_on_cpu(state: object) -> list[int]:
    """Counts the state's tensors in order. A client may keep some on the CPU, such as a generator's state."""
    return [place for place, tensor in enumerate(_tensors_in(state)) if tensor.is_cpu]


def state_on(device: torch.device, state: Any, *, on_cpu: Collection[int]) -> Any:
    """For a state as it is read from a file. `on_cpu` is from `places_on_cpu`."""
    places, staying = itertools.count(), set(on_cpu)

    def moved(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if next(places) in staying else value.to(device, non_blocking=True)
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        return type(value)(map(moved, value)) if isinstance(value, list | tuple) else value

    return moved(state)


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
