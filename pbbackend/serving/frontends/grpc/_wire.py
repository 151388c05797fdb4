"""The protocol's inference messages, to and from the server's own. Faults are RequestErrors."""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeAlias

import grpc
import numpy as np

from pbbackend.serving._errors import ErrorCode, RequestError, brief
from pbbackend.serving._messages import InferRequest, InferResponse, Tensor
from pbbackend.serving._models import Model
from pbbackend.serving._tensors import DTYPES, Array, check_count, join_strings
from pbbackend.serving.frontends._classes import check_classes, with_classes
from pbbackend.serving.frontends.service import MAX_FIELDS, check_parameter_name, unsupported_extension

Message = Any  # The generated classes have no type annotations.
Context: TypeAlias = grpc.aio.ServicerContext

EMPTY_FINAL = "triton_enable_empty_final_response"

_MAX_DETAILS_BYTES = 2500  # A client drops a status whose headers pass 8 kB, and escaping can triple the text.
_STATUS_NAMES = {ErrorCode.INVALID_ARG: "INVALID_ARGUMENT", ErrorCode.UNSUPPORTED: "UNIMPLEMENTED"}
_CONTENTS = {  # The field for each datatype, and its own type. FP16 and BF16 have none.
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(["INT8", "INT16", "INT32"], ("int_contents", np.int32)),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], ("uint_contents", np.uint32)),
    "INT64": ("int64_contents", np.int64),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    "BYTES": ("bytes_contents", object),
}


async def abort(context: Context, error: RequestError) -> NoReturn:
    details = str(error).encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")
    await context.abort(grpc.StatusCode[_STATUS_NAMES.get(error.code, error.code.name)], details)
    raise AssertionError("abort() has returned")


def values_of(parameters: Mapping[str, Message]) -> dict[str, Any]:
    """Each of the protocol's kinds of parameter is a message with one field set."""
    if len(parameters) > MAX_FIELDS:
        raise RequestError(f"the request has more than the limit of {MAX_FIELDS:,} parameters")
    values = {}
    for name in parameters:
        if not (fields := parameters[name].ListFields()):
            raise RequestError(f"parameter {brief(name)} has no value")
        values[name] = fields[0][1]
    return values


def set_value(parameter: Message, value: object) -> None:
    if isinstance(value, bool):
        parameter.bool_param = value
    elif isinstance(value, int):
        setattr(parameter, "int64_param" if value < 1 << 63 else "uint64_param", value)
    elif isinstance(value, float):
        parameter.double_param = value
    else:
        parameter.string_param = value


def read_request(message: Message, model: Model) -> tuple[InferRequest, dict[str, int]]:
    """Also returns how many classes the client wants of which outputs."""
    entries, outputs, raw = message.inputs, message.outputs, message.raw_input_contents
    if len(entries) + len(outputs) > MAX_FIELDS:
        raise RequestError(f"the request has more than the limit of {MAX_FIELDS:,} tensors")
    if (has_raw := bool(raw)) and len(raw) != len(entries):
        raise RequestError(f"the request has {len(entries)} inputs, but {len(raw)} raw_input_contents")
    inputs = []
    for index, entry in enumerate(entries):
        if entry.parameters:
            _parameters_of(entry, "input")
        try:
            if len(entry.shape) > 64:
                raise ValueError("has more than 64 dimensions")
            if has_raw and entry.HasField("contents") and entry.contents.ListFields():
                raise ValueError("has contents, but the request has raw_input_contents: use one or the other")
            data = raw[index] if has_raw else _contents(entry)
        except ValueError as error:
            raise RequestError(f"input {brief(entry.name)} {error}") from None
        inputs.append(Tensor(entry.name, entry.datatype, entry.shape[:], data))
    names, classes = [], {}
    for entry in outputs:
        names.append(entry.name)
        if entry.parameters and (count := _parameters_of(entry, "output").get("classification", 0)) != 0:
            if type(count) is not int:
                raise RequestError(f"output {brief(entry.name)} has classification {brief(count)}, not a whole number")
            classes[entry.name] = count
    if classes:
        check_classes(model, classes)
    parameters = {}
    if message.parameters:
        parameters = values_of(message.parameters)
        parameters.pop(EMPTY_FINAL, None)
        for name in parameters:
            check_parameter_name(name)
    return InferRequest(inputs, names, message.id, parameters), classes


def _parameters_of(entry: Message, kind: str) -> dict[str, Any]:
    if "shared_memory_region" in entry.parameters:
        raise unsupported_extension("shared-memory", asker=f"{kind} {brief(entry.name)}")
    return values_of(entry.parameters)


def _contents(entry: Message) -> bytes:
    datatype = entry.datatype
    if datatype not in DTYPES:
        raise ValueError(f"has datatype {brief(datatype)}, but it must be one of {', '.join(DTYPES)}")
    if datatype not in _CONTENTS:
        raise ValueError(f"is {datatype}, which has no field in contents: use raw_input_contents")
    field, dtype = _CONTENTS[datatype]
    for given, _ in entry.contents.ListFields():
        if given.name != field:
            raise ValueError(f"has {given.name}, but {datatype} goes in {field}")
    values = getattr(entry.contents, field)
    check_count(len(values), entry.shape[:])
    if datatype == "BYTES":
        return join_strings(values)
    wide: Array = np.fromiter(values, dtype, len(values))
    narrow = wide.astype(DTYPES[datatype], copy=False)
    if narrow is not wide and (wrapped := narrow != wide).any():
        raise ValueError(f"holds {wide[wrapped][0]}, which is outside the range of {datatype}")
    return narrow.tobytes()


def write_response(message: Message, response: InferResponse, model: Model, classes: Mapping[str, int]) -> None:
    """Fills in the outputs and the parameters."""
    if classes:
        response = with_classes(response, model, classes)
    for tensor in response.outputs:
        message.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        message.raw_output_contents.append(bytes(tensor.data))
    for name, value in response.parameters.items():
        try:
            set_value(message.parameters[name], value)
        except (TypeError, ValueError):
            fault = f"the response's parameter {brief(name)} is {brief(value)}, which gRPC cannot carry"
            raise RequestError(fault, ErrorCode.INTERNAL) from None
