"""pb_utils.Tensor."""

import sys
from typing import Any

import numpy as np

from pbbackend.errors import Error
from pbbackend.serving import _tensors

_DLPACK_CPU = (1, 0)


class TritonModelException(Error):
    """What a model raises to fail a request, and what these classes raise when they are misused."""


def as_text(value: object, errors: str = "strict") -> str:
    """Triton takes bytes wherever it takes text, so models pass an element of a BYTES tensor as it is."""
    return value.decode(errors=errors) if isinstance(value, bytes) else str(value)


def numpy_to_triton_type(data_type: Any) -> int:
    """Triton's number for a numpy type."""
    return list(_tensors.DTYPES).index(_tensors.datatype_of(np.dtype(data_type))) + 1


class _Capsule:
    """Wraps a DLPack capsule, which older models pass, as the object with `__dlpack__` that numpy requires."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


class Tensor:
    """A named array, always on the CPU."""

    def __init__(self, name: str | bytes, array: _tensors.Array) -> None:
        if isinstance(name, bytes):
            name = as_text(name)
        if not isinstance(name, str) or not name:
            raise TritonModelException(f"a tensor's name must be text that is not empty, not {name!r}")
        self._name, self._array = name, array
        if type(array) is np.ndarray and array.dtype in _tensors.DATATYPES:
            return
        if not isinstance(array, np.ndarray | np.generic):
            raise TritonModelException(f"tensor {name!r} needs a numpy array, not {type(array).__name__}")
        self._array = np.asarray(array, None if array.dtype.isnative else array.dtype.newbyteorder("="))
        try:
            _tensors.datatype_of(self._array.dtype)
        except ValueError as error:
            raise TritonModelException(f"tensor {name!r} {error}") from None

    @classmethod
    def _of(cls, name: str, array: _tensors.Array) -> "Tensor":
        """For an array that the server has made, which needs no checks."""
        self = cls.__new__(cls)
        self._name, self._array = name, array
        return self

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> _tensors.Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> object:
        datatype = _tensors.datatype_of(self._array.dtype)
        if datatype == "BYTES":
            raise TritonModelException(f"tensor {self._name!r} holds BYTES, which DLPack cannot carry")
        array = np.require(self._array, requirements=["C", "W"])
        if datatype != "BF16":
            return array.__dlpack__()
        import torch  # numpy's DLPack has no bfloat16.

        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).__dlpack__()

    def __dlpack__(self, stream: object = None, **_: object) -> object:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    @staticmethod
    def from_dlpack(name: str, source: Any) -> "Tensor":
        """Takes a capsule, or an object with `__dlpack__`. A torch tensor on a GPU is copied to the CPU."""
        torch = sys.modules.get("torch")
        if isinstance(source, np.ndarray | Tensor):
            return Tensor(name, source.as_numpy() if isinstance(source, Tensor) else source)
        if torch is None:
            exporter: Any = source if hasattr(source, "__dlpack__") else _Capsule(source)
            return Tensor(name, np.from_dlpack(exporter))
        tensor = (source if isinstance(source, torch.Tensor) else torch.from_dlpack(source)).detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return Tensor(name, tensor.view(torch.int16).numpy().view(_tensors.DTYPES["BF16"]))
        return Tensor(name, tensor.numpy())
