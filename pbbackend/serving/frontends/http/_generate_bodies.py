"""The bodies of the generate extension: one flat JSON object, whose keys are the model's inputs or parameters."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from pbbackend.serving._errors import RequestError
from pbbackend.serving._messages import InferRequest, InferResponse, Tensor
from pbbackend.serving._signature import ANY
from pbbackend.serving.frontends.http import _json, _json_data, _schema
from pbbackend.serving.frontends.http._bodies import output_data

Inputs = Mapping[str, tuple[str, Sequence[int]]]  # The datatype and the shape of each of a model's inputs.

_NESTED = re.compile(rb"\[\s*\[")


def read_request(body: bytes | memoryview, inputs: Inputs) -> InferRequest:
    """As in Triton, the keys of an object named "parameters" count as the request's own."""
    given = _json.decode(_schema.OBJECT, body)
    if "parameters" not in inputs and (inner := given.pop("parameters", _schema.ABSENT)) != _schema.ABSENT:
        if memoryview(inner)[0] != ord("{"):
            raise RequestError('the request\'s "parameters" must be an object')
        for name, raw in _json.decode(_schema.OBJECT, memoryview(inner)).items():
            if given.setdefault(name, raw) is not raw:
                raise RequestError(f'{name!r} is given both in the request and in its "parameters"')
    tensors = [_tensor(name, bytes(given.pop(name)), *inputs[name]) for name in inputs if name in given]
    parameters = _json.parameters(given)
    id = parameters.get("id")
    return InferRequest(tensors, [], id if isinstance(id, str) else "", parameters)


def _tensor(name: str, text: bytes, datatype: str, pattern: Sequence[int]) -> Tensor:
    """The last dimension of any size takes up the elements, and the others are 1."""
    try:
        if _NESTED.match(text):
            raise ValueError("is a nested list, but generate takes a value or a flat list: use infer to give a shape")
        data, count = _json_data.from_json(text, datatype)
        shape, fixed = [abs(size) for size in pattern], abs(math.prod(pattern))
        if ANY in pattern:
            shape[max(axis for axis, size in enumerate(pattern) if size == ANY)] = count // fixed
        if math.prod(shape) != count:
            raise ValueError(f"has {count} elements, which do not fit its shape {list(pattern)}")
    except ValueError as error:
        raise RequestError(f"input {name!r} {error}") from None
    return Tensor(name, datatype, shape, data)


def write_response(identity: Mapping[str, str], response: InferResponse) -> bytes:
    document: dict[str, Any] = dict(identity)
    document |= {name: value for name, value in response.parameters.items() if name.startswith("sequence_")}
    document |= {tensor.name: output_data(tensor, unwrap_single=True) for tensor in response.outputs}
    return msgspec.json.encode(document)
