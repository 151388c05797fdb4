"""How samples become a batch when the user gives no `collate`."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbbackend._util.samples import as_array, is_array, is_pair_of_arrays
from pbbackend.errors import BadValue

_REMEDY = "give Federation(collate=...) or data.collate, a function that makes a batch of a list of samples"


def to_tensors(sample: Any, floats: torch.dtype) -> Any:
    """A pair of arrays gets the types that it would have in a data set of arrays. Other tensors stay as they are."""
    if not is_pair_of_arrays(sample):
        return _convert(tuple(sample) if isinstance(sample, list) and not is_array(sample) else sample, floats)
    x, y = (torch.from_numpy(_copy_of(part)) for part in sample)
    if x.dtype != torch.uint8:
        x = x.to(floats) if x.is_floating_point() or x.dtype == torch.bool else x.long()
    if y.is_floating_point():
        return x, y.to(floats)
    return x, (y[0] if y.shape == (1,) else y).long()


def _copy_of(value: Any) -> np.ndarray[Any, Any]:
    """A data set may hand out the same buffer every time."""
    array = as_array(value)
    return array.astype(array.dtype.newbyteorder("="), order="C")


def _convert(value: Any, floats: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, Mapping):
        return {key: _convert(item, floats) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_convert(item, floats) for item in value)
    if not is_array(value):
        return value
    if isinstance(value, list) and not isinstance(value[0], numbers.Real | list):
        return _convert(tuple(value), floats)
    tensor = torch.from_numpy(_copy_of(value))
    return tensor.to(floats) if tensor.dtype == torch.float64 else tensor


def stack(samples: Sequence[Any], where: str = "sample") -> Any:
    """Of samples from `to_tensors`. What is no tensor, such as text, becomes a list."""
    first = samples[0] if samples else None
    for other in samples:
        if _form(other) != _form(first):
            raise BadValue(f"one {where} has {_form(first)} and another has {_form(other)}: {_REMEDY}")
    if isinstance(first, Tensor):
        return torch.stack(list(samples))
    if isinstance(first, Mapping):
        return {key: stack([each[key] for each in samples], f"{where}[{key!r}]") for key in first}
    if isinstance(first, tuple):
        return tuple(stack(items, f"{where}[{place}]") for place, items in enumerate(zip(*samples, strict=True)))
    return list(samples)


def _form(value: object) -> str:
    if isinstance(value, Tensor):
        return f"shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"the keys {', '.join(sorted(map(str, value)))}"
    return f"{len(value)} items" if isinstance(value, tuple) else "no array"
