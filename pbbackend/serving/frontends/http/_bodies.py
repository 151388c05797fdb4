"""The bodies of inference requests and responses. A body is a JSON head, and then the data of any binary tensors.

Every function raises RequestError, which names the tensor at fault.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import pydantic_core

from pbbackend.serving._errors import ErrorCode, RequestError, brief
from pbbackend.serving._messages import InferRequest, InferResponse, Tensor
from pbbackend.serving._signature import ANY, Signature
from pbbackend.serving._tensors import DTYPES, join_strings
from pbbackend.serving.frontends.http import _json_data, _schema

HEAD_LENGTH_HEADER = "Inference-Header-Content-Length"

_NO_PARAMETERS = _schema.TensorParameters()


class OutputFormats(NamedTuple):
    """Which outputs the client wants as binary data. The others go in the JSON."""

    binary_by_default: bool
    binary_by_name: dict[str, bool]

    def is_binary(self, tensor: Tensor) -> bool:
        return self.binary_by_name.get(tensor.name, self.binary_by_default)


def read_request(body: memoryview, head_bytes: int) -> tuple[InferRequest, OutputFormats]:
    """Binary tensors are views of `body`. Whether the request fits a model is not checked here."""
    document = _schema.parse_object(body[:head_bytes])
    head = _schema.validate(document)
    formats = OutputFormats(bool(head.parameters and head.parameters.binary_data_output), {})
    for output in head.outputs or ():
        if (is_binary := _parameters_of(output, "output").binary_data) is not None:
            formats.binary_by_name[output.name] = is_binary
    request = InferRequest(
        inputs=_read_inputs(head.inputs or [], body[head_bytes:]),
        output_names=[output.name for output in head.outputs or ()],
        id=head.id or "",
        parameters=document.get("parameters") or {},
    )
    return request, formats


def _parameters_of(entry: _schema.Input | _schema.Output, kind: str) -> _schema.TensorParameters:
    parameters = entry.parameters or _NO_PARAMETERS
    if parameters.shared_memory_region or parameters.classification:
        extension = "shared-memory" if parameters.shared_memory_region else "classification"
        raise RequestError(f"{kind} {brief(entry.name)} asks for the {extension} extension, which is not supported")
    return parameters


def _read_inputs(entries: list[_schema.Input], binary: memoryview) -> list[Tensor]:
    inputs = []
    last_binary = None
    for entry in entries:
        size = _parameters_of(entry, "input").binary_data_size
        try:
            if entry.datatype not in DTYPES:
                raise ValueError(f"has datatype {brief(entry.datatype)}, but it must be one of {', '.join(DTYPES)}")
            if entry.data is not None and size is None:
                data = _json_data.from_json(entry.data, entry.datatype, entry.shape)
            elif entry.data is not None or size is None:
                raise ValueError('must have either "data" or the parameter "binary_data_size"')
            elif 0 <= size <= len(binary):
                data, binary, last_binary = binary[:size], binary[size:], entry
            else:
                raise ValueError(f"has binary_data_size {brief(size)}, but the body has {len(binary)} bytes left")
        except ValueError as error:
            raise RequestError(f"input {brief(entry.name)} {error}") from None
        inputs.append(Tensor(entry.name, entry.datatype, entry.shape, data))
    if binary:
        after = "the JSON" if last_binary is None else f"input {brief(last_binary.name)}"
        raise RequestError(f"the body has {len(binary)} bytes left over after {after}")
    return inputs


def read_raw_request(body: bytes, signature: Signature) -> tuple[InferRequest, OutputFormats]:
    """A body with no head is one sample of the model's only input, and its size gives the shape."""
    title = f"a request whose {HEAD_LENGTH_HEADER} is 0"
    if len(signature.inputs) != 1:
        raise RequestError(f"{title} needs a model with one input, but this has {len(signature.inputs)}")
    [spec] = signature.inputs.values()
    shape = [1, *spec.shape[1:]] if signature.max_batch_size else list(spec.shape)
    if shape.count(ANY) > 1 or (spec.datatype == "BYTES" and set(shape) != {1}):
        raise RequestError(f"{title} cannot tell the shape of input {spec.name!r}, which takes {spec.shape}")
    if ANY in shape:
        shape[shape.index(ANY)] = len(body) // (abs(math.prod(shape)) * DTYPES[spec.datatype].itemsize)
    data = memoryview(join_strings([body]) if spec.datatype == "BYTES" else body)
    return InferRequest(inputs=[Tensor(spec.name, spec.datatype, shape, data)]), OutputFormats(True, {})


def _describe_output(tensor: Tensor, *, is_binary: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
    if is_binary:
        return entry | {"parameters": {"binary_data_size": len(tensor.data)}}
    try:
        return entry | {"data": _json_data.to_json(tensor)}
    except ValueError as error:
        raise RequestError(f"output {tensor.name!r} {error}") from None


def write_head(identity: Mapping[str, str], response: InferResponse, formats: OutputFormats) -> bytes:
    """`identity` has the keys that name the model and the request."""
    head: dict[str, Any] = dict(identity)
    if response.parameters:
        head["parameters"] = response.parameters
    head["outputs"] = [_describe_output(tensor, is_binary=formats.is_binary(tensor)) for tensor in response.outputs]
    try:
        return pydantic_core.to_json(head, inf_nan_mode="constants")
    except pydantic_core.PydanticSerializationError as error:
        raise RequestError(f"the response's parameters cannot be sent as JSON: {error}", ErrorCode.INTERNAL) from None
