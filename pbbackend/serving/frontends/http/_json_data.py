"""A tensor's elements as a JSON list. A ValueError's message follows the tensor's name."""

from typing import Any

import numpy as np

from pbbackend.serving import _tensors
from pbbackend.serving._errors import brief
from pbbackend.serving._messages import Tensor
from pbbackend.serving._tensors import DTYPES, Array

_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "u": {int}, "i": {int}, "O": {str}}  # By numpy's kind of dtype.


def from_json(data: list[Any], datatype: str, shape: list[int]) -> memoryview:
    """Takes the elements flat or nested. Nothing is rounded to a whole number, wrapped around or parsed from text."""
    values = _flatten(data, shape) if data and isinstance(data[0], list) else data
    allowed = _JSON_TYPES.get(DTYPES[datatype].kind, {int, float})
    if not set(map(type, values)) <= allowed:
        raise ValueError(f"holds {brief(next(v for v in values if type(v) not in allowed))}, which is not {datatype}")
    _tensors.check_count(len(values), shape)
    if datatype == "BYTES":
        return memoryview(_tensors.join_strings(values))
    if allowed == {int} and values:
        limits = np.iinfo(DTYPES[datatype])
        for value in min(values), max(values):
            if not limits.min <= value <= limits.max:
                raise ValueError(f"holds {brief(value)}, which is outside the range of {datatype}")
    array = _floats(values, datatype) if float in allowed else np.array(values, DTYPES[datatype])
    return array.view(np.uint8).data


def _flatten(data: list[Any], shape: list[int]) -> list[Any]:
    level = [data]
    for size in shape:
        if any(not isinstance(row, list) or len(row) != size for row in level):
            raise ValueError(f"has nested data that does not have its shape {shape}")
        level = [item for row in level for item in row]
    return level


def _floats(values: list[float], datatype: str) -> Array:
    try:
        wide = np.array(values, np.float64)
    except OverflowError:
        raise ValueError(f"holds a number that is outside the range of {datatype}") from None
    with np.errstate(over="ignore"):
        narrow = wide.astype(DTYPES[datatype])
    if (overflowed := np.isinf(narrow) & np.isfinite(wide)).any():
        raise ValueError(f"holds {wide[overflowed][0]:g}, which is outside the range of {datatype}")
    return narrow


def to_json(tensor: Tensor) -> list[Any]:
    if tensor.datatype != "BYTES":
        array = np.frombuffer(tensor.data, DTYPES[tensor.datatype])
        values: list[Any] = (array.astype(np.float32) if tensor.datatype == "BF16" else array).tolist()
        return values
    try:
        return [string.decode() for string in _tensors.split_strings(tensor.data.tobytes())]
    except UnicodeDecodeError:
        raise ValueError("holds bytes that are not UTF-8, which JSON cannot carry: ask for binary_data") from None
