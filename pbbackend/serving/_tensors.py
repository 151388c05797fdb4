"""KServe's data types, and conversion between a Tensor and a numpy array."""

import math
import struct
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from pbbackend.serving._errors import RequestError
from pbbackend.serving._messages import Tensor

Array = NDArray[Any]

# In the order of Triton's numbers for them, which start at 1.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
# From the spelling of a config.pbtxt to that of the protocol.
CONFIG_TYPES = {"TYPE_STRING" if name == "BYTES" else f"TYPE_{name}": name for name in DTYPES}

DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")

# The functions below raise ValueError with a message that follows a tensor's name, as in "input 'x' has ...".


def datatype_of(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "OSUT":
        return "BYTES"
    if dtype not in DATATYPES:
        raise ValueError(f"has dtype {dtype}, which the protocol cannot carry")
    return DATATYPES[dtype]


def split_strings(data: bytes) -> list[bytes]:
    strings: list[bytes] = []
    at = 0
    while at < len(data):
        start = at + _LENGTH.size
        if start > len(data) or (at := start + _LENGTH.unpack_from(data, at)[0]) > len(data):
            raise ValueError(f"ends in the middle of element {len(strings)}: each is a 4-byte length, then the bytes")
        strings.append(data[start:at])
    return strings


def join_strings(items: Iterable[object]) -> bytes:
    """An item that is not bytes is taken as its text, in UTF-8."""
    strings = (item if isinstance(item, bytes) else str(item).encode() for item in items)
    return b"".join(part for string in strings for part in (_LENGTH.pack(len(string)), string))


def check_count(count: int, shape: list[int]) -> None:
    if count != math.prod(shape):
        raise ValueError(f"has {count} elements, but shape {shape} takes {math.prod(shape)}")


def to_array(tensor: Tensor) -> Array:
    """The array is aligned and writable. It shares the tensor's memory if that is so already."""
    if tensor.datatype == "BYTES":
        array: Array = np.array(split_strings(bytes(tensor.data)), object)
        check_count(len(array), tensor.shape)
    elif tensor.datatype == "BOOL":
        array = np.frombuffer(tensor.data, np.uint8) != 0
    else:
        array = np.frombuffer(tensor.data, DTYPES[tensor.datatype])
        if not array.flags.behaved:
            array = array.copy()
    try:
        return array.reshape(tensor.shape)
    except ValueError:  # It has no elements, but one of its dimensions is more than numpy can hold.
        raise ValueError(f"has shape {tensor.shape}, which is too large") from None


def input_array(tensor: Tensor) -> Array:
    """Like `to_array`, for a tensor of a request. Raises RequestError."""
    try:
        return to_array(tensor)
    except ValueError as error:
        raise RequestError(f"input {tensor.name!r} {error}") from None


def from_array(name: str, array: Array) -> Tensor:
    """The tensor shares the array's memory if that holds numbers, contiguously."""
    datatype, flat = datatype_of(array.dtype), array.ravel()
    data = memoryview(join_strings(flat.tolist())) if datatype == "BYTES" else flat.view(np.uint8).data
    return Tensor(name, datatype, list(array.shape), data)
