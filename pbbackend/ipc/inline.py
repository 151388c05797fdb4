"""Small arrays inside a msgpack message, which takes more copies than a block does but far fewer steps."""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any

import msgpack

from pbbackend.ipc._blocks import ALIGN_BYTES

ARRAY_CODE = 16  # The codec's own kinds are below it.
_new = tuple.__new__  # Makes a named tuple without running Python code.


def pack_array(array: Any) -> msgpack.ExtType | None:
    """None if its dtype needs the codec."""
    trailer = _trailer(array.dtype, array.shape)
    return _new(msgpack.ExtType, (ARRAY_CODE, array.tobytes() + trailer)) if trailer else None


@functools.lru_cache(maxsize=1024)
def _trailer(dtype: Any, shape: tuple[int, ...]) -> bytes:
    """What follows the array's bytes: its shape, its dtype in 4 bytes, and their length."""
    if dtype.kind not in "biufc" or dtype.isbuiltin == 2 or len(shape) > 30:
        return b""
    return struct.pack(f"<{len(shape)}Q4sB", *shape, dtype.str.encode(), 8 * len(shape) + 5)


def unpack_array(_code: int, data: bytes) -> Any:
    """A copy that is aligned like a block."""
    make, address_of, at, shape, dtype = _layout(data[-data[-1] :], length := len(data))
    memory = bytearray(length + ALIGN_BYTES)
    offset = -address_of(at(memory)) % ALIGN_BYTES
    memoryview(memory)[offset : offset + length] = data
    return make(shape, dtype, memory, offset)


@functools.lru_cache(maxsize=1024)
def _layout(trailer: bytes, length: int) -> tuple[Any, Callable[[Any], int], Any, tuple[int, ...], Any]:
    """Also the functions that make an array, so that only the first of each layout pays to import them."""
    import ctypes

    import numpy as np

    *shape, name, _ = struct.unpack(f"<{len(trailer) // 8}Q4sB", trailer)
    dtype, size = np.dtype(name.rstrip(b"\0").decode()), length - len(trailer)
    if dtype.kind not in "biufc" or math.prod(shape) * dtype.itemsize != size:
        raise ValueError("an array whose bytes do not fit its description")
    return np.ndarray, ctypes.addressof, ctypes.c_char.from_buffer, tuple(shape), dtype
