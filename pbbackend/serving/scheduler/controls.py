"""The control inputs of `sequence_batching`, which tell a model where a request is in its sequence."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pbbackend.errors import ConfigError
from pbbackend.serving._errors import RequestError, brief
from pbbackend.serving._messages import FILLER_ID, SEQUENCE_END, SEQUENCE_START, InferRequest, Tensor
from pbbackend.serving._signature import Signature
from pbbackend.serving._tensors import CONFIG_TYPES, DTYPES, from_array
from pbbackend.serving.scheduler.job import Job

_FALSE_TRUE = {"int32_false_true": np.int32, "fp32_false_true": np.float32, "bool_false_true": np.bool_}
_ID_TYPES = "TYPE_UINT64", "TYPE_INT64", "TYPE_UINT32", "TYPE_INT32", "TYPE_STRING"
_PREFIX = "CONTROL_SEQUENCE_"


class Controls:
    """Raises ConfigError for entries that are invalid."""

    def __init__(self, entries: Sequence[Mapping[str, Any]], signature: Signature) -> None:
        self._shape = [1, 1] if signature.max_batch_size else [1]
        self._switches: dict[str, list[list[Any]]] = {}  # By kind: the packed tensors for false and for true.
        self._id: tuple[str, str] | None = None  # Its name and datatype.
        taken = set(signature.inputs)
        for entry in entries:
            name = entry["name"]
            if not name or name in taken or len(entry["control"]) != 1:
                raise ConfigError(f"control_input {name!r} needs a name that no other input has, and one control")
            taken.add(name)
            self._add(name, entry["control"][0])

    def _add(self, name: str, control: Mapping[str, Any]) -> None:
        kind = control["kind"].removeprefix(_PREFIX)
        if kind in self._switches or (kind == "CORRID" and self._id is not None):
            raise ConfigError(f"there is more than one control_input of kind {control['kind']}")
        given = [(control[key], dtype) for key, dtype in _FALSE_TRUE.items() if control[key]]
        if kind == "CORRID":
            if given or control["data_type"] not in _ID_TYPES:
                raise ConfigError(f"control_input {name!r} needs only a data_type, one of {', '.join(_ID_TYPES)}")
            self._id = name, CONFIG_TYPES[control["data_type"]]
        elif len(given) != 1 or len(given[0][0]) != 2:
            raise ConfigError(f"control_input {name!r} needs two values, in one of {', '.join(_FALSE_TRUE)}")
        else:
            values, dtype = given[0]
            self._switches[kind] = [from_array(name, np.full(self._shape, value, dtype)).pack() for value in values]

    def check(self, sequence_id: int | str) -> None:
        """Raises RequestError if the control input for the id cannot hold this one."""
        if self._id is not None:
            datatype = self._id[1]
            is_text = isinstance(sequence_id, str)
            if is_text != (datatype == "BYTES") or not (is_text or int(sequence_id) <= np.iinfo(DTYPES[datatype]).max):
                raise RequestError(f"sequence_id is {brief(sequence_id)}, but the model takes one of type {datatype}")

    def takes_text(self) -> bool:
        return self._id is not None and self._id[1] == "BYTES"

    def inputs_for(self, job: Job) -> list[list[Any]]:
        """Packed tensors. A job with no rows only fills an empty slot."""
        values = {"START": job.flags & SEQUENCE_START, "END": job.flags & SEQUENCE_END, "READY": job.rows}
        tensors = [switch[bool(values[kind])] for kind, switch in self._switches.items()]
        if self._id is not None:
            name, datatype = self._id
            value = job.sequence_id or ("" if datatype == "BYTES" else 0)
            tensors.append(from_array(name, np.full(self._shape, value, DTYPES[datatype])).pack())
        return tensors


def filler_like(job: Job) -> Job:
    """A job for an empty slot, which keeps the others at their places in the batch. It has zeros, and no client."""
    inputs = []
    for tensor in job.request.inputs:
        size = 4 * math.prod(tensor.shape) if tensor.datatype == "BYTES" else len(tensor.data)
        inputs.append(Tensor(tensor.name, tensor.datatype, tensor.shape, bytes(size)))
    filler = Job(InferRequest(inputs), None, 0, job.table)
    filler.id = FILLER_ID
    return filler
