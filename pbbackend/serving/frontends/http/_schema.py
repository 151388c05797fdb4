"""The JSON of requests. A null is the same as leaving a key out, and unknown keys are ignored."""

from typing import Annotated

import msgspec
from msgspec import Raw, Struct

ABSENT = Raw(b"null")
MAX_DIMENSIONS = 64  # numpy's limit.


class TensorParameters(Struct, gc=False):
    shared_memory_region: str | None = None
    classification: int | None = None  # Of an output.
    binary_data: bool | None = None  # Of an output.
    binary_data_size: int | None = None  # Of an input.


class Output(Struct, gc=False):
    name: str
    parameters: TensorParameters | None = None


class Input(Struct, gc=False):
    name: str
    datatype: str
    shape: Raw
    parameters: TensorParameters | None = None
    data: Raw = ABSENT


class Inference(Struct, gc=False):
    id: str | None = None
    parameters: dict[str, Raw] | None = None
    outputs: list[Output] | None = None
    inputs: list[Input] | None = None


class Index(Struct):
    ready: bool | None = None


class ModelControl(Struct):
    parameters: dict[str, Raw] | None = None


INFERENCE = msgspec.json.Decoder(Inference)
INDEX = msgspec.json.Decoder(Index)
MODEL_CONTROL = msgspec.json.Decoder(ModelControl)
OBJECT = msgspec.json.Decoder(dict[str, Raw])
SHAPE = msgspec.json.Decoder(
    Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]], msgspec.Meta(max_length=MAX_DIMENSIONS)]
)
