"""The bodies of inference requests and responses. A body is a JSON head, and then the data of any binary tensors.

Every function raises RequestError, which names the tensor at fault.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import msgspec

from pbbackend.serving._errors import ErrorCode, RequestError, brief
from pbbackend.serving._messages import InferRequest, InferResponse, Tensor
from pbbackend.serving._signature import ANY, Signature
from pbbackend.serving._tensors import DTYPES, join_strings
from pbbackend.serving.frontends.http import _json, _json_data, _schema
from pbbackend.serving.frontends.service import check_parameter_name, unsupported_extension

HEAD_LENGTH_HEADER = "Inference-Header-Content-Length"

_NO_PARAMETERS = _schema.TensorParameters()
_MAX_SHAPE_BYTES = 8192


class OutputFormats(msgspec.Struct, gc=False):
    """Which outputs the client wants as binary data, and how many classes of which."""

    binary_by_default: bool
    binary_by_name: dict[str, bool]
    classes: dict[str, int]


def read_request(body: bytes | memoryview, head_bytes: int) -> tuple[InferRequest, OutputFormats]:
    """Binary tensors are slices of `body`. Whether the request fits a model is not checked here."""
    head = _json.decode(_schema.INFERENCE, body[:head_bytes])
    parameters: dict[str, Any] = {}
    is_binary = False
    if head.parameters:
        parameters = _json.parameters(head.parameters)
        for name in parameters:
            check_parameter_name(name)
        if not isinstance(is_binary := parameters.get("binary_data_output", False), bool):
            raise RequestError(f"parameter 'binary_data_output' is {brief(is_binary)}, but must be true or false")
    formats, output_names = OutputFormats(is_binary, {}, {}), []
    for output in head.outputs or ():
        output_names.append(output.name)
        wanted = _parameters_of(output, "output")
        if wanted.binary_data is not None:
            formats.binary_by_name[output.name] = wanted.binary_data
        if wanted.classification:
            formats.classes[output.name] = wanted.classification
    inputs = _read_inputs(head.inputs or [], body[head_bytes:])
    return InferRequest(inputs, output_names, head.id or "", parameters), formats


def _parameters_of(entry: _schema.Input | _schema.Output, kind: str) -> _schema.TensorParameters:
    parameters = entry.parameters or _NO_PARAMETERS
    if parameters.shared_memory_region:
        raise unsupported_extension("shared-memory", asker=f"{kind} {brief(entry.name)}")
    return parameters


def _read_inputs(entries: list[_schema.Input], binary: bytes | memoryview) -> list[Tensor]:
    inputs = []
    last_binary = None
    for entry in entries:
        size = None if entry.parameters is None else _parameters_of(entry, "input").binary_data_size
        try:
            if entry.datatype not in DTYPES:
                raise ValueError(f"has datatype {brief(entry.datatype)}, but it must be one of {', '.join(DTYPES)}")
            shape, text = _read_shape(entry.shape), bytes(entry.data)
            if (text == b"null") == (size is None):
                raise ValueError('must have either "data" or the parameter "binary_data_size"')
            if size is None:
                if text[:1] != b"[":
                    raise ValueError(f'has {_shown(entry.data)} as its "data", which must be a list')
                data, _ = _json_data.from_json(text, entry.datatype, shape)
            elif 0 <= size <= len(binary):
                data, binary, last_binary = binary[:size], binary[size:], entry
            else:
                raise ValueError(f"has binary_data_size {brief(size)}, but the body has {len(binary)} bytes left")
        except ValueError as error:
            raise RequestError(f"input {brief(entry.name)} {error}") from None
        inputs.append(Tensor(entry.name, entry.datatype, shape, data))
    if binary:
        after = "the JSON" if last_binary is None else f"input {brief(last_binary.name)}"
        raise RequestError(f"the body has {len(binary)} bytes left over after {after}")
    return inputs


def _read_shape(raw: msgspec.Raw) -> list[int]:
    try:
        if len(raw) <= _MAX_SHAPE_BYTES:
            shape: list[int] = _schema.SHAPE.decode(raw)
            return shape
    except msgspec.ValidationError:
        pass
    if memoryview(raw)[0] != ord("["):
        raise ValueError(f'has {_shown(raw)} as its "shape", which must be a list')
    wanted = f"at most {_schema.MAX_DIMENSIONS} whole numbers from 0 up"
    raise ValueError(f"has shape {_shown(raw)}, but a shape must be {wanted}")


def _shown(raw: msgspec.Raw) -> str:
    start = bytes(memoryview(raw)[:_MAX_SHAPE_BYTES])
    with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
        return brief(msgspec.json.decode(start))
    return f"{start[:40].decode(errors='replace')}..."


def read_raw_request(body: bytes | memoryview, signature: Signature) -> tuple[InferRequest, OutputFormats]:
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
    data = join_strings([bytes(body)]) if spec.datatype == "BYTES" else body
    return InferRequest([Tensor(spec.name, spec.datatype, shape, data)]), OutputFormats(True, {}, {})


def output_data(tensor: Tensor, *, unwrap_single: bool = False) -> msgspec.Raw:
    try:
        return _json_data.to_json(tensor, unwrap_single=unwrap_single)
    except ValueError as error:
        raise RequestError(f"output {tensor.name!r} {error}") from None


def write_head(identity: Mapping[str, str], response: InferResponse, formats: OutputFormats) -> bytes:
    """`identity` has the keys that name the model and the request."""
    head: dict[str, Any] = dict(identity)
    if response.parameters:
        head["parameters"] = response.parameters
    outputs = head["outputs"] = []
    for tensor in response.outputs:
        entry: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        if formats.binary_by_name.get(tensor.name, formats.binary_by_default):
            entry["parameters"] = {"binary_data_size": len(tensor.data)}
        else:
            entry["data"] = output_data(tensor)
        outputs.append(entry)
    try:
        return msgspec.json.encode(head)
    except (TypeError, ValueError) as error:
        raise RequestError(f"the response's parameters cannot be sent as JSON: {error}", ErrorCode.INTERNAL) from None
