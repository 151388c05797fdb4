"""The bodies of KServe v2 inference requests and responses, with Triton's binary tensors.

This runs in the stubs, so a large body costs the host's event loop no more than a copy.
"""

import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pbbackend.serving import _tensors
from pbbackend.serving._refusal import Refusal, brief
from pbbackend.serving._signature import ANY, Port, Signature
from pbbackend.serving._tensors import Array

T = TypeVar("T")

HEADER_LENGTH = "Inference-Header-Content-Length"

_KIND_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "a whole number"}
_EXTENSIONS = {"shared_memory_region": "the shared-memory extension", "classification": "the classification extension"}


class Reply(NamedTuple):
    """With status 200, `head` is JSON and `blocks` are the binary tensors. Otherwise `head` is the error."""

    status: int
    head: str
    blocks: list[Array]


@dataclass(frozen=True)
class Request:
    id: str
    parameters: dict[str, Any]
    inputs: dict[str, Array]
    outputs: dict[str, bool]  # Those that are wanted, and whether as binary.


def inflate(body: Array, max_bytes: int) -> Array:
    """Takes gzip and deflate alike."""
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        data = stream.decompress(body.data, max_bytes + 1)
    except zlib.error as error:
        raise Refusal(f"the body cannot be decompressed: {error}") from None
    if len(data) > max_bytes:
        raise Refusal(f"the body decompresses to more than the limit of {max_bytes:,} bytes", 413)
    if not stream.eof:
        raise Refusal("the body cannot be decompressed: it is cut short")
    return np.frombuffer(data, np.uint8)


def parse_object(text: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the request is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise Refusal(f"the request must be a JSON object, not {brief(parsed)}")
    return parsed


def _field(owner: Mapping[str, Any], key: str, kind: type[T], title: str, default: T | None = None) -> T:
    value = owner.get(key)
    if value is None:
        if default is None:
            raise Refusal(f'{title} has no "{key}"')
        return default
    if type(value) is not kind:
        raise Refusal(f'{title} has {brief(value)} as its "{key}", which must be {_KIND_NAMES[kind]}')
    return value


def read_request(body: Array, head_bytes: int | None, signature: Signature) -> Request:
    """Raises Refusal, which names the tensor at fault."""
    if head_bytes == 0:
        return _read_raw_request(body, signature)
    if head_bytes is None:
        head_bytes = len(body)
    elif head_bytes > len(body):
        raise Refusal(f"{HEADER_LENGTH} is {head_bytes}, but the body has only {len(body)} bytes")
    head = parse_object(body[:head_bytes].tobytes())
    parameters = _field(head, "parameters", dict, "the request", {})
    all_binary = _field(parameters, "binary_data_output", bool, "the request", False)
    outputs = {
        port.name: _field(options, "binary_data", bool, title, all_binary)
        for port, title, _, options in _entries(head, "output", signature.outputs)
    }
    return Request(
        id=_field(head, "id", str, "the request", ""),
        parameters=parameters,
        inputs=_read_inputs(head, body[head_bytes:], signature),
        outputs=outputs or dict.fromkeys(signature.outputs, all_binary),
    )


def _read_raw_request(body: Array, signature: Signature) -> Request:
    """With no JSON, the body is one sample of the only input, and its size tells the shape."""
    title = f"a request whose {HEADER_LENGTH} is 0"
    if len(signature.inputs) != 1:
        raise Refusal(f"{title} needs a model with one input, but this has {len(signature.inputs)}")
    [port] = signature.inputs.values()
    shape = [1, *port.shape[1:]] if signature.max_batch_size else list(port.shape)
    if shape.count(ANY) > 1 or (port.datatype == "BYTES" and set(shape) != {1}):
        raise Refusal(f"{title} cannot tell the shape of input {port.name!r}, which takes {port.shape}")
    if port.datatype == "BYTES":
        array = np.array([body.tobytes()], object).reshape(shape)
    else:
        if ANY in shape:
            shape[shape.index(ANY)] = len(body) // (abs(math.prod(shape)) * _tensors.DTYPES[port.datatype].itemsize)
        try:
            array = _tensors.from_bytes(body, port.datatype, shape)
        except ValueError as error:
            raise Refusal(f"input {port.name!r} {error}") from None
    inputs = {port.name: port.inward(array)}
    return Request(id="", parameters={}, inputs=inputs, outputs=dict.fromkeys(signature.outputs, True))


def _entries(
    head: Mapping[str, Any], kind: str, ports: Mapping[str, Port]
) -> list[tuple[Port, str, dict[str, Any], dict[str, Any]]]:
    """For each tensor that is listed: its port, its title in messages, its entry, and its parameters."""
    found = {}
    for entry in _field(head, f"{kind}s", list, "the request", []):
        if not isinstance(entry, dict):
            raise Refusal(f"an {kind} must be an object, not {brief(entry)}")
        name = _field(entry, "name", str, f"an {kind}")
        title = f"{kind} {brief(name)}"
        if name not in ports:
            raise Refusal(f"the model has no {title}: it has {', '.join(map(repr, ports)) or 'none'}")
        if name in found:
            raise Refusal(f"{title} is listed twice")
        options = _field(entry, "parameters", dict, title, {})
        for key, extension in _EXTENSIONS.items():
            if options.get(key):
                raise Refusal(f"{title} asks for {extension}, which is not supported")
        found[name] = ports[name], title, entry, options
    return list(found.values())


def _read_inputs(head: Mapping[str, Any], rest: Array, signature: Signature) -> dict[str, Array]:
    inputs: dict[str, Array] = {}
    batches: dict[int, str] = {}
    last_binary = "the JSON"
    for port, title, entry, options in _entries(head, "input", signature.inputs):
        shape = _checked_shape(port, title, entry)
        if signature.max_batch_size:
            _check_batch(shape[0], title, signature.max_batch_size, batches)
        if ("data" in entry) == ("binary_data_size" in options):
            raise Refusal(f'{title} must have either "data" or the parameter "binary_data_size"')
        try:
            if "data" in entry:
                array = _tensors.from_json(entry["data"], port.datatype, shape)
            else:
                size = _field(options, "binary_data_size", int, title)
                if not 0 <= size <= len(rest):
                    raise Refusal(
                        f"{title} has binary_data_size {brief(size)}, but the body has {len(rest)} bytes left"
                    )
                array, rest, last_binary = _tensors.from_bytes(rest[:size], port.datatype, shape), rest[size:], title
        except ValueError as error:
            raise Refusal(f"{title} {error}") from None
        inputs[port.name] = port.inward(array)
    for port in signature.inputs.values():
        if port.name not in inputs and not port.is_optional:
            raise Refusal(f"input {port.name!r} is missing")
    if len(rest):
        raise Refusal(f"the body has {len(rest)} bytes left over after {last_binary}")
    return inputs


def _checked_shape(port: Port, title: str, entry: Mapping[str, Any]) -> list[int]:
    if (datatype := _field(entry, "datatype", str, title)) != port.datatype:
        raise Refusal(f"{title} has datatype {brief(datatype)}, but the model takes {port.datatype}")
    shape = _field(entry, "shape", list, title)
    if not all(type(size) is int and 0 <= size < 1 << 63 for size in shape) or not port.accepts(shape):
        raise Refusal(f"{title} has shape {brief(shape)}, but the model takes {port.shape}")
    return shape


def _check_batch(size: int, title: str, limit: int, seen: dict[int, str]) -> None:
    if not 1 <= size <= limit:
        raise Refusal(f"{title} has a batch of {size}, but the model takes from 1 to {limit}")
    for other_size, other in seen.items():
        if other_size != size:
            raise Refusal(f"{title} has a batch of {size}, but {other} has one of {other_size}")
    seen.setdefault(size, title)


def write_response(head: dict[str, Any], request: Request, arrays: Mapping[str, Array], signature: Signature) -> Reply:
    """As in Triton, an output has the type and shape that the model gave it, and is left out if it gave none."""
    entries, blocks = [], []
    for name, is_binary in request.outputs.items():
        if name not in arrays:
            continue
        array = signature.outputs[name].outward(arrays[name])
        entry: dict[str, Any] = {"name": name, "datatype": _tensors.datatype_of(array.dtype), "shape": array.shape}
        try:
            if is_binary:
                blocks.append(_tensors.to_bytes(array))
                entry["parameters"] = {"binary_data_size": len(blocks[-1])}
            else:
                entry["data"] = _tensors.to_json(array)
        except ValueError as error:
            raise Refusal(f"output {name!r} {error}") from None
        entries.append(entry)
    head = head | ({"id": request.id} if request.id else {}) | {"outputs": entries}
    return Reply(200, json.dumps(head, separators=(",", ":")), blocks)
