"""What a model takes and gives, according to its config."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pbbackend.errors import ConfigError
from pbbackend.serving._errors import RequestError, brief
from pbbackend.serving._messages import MAX_INLINE_BYTES, InferRequest, Tensor
from pbbackend.serving._tensors import CONFIG_TYPES, DTYPES, Array, from_array, input_array

ANY = -1  # In a shape: a dimension of any size.


@dataclass(frozen=True, kw_only=True, slots=True)
class TensorSpec:
    """One input or output. Both shapes start with the batch dimension, if the model has one."""

    name: str
    datatype: str
    dtype: np.dtype[Any]
    is_number: bool  # Any bytes of the right length are then valid.
    shape: list[int]  # As clients see it.
    model_shape: list[int]  # As the model sees it, which is another list only under `reshape`.
    dims: list[int]  # `shape` without the batch dimension.
    is_optional: bool
    is_ragged: bool  # Whether the requests of one batch may differ in its shape.

    def unpack_input(self, packed: list[Any]) -> Array:
        """What a model gets for a packed Tensor that has been checked. Raises RequestError for bad BYTES."""
        _, _, shape, data = packed
        if type(data) is bytes and data and self.is_number:  # Most are small, and one call of numpy is quickest.
            array: Array = np.ndarray(shape, self.dtype, bytearray(data))
        else:
            array = input_array(Tensor(*packed))
        return array if self.shape is self.model_shape else _reshape(array, self.shape, self.model_shape)

    def pack_output(self, array: Array) -> list[Any]:
        """The packed Tensor for a model's array. Raises ValueError if that contradicts the config."""
        if self.shape is not self.model_shape and fits(array.shape, self.model_shape):
            array = _reshape(array, self.model_shape, self.shape)
        elif not fits(array.shape, self.shape):
            raise ValueError(f"has shape {list(array.shape)}, but the config says {self.model_shape}")
        if array.dtype is self.dtype and self.is_number and array.nbytes <= MAX_INLINE_BYTES:
            return [self.name, self.datatype, [*array.shape], array.tobytes()]
        tensor = from_array(self.name, array)
        if tensor.datatype != self.datatype:
            raise ValueError(f"has datatype {tensor.datatype}, but the config says {self.datatype}")
        return tensor.pack()

    def describe(self) -> dict[str, object]:
        return {"name": self.name, "datatype": self.datatype, "shape": self.shape}


def fits(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    if len(shape) != len(pattern):
        return False
    for axis, want in enumerate(pattern):  # noqa: SIM110  Every tensor comes here, and `all` is slower.
        if want != ANY and want != shape[axis]:
            return False
    return True


def _reshape(array: Array, source: Sequence[int], target: Sequence[int]) -> Array:
    free = (size for size, want in zip(array.shape, source, strict=True) if want == ANY)
    return array.reshape([next(free) if want == ANY else want for want in target])


def _check_names(kind: str, names: Sequence[str], specs: Mapping[str, TensorSpec]) -> None:
    seen = set()
    for name in names:
        if name not in specs:
            raise RequestError(f"the model has no {kind} {brief(name)}: it has {', '.join(map(repr, specs)) or 'none'}")
        if name in seen:
            raise RequestError(f"{kind} {name!r} is listed twice")
        seen.add(name)


class Signature:
    """Raises ConfigError for a config whose inputs or outputs are invalid.

    With `takes_rows`, an input may also be a table's rows, as BYTES or FP32. The model checks their width.
    """

    def __init__(self, config: Mapping[str, Any], *, takes_rows: bool = False) -> None:
        self._row_types = ("BYTES", "FP32") if takes_rows else ()
        self.max_batch_size: int = config["max_batch_size"]
        if not isinstance(self.max_batch_size, int) or self.max_batch_size < 0:
            raise ConfigError(f"max_batch_size is {self.max_batch_size!r}, but must be a whole number from 0 up")
        self.inputs = self._specs("input", config["input"])
        if takes_rows:
            self.inputs = {name: replace(spec, is_number=False) for name, spec in self.inputs.items()}
        self.outputs = self._specs("output", config["output"])
        self._input_names = list(self.inputs)
        if not self.inputs and not self.outputs:
            raise ConfigError("it has no input and no output: list them in config.pbtxt, or in auto_complete_config")

    def check(self, request: InferRequest) -> int:
        """Returns the size of the request's batch. It reads no data, so it is quick at any size.

        Raises RequestError, which names the tensor at fault.
        """
        inputs = request.inputs
        names = [tensor.name for tensor in inputs]
        if request.output_names:
            _check_names("output", request.output_names, self.outputs)
        if is_unusual := names != self._input_names:
            _check_names("input", names, self.inputs)
        for tensor in inputs:
            if fault := self._fault_of(tensor, inputs[0]):
                raise RequestError(f"input {tensor.name!r} {fault}")
        for spec in self.inputs.values() if is_unusual else ():
            if not spec.is_optional and spec.name not in names:
                raise RequestError(f"input {spec.name!r} is missing")
        return inputs[0].shape[0] if self.max_batch_size and inputs else 1

    def _fault_of(self, tensor: Tensor, first: Tensor) -> str | None:
        spec, shape = self.inputs[tensor.name], tensor.shape
        if tensor.datatype in self._row_types and len(shape) == 2:
            spec = replace(spec, datatype=tensor.datatype, dtype=DTYPES[tensor.datatype], shape=[ANY, ANY])
        if tensor.datatype != spec.datatype:
            return f"has datatype {brief(tensor.datatype)}, but the model takes {spec.datatype}"
        if not fits(shape, spec.shape) or min(shape) < 0:
            return f"has shape {brief(shape)}, but the model takes {spec.shape}"
        if self.max_batch_size and not 1 <= shape[0] <= self.max_batch_size:
            return f"has a batch of {shape[0]}, but the model takes from 1 to {self.max_batch_size}"
        if self.max_batch_size and shape[0] != first.shape[0]:
            return f"has a batch of {shape[0]}, but input {first.name!r} has one of {first.shape[0]}"
        size = math.prod(shape) * spec.dtype.itemsize
        if spec.datatype != "BYTES" and len(tensor.data) != size:
            return f"has {len(tensor.data)} bytes, but shape {shape} of {spec.datatype} takes {size}"
        return None

    def _specs(self, kind: str, entries: Sequence[Mapping[str, Any]]) -> dict[str, TensorSpec]:
        specs: dict[str, TensorSpec] = {}
        for entry in entries:
            if not entry["name"]:
                raise ConfigError(f"an {kind} has no name")
            if entry["name"] in specs:
                raise ConfigError(f"{kind} {entry['name']!r} is listed twice")
            specs[entry["name"]] = self._spec(f"{kind} {entry['name']!r}", entry)
        return specs

    def _spec(self, title: str, entry: Mapping[str, Any]) -> TensorSpec:
        if entry["data_type"] not in CONFIG_TYPES:
            found = "no data_type" if entry["data_type"] == "TYPE_INVALID" else f"data_type {entry['data_type']!r}"
            raise ConfigError(f"{title} has {found}: use one of {', '.join(CONFIG_TYPES)}")
        dims = list(entry["dims"])
        reshaped = list(entry["reshape"]["shape"]) if "reshape" in entry else dims
        if not dims:
            raise ConfigError(f"{title} has no dims: for a single value, write dims: [1]")
        for sizes in dims, reshaped:
            if not all(isinstance(size, int) and (size == ANY or size > 0) for size in sizes):
                raise ConfigError(f"{title} has dims {sizes}, but each must be from 1 up, or -1 for any size")
        if dims.count(ANY) != reshaped.count(ANY) or math.prod(dims) != math.prod(reshaped):
            raise ConfigError(f"{title} has dims {dims}, which cannot be reshaped to {reshaped}")
        batch = [ANY] if self.max_batch_size else []
        shape, datatype = batch + dims, CONFIG_TYPES[entry["data_type"]]
        return TensorSpec(
            name=entry["name"],
            datatype=datatype,
            dtype=DTYPES[datatype],
            is_number=datatype not in ("BYTES", "BOOL"),
            shape=shape,
            model_shape=shape if reshaped == dims else batch + reshaped,
            dims=dims,
            is_optional=entry.get("optional", False),
            is_ragged=entry.get("allow_ragged_batch", False),
        )
