"""An inference request and its response, as front ends, schedulers and instances pass them to each other.

`pack` gives the plain values that a pool can carry to or from a stub, and `unpack` takes them. Nobody changes one of
these once it is made. They are not frozen, because that would triple the cost of making them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from pbbackend.serving._errors import ErrorCode, RequestError

# A pool sends bytes inside its message, which is quickest for few. It copies an array through shared memory.
MAX_INLINE_BYTES = 16 << 10

SEQUENCE_START, SEQUENCE_END = 1, 2  # The bits of a request's flags.
FILLER_ID = 0  # Of a job that only fills a sequence's empty slot. Real ones count up from it, and warmup's down.


@dataclass(slots=True)
class Tensor:
    """`data` has the elements in row-major order. A BYTES element is a 4-byte length, and then that many bytes."""

    name: str
    datatype: str  # A key of `DTYPES`.
    shape: list[int]
    data: bytes | memoryview

    def pack(self) -> list[Any]:
        data = self.data if len(self.data) <= MAX_INLINE_BYTES else np.frombuffer(self.data, np.uint8)
        return [self.name, self.datatype, self.shape, data]

    @classmethod
    def unpack(cls, packed: list[Any]) -> Self:
        name, datatype, shape, data = packed
        return cls(name, datatype, shape, memoryview(data))


@dataclass(slots=True)
class InferRequest:
    inputs: list[Tensor]
    output_names: list[str] = field(default_factory=list)  # An empty list asks for every output.
    id: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)

    def pack(self) -> list[Any]:
        return [[*map(Tensor.pack, self.inputs)], self.output_names, self.id, self.parameters]

    @classmethod
    def unpack(cls, packed: list[Any]) -> Self:
        inputs, output_names, id, parameters = packed
        return cls(list(map(Tensor.unpack, inputs)), output_names, id, parameters)


@dataclass(slots=True)
class InferResponse:
    outputs: list[Tensor]
    parameters: dict[str, Any] = field(default_factory=dict)

    def pack(self) -> list[Any]:
        return [[tensor.pack() for tensor in self.outputs], self.parameters]

    @classmethod
    def unpack(cls, packed: list[Any]) -> Self:
        outputs, parameters = packed
        return cls([*map(Tensor.unpack, outputs)], parameters)


# What an instance gives for one request. The other requests of its batch can succeed where it fails.
InferResult = InferResponse | RequestError
# Takes a result, and whether it is the request's last. Only the last can be None, and only from a decoupled model.
Reply = Callable[[InferResult | None, bool], object]


def pack_result(result: InferResult | None) -> list[Any] | None:
    if result is None:
        return None
    return [int(result.code), str(result)] if isinstance(result, RequestError) else [None, result.pack()]


def unpack_result(packed: list[Any] | None) -> InferResult | None:
    if packed is None:
        return None
    code, content = packed
    return InferResponse.unpack(content) if code is None else RequestError(content, ErrorCode(code))
