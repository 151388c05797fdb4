"""Pickles an array that is mapped from a file by the file's name, since it may be larger than memory."""

import mmap
import os
from collections.abc import Callable
from typing import Any

from pbbackend._util.lazy_types import is_instance

_LARGE_BYTES = 1 << 20  # A smaller one is copied, and so needs no file on another machine.


def _whole_map(array: Any) -> Any:
    while is_instance(array.base, "numpy", "ndarray"):
        array = array.base
    return array if is_instance(array, "numpy", "memmap") and isinstance(array.base, mmap.mmap) else None


def is_large_map(value: Any) -> bool:
    """Also true of a part of one. Not of a copy-on-write map, which may differ from its file."""
    if not is_instance(value, "numpy", "ndarray") or (whole := _whole_map(value)) is None:
        return False
    return whole.nbytes >= _LARGE_BYTES and whole.mode != "c" and os.path.isfile(whole.filename or "")


def reduce(array: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    whole = _whole_map(array)
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return _map_again, (os.fspath(whole.filename), offset, array.shape, array.dtype, array.strides)


def _map_again(path: str, offset: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> Any:
    import numpy as np

    return np.ndarray(shape, dtype, _file_bytes(path), offset, strides)


_mapped: dict[tuple[int, ...], Any] = {}  # A map holds a descriptor, so all the parts of a file share one.


def _file_bytes(path: str) -> Any:
    import numpy as np

    status = os.stat(path)
    if (key := (status.st_dev, status.st_ino, status.st_size)) not in _mapped:
        _mapped[key] = np.memmap(path, mode="r")
    return _mapped[key]
