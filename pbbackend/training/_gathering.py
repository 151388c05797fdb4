"""Batches' outputs and targets as data that a stub can send, and joined again as if they had been one batch."""

import dataclasses
from collections import namedtuple
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_FIELDS = "<named tuple>"  # A key that marks a dict as one.


class _Parts(dict[Any, Any]):
    """Stands for a dict, a dataclass or a Hugging Face output, so its items are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{name} is not among {list(self)}")
        return self[name]


def as_data(value: Any) -> Any:
    """A copy on the CPU. Other objects, such as a model's cache, become None."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {key: as_data(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {_FIELDS: None} | as_data(value._asdict())
    if isinstance(value, tuple) and hasattr(value, "logits"):  # A model's tuple, in which its loss was found.
        names = {id(item): name for name, item in vars(value).items()}
        return {_FIELDS: None} | {names.pop(id(item), f"item{at}"): as_data(item) for at, item in enumerate(value)}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(as_data, value))
    if dataclasses.is_dataclass(value):
        return {field.name: as_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value if isinstance(value, int | float | str | bytes | np.ndarray | np.generic) else None


def join(parts: Sequence[Any], sizes: Sequence[int], *, padding: int | None) -> Any:
    """`sizes` has each batch's samples.

    Tensors that differ in more than their rows are padded to the largest: with `padding` if they hold whole numbers,
    and otherwise with 0. If it is None, they become a list with a tensor a sample.
    """
    first = parts[0]
    if isinstance(first, Tensor):
        return _join_tensors(parts, padding)
    if isinstance(first, dict):
        items = {key: join([part[key] for part in parts], sizes, padding=padding) for key in first if key != _FIELDS}
        return namedtuple("Parts", items)(**items) if _FIELDS in first else _Parts(items)
    if isinstance(first, list) and list(map(len, parts)) == list(sizes):  # An item a sample.
        return [item for part in parts for item in part]
    if isinstance(first, tuple | list):
        return type(first)(join(items, sizes, padding=padding) for items in zip(*parts, strict=True))
    if isinstance(first, np.ndarray) and first.ndim:
        return np.concatenate(parts)
    return None if first is None else list(parts)


def _join_tensors(parts: Sequence[Tensor], padding: int | None) -> Tensor | list[Tensor]:
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(list(map(torch.atleast_1d, parts)))
    if padding is None:
        return [row for part in parts for row in part]
    largest = map(max, zip(*(part.shape[1:] for part in parts), strict=True))
    fill = padding if parts[0].dtype == torch.int64 else 0
    joined, start = parts[0].new_full((sum(map(len, parts)), *largest), fill), 0
    for part in parts:
        joined[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return joined
