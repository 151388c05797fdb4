"""Arrays and tensors as aligned blocks of bytes. numpy and torch are imported only when one of theirs arrives."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from pbbackend.errors import BadType

if TYPE_CHECKING:
    import numpy as np
    import torch

ALIGN_BYTES = 64  # Vectorised sums split their work by alignment, so it changes the last bits of float results.
# As dtype.isbuiltin. A user-defined dtype is described as raw bytes, and would arrive as those.
_BUILT_IN, _USER_DEFINED = 1, 2


def aligned(size: int) -> int:
    return -(-size // ALIGN_BYTES) * ALIGN_BYTES


class CopiedBlock:
    def __init__(self, copy: memoryview) -> None:
        self._copy = copy
        self.size = len(copy)

    def write(self, memory: memoryview) -> None:
        memory[:] = self._copy


class ArrayBlock:
    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        import numpy as np

        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise BadType("cannot send a masked array: send its data and its mask")
        self._array = array
        self.identity: object = id(array)
        self.size = array.nbytes
        describe = _describe_built_in if array.dtype.isbuiltin == _BUILT_IN else _describe
        self.description = [describe(array.dtype), array.shape]

    def write(self, memory: memoryview) -> None:
        import numpy as np

        np.ndarray(self._array.shape, self._array.dtype, memory)[...] = self._array


def _describe(dtype: np.dtype[Any]) -> Any:
    import numpy as np

    if dtype.hasobject or dtype.kind == "T" or dtype.isbuiltin == _USER_DEFINED:
        raise BadType(f"cannot send an array of dtype {dtype}: send a list, or use a plain numpy dtype")
    return np.lib.format.dtype_to_descr(dtype)


_describe_built_in = functools.cache(_describe)  # There are few of them, and describing one is slow.


def view_array(memory: memoryview, dtype: Any, shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
    import numpy as np

    resolved = np.lib.format.descr_to_dtype(dtype)
    if resolved.hasobject:
        raise ValueError("an array of objects")
    return np.ndarray(shape, resolved, memory)


def copy_array(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Aligned like a tensor. numpy's own copies are only aligned to 16 bytes."""
    import ctypes

    import numpy as np

    memory = np.empty(array.nbytes + ALIGN_BYTES, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # Much quicker than `memory.ctypes.data`.
    copy = np.ndarray(array.shape, array.dtype, memory, -address % ALIGN_BYTES)
    copy[...] = array
    return copy


class TensorBlock:
    def __init__(self, tensor: torch.Tensor) -> None:
        import torch

        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
            raise BadType("cannot send a sparse, nested, quantized or meta tensor: make it dense first")
        self._tensor = tensor  # Kept, so that no other object can get its id or its memory.
        self.size = tensor.numel() * tensor.element_size()
        self.description = [str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)]
        # Tied weights are distinct objects over the same memory.
        view = (tensor.data_ptr(), tensor.device, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        self.identity: object = (*view, *self.description) if self.size else id(tensor)

    def write(self, memory: memoryview) -> None:
        view_tensor(memory, *self.description).copy_(self._tensor.detach())


def view_tensor(memory: memoryview, dtype: Any, shape: Any) -> torch.Tensor:
    import torch

    resolved = vars(torch).get(dtype)
    if not isinstance(resolved, torch.dtype):
        raise ValueError(f"a tensor of dtype {dtype!r}, which this torch does not have")
    count = math.prod(shape)
    if count == 0:
        return torch.empty(shape, dtype=resolved, device="cpu")
    return torch.frombuffer(memory, dtype=resolved, count=count).view(shape)
