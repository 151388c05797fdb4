"""An inference request and its response, as front ends, schedulers and instances pass them to each other.

`pack` gives the plain values that a pool can carry to or from a stub, and `unpack` takes them.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from pbbackend.serving._errors import ErrorCode, RequestError

# A pool sends bytes inside its message, which is quickest for few. It copies an array through shared memory, on a
# thread of its own.
_MAX_INLINE_BYTES = 8 << 10


@dataclass(frozen=True, slots=True)
class Tensor:
    """`data` has the elements in row-major order. A BYTES element is a 4-byte length, and then that many bytes."""

    name: str
    datatype: str  # A key of `DTYPES`.
    shape: list[int]
    data: memoryview

    def pack(self) -> list[Any]:
        data = self.data if len(self.data) <= _MAX_INLINE_BYTES else np.frombuffer(self.data, np.uint8)
        return [self.name, self.datatype, self.shape, data]

    @classmethod
    def unpack(cls, packed: list[Any]) -> Self:
        name, datatype, shape, data = packed
        return cls(name, datatype, shape, memoryview(data))


@dataclass(frozen=True, slots=True, kw_only=True)
class InferRequest:
    inputs: list[Tensor]
    output_names: list[str] = field(default_factory=list)  # An empty list asks for every output.
    id: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)

    def pack(self) -> list[Any]:
        return [[tensor.pack() for tensor in self.inputs], self.output_names, self.id, self.parameters]

    @classmethod
    def unpack(cls, packed: list[Any]) -> Self:
        inputs, output_names, id, parameters = packed
        return cls(inputs=list(map(Tensor.unpack, inputs)), output_names=output_names, id=id, parameters=parameters)


@dataclass(frozen=True, slots=True, kw_only=True)
class InferResponse:
    outputs: list[Tensor]
    parameters: dict[str, Any] = field(default_factory=dict)

    def pack(self) -> list[Any]:
        return [[tensor.pack() for tensor in self.outputs], self.parameters]

    @classmethod
    def unpack(cls, packed: list[Any]) -> Self:
        outputs, parameters = packed
        return cls(outputs=list(map(Tensor.unpack, outputs)), parameters=parameters)


# What an instance gives for one request. The other requests of its batch can succeed where it fails.
InferResult = InferResponse | RequestError


def pack_result(result: InferResult) -> list[Any]:
    return [int(result.code), str(result)] if isinstance(result, RequestError) else [None, result.pack()]


def unpack_result(packed: list[Any]) -> InferResult:
    code, content = packed
    return InferResponse.unpack(content) if code is None else RequestError(content, ErrorCode(code))
