"""The JSON of an inference request, and the messages for JSON that does not fit it."""

from typing import Annotated, Any

import pydantic_core
from pydantic import BaseModel, Field, StrictBool, StrictInt, StrictStr, ValidationError

from pbbackend.serving._errors import RequestError, brief

_MAX_DIMENSIONS = 64  # numpy's limit.
_EXPECTED = {  # By pydantic's type of error.
    "model_type": "an object",
    "list_type": "a list",
    "string_type": "a string",
    "bool_type": "true or false",
    "int_type": "a whole number",
}

_Size = Annotated[StrictInt, Field(ge=0, lt=1 << 63)]


class TensorParameters(BaseModel):
    shared_memory_region: Any = None
    classification: Any = None
    binary_data: StrictBool | None = None  # Of an output.
    binary_data_size: StrictInt | None = None  # Of an input.


class Output(BaseModel):
    name: StrictStr
    parameters: TensorParameters | None = None


class Input(BaseModel):
    name: StrictStr
    datatype: StrictStr
    shape: Annotated[list[_Size], Field(max_length=_MAX_DIMENSIONS, fail_fast=True)]
    parameters: TensorParameters | None = None
    data: list[Any] | None = None


class RequestParameters(BaseModel):
    binary_data_output: StrictBool | None = None


class RequestHead(BaseModel):
    """A null is the same as leaving a key out, and unknown keys are ignored."""

    id: StrictStr | None = None
    parameters: RequestParameters | None = None
    outputs: Annotated[list[Output], Field(fail_fast=True)] | None = None
    inputs: Annotated[list[Input], Field(fail_fast=True)] | None = None


def parse_object(data: memoryview) -> dict[str, Any]:
    """Takes NaN and Infinity, which Triton's client sends."""
    try:
        parsed = pydantic_core.from_json(str(data, "utf-8-sig"))
    except ValueError as error:
        raise RequestError(f"the request is not valid JSON in UTF-8: {error}") from None
    if not isinstance(parsed, dict):
        raise RequestError(f"the request must be a JSON object, not {brief(parsed)}")
    return parsed


def validate(document: dict[str, Any]) -> RequestHead:
    try:
        return RequestHead.model_validate(document)
    except ValidationError as error:
        raise RequestError(_explain(error.errors()[0], document)) from None


def _explain(fault: pydantic_core.ErrorDetails, document: dict[str, Any]) -> str:
    """Calls a tensor by its name, where pydantic gives its index."""
    title, key, value = "the request", fault["loc"][-1], fault["input"]
    match fault["loc"]:
        case (str(listed), int(index), *within):
            kind, entry = listed.removesuffix("s"), document[listed][index]
            if not within:
                return f"an {kind} must be an object, not {brief(entry)}"
            title = f"an {kind}" if within == ["name"] else f"{kind} {brief(entry['name'])}"
            if within[0] == "shape" and isinstance(shape := entry.get("shape"), list):
                wanted = f"at most {_MAX_DIMENSIONS} whole numbers from 0 up"
                return f"{title} has shape {brief(shape)}, but a shape must be {wanted}"
    if fault["type"] == "missing" or value is None:
        return f'{title} has no "{key}"'
    return f'{title} has {brief(value)} as its "{key}", which must be {_EXPECTED[fault["type"]]}'
