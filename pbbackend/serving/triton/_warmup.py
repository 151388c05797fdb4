"""`model_warmup`: sample requests that each stub runs before it takes any other, after a restart too."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pbbackend.errors import ConfigError
from pbbackend.serving._errors import RequestError
from pbbackend.serving._messages import InferRequest, Tensor, unpack_result
from pbbackend.serving._signature import Signature
from pbbackend.serving._source import Config
from pbbackend.serving._tensors import CONFIG_TYPES, DTYPES
from pbbackend.serving.triton._executor import Executor
from pbbackend.serving.triton._sender import Outbox


def warm_up(config: Config, folder: Path, signature: Signature, executor: Executor, outbox: Outbox) -> None:
    """Raises ConfigError if a sample is invalid, or the model fails it."""
    controls = {entry["name"] for entry in config.get("sequence_batching", {}).get("control_input", ())}
    for sample in config["model_warmup"]:
        try:
            if not sample["batch_size"]:  # Triton skips it too.
                continue
            if sample["batch_size"] > (most := max(signature.max_batch_size, 1)):
                raise RequestError(f"its batch_size is {sample['batch_size']}, but the model takes {most}")
            inputs = [_tensor(name, entry, folder, signature) for name, entry in sample["inputs"].items()]
            signature.check(InferRequest([tensor for tensor in inputs if tensor.name not in controls]))
            for _ in range(sample["count"] or 1):
                _run(inputs, sample["batch_size"], executor, outbox)
        except RequestError as error:
            raise ConfigError(f"the warmup sample {sample['name']!r} failed: {error}") from None


def _tensor(name: str, entry: Mapping[str, Any], folder: Path, signature: Signature) -> Tensor:
    if entry["data_type"] not in CONFIG_TYPES or min(entry["dims"], default=-1) < 0:
        raise RequestError(f"input {name!r} needs a data_type, and dims that are from 0 up")
    datatype, shape = CONFIG_TYPES[entry["data_type"]], [1] * bool(signature.max_batch_size) + entry["dims"]
    size = math.prod(shape) * (4 if datatype == "BYTES" else DTYPES[datatype].itemsize)
    if "input_data_file" in entry:
        try:
            data = (folder / "warmup" / entry["input_data_file"]).read_bytes()
        except OSError as error:
            raise RequestError(f"warmup/{entry['input_data_file']} cannot be read: {error.strerror}") from None
        return Tensor(name, datatype, shape, data if datatype == "BYTES" else data[:size])
    if "random_data" not in entry and "zero_data" not in entry:
        raise RequestError(f"input {name!r} needs zero_data, random_data or input_data_file")
    is_random = "random_data" in entry and datatype != "BYTES"
    return Tensor(name, datatype, shape, os.urandom(size) if is_random else bytes(size))


def _run(inputs: list[Tensor], batch_size: int, executor: Executor, outbox: Outbox) -> None:
    """As in Triton, a batch is so many requests of one row each."""
    tensors = [[tensor.name, tensor.datatype, tensor.shape, tensor.data] for tensor in inputs]
    results, *_ = executor.run([[-1 - index, 0, 0, 0, tensors, [], "", {}] for index in range(batch_size)])
    for sender in executor.rescheduled.values():
        sender._is_closed = True
    executor.rescheduled.clear()
    unfinished = results.count(None)
    while unfinished:
        packed, is_final = outbox.warmup_results.get()
        results.append(packed)
        unfinished -= is_final
    for packed in results:
        if packed is not True and isinstance(error := unpack_result(packed), RequestError):
            raise error
