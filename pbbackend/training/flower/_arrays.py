"""Between a Flower client's NumPy arrays and the torch module that holds a run's weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pbbackend._util import extras
from pbbackend.errors import ConfigError
from pbbackend.training.flower._app import Arrays
from pbbackend.training.task import Rejected


class ArrayHolder(nn.Module):
    """The weights of a model that is no torch module. Floats are parameters, but for BatchNorm's statistics."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        self._names = list(arrays)
        statistics = _batch_norm_places(list(arrays.values()))
        for place, (name, array) in enumerate(arrays.items()):
            if array.dtype.kind not in "biuf":
                raise ConfigError(f"the Flower model's array {name} holds {array.dtype}, which cannot be averaged")
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = owner.get_submodule(part)
            tensor = torch.from_numpy(array.copy())
            if tensor.is_floating_point() and place not in statistics:
                owner.register_parameter(leaf, nn.Parameter(tensor))
            else:
                owner.register_buffer(leaf, tensor)

    def state_dict(self, *args: Any, **options: Any) -> Any:
        """In the arrays' order. torch's own puts parameters first."""
        state = super().state_dict(*args, **options)
        return {name: state[name] for name in self._names}


def _batch_norm_places(arrays: Sequence[np.ndarray[Any, Any]]) -> set[int]:
    """In a state_dict, a running mean and a variance come just before their count of batches."""
    places: set[int] = set()
    for place, (mean, variance, count) in enumerate(zip(arrays, arrays[1:], arrays[2:], strict=False)):
        if count.shape == () and count.dtype == np.int64 and mean.ndim == 1 and mean.shape == variance.shape:
            places |= {place, place + 1}
    return places


def as_module(made: Any) -> nn.Module:
    """From any form in which a Flower server holds its initial parameters."""
    if isinstance(made, nn.Module):
        return made
    if hasattr(made, "tensor_type"):
        made = extras.require("flwr.common", extra="flower").parameters_to_ndarrays(made)
    if not isinstance(made, Mapping | list | tuple):
        raise ConfigError(
            f"the model must be a torch.nn.Module, or a list or dict of arrays, not {type(made).__name__}"
        )
    items = made.items() if isinstance(made, Mapping) else enumerate(made)
    return ArrayHolder({str(name): _as_array(value) for name, value in items})


def _as_array(value: Any) -> np.ndarray[Any, Any]:
    value = value.detach().cpu() if isinstance(value, Tensor) else value
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


def arrays_of(model: nn.Module) -> Arrays:
    return {name: _as_array(tensor) for name, tensor in model.state_dict().items()}


def as_weights(returned: Arrays, sent: Arrays, *, by_name: bool) -> dict[str, Tensor]:
    """Names what a client returned as in the model. Raises Rejected if it does not fit."""
    is_list = list(returned) == list(map(str, range(len(returned))))
    if is_list or not by_name:
        if len(returned) != len(sent):
            raise Rejected(f"it was sent the model's {len(sent)} arrays, but returned {len(returned)}")
        returned = dict(zip(sent, returned.values(), strict=True))
    for name in returned.keys() & sent.keys():
        if sent[name].dtype.kind != "f" and returned[name].dtype.kind == "f" and (returned[name] % 1).any():
            raise Rejected(f"its array {name} has fractions, but the model's holds {sent[name].dtype}: make it floats")
    return {name: torch.from_numpy(array) for name, array in returned.items()}


def check_same_shapes(own: Arrays, model: Arrays) -> None:
    """`own` is what a client's get_parameters returned. Clients match arrays by place, and most do not check them."""
    remedy = "leave the model unset, or give a function that returns the initial arrays"
    if len(own) != len(model):
        raise ConfigError(f"the Flower client has {len(own)} arrays, but the model has {len(model)}: {remedy}")
    for place, (array, (name, wanted)) in enumerate(zip(own.values(), model.items(), strict=True)):
        if array.shape != wanted.shape:
            raise ConfigError(
                f"the Flower client's array {place} has shape {array.shape}, but the model's {name} in that place has "
                f"{wanted.shape}: {remedy}"
            )
