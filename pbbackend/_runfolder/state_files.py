"""State as a safetensors file: its tensors and arrays as they are, and the plain data around them as JSON.

The JSON is the tensor named "tree", as UTF-8. In it every object is a tagged value: {"dict": [[key, value], ...]},
{"tuple": [...]}, {"bytes": hex}, {"tensor": name} or {"array": name}.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from pbbackend._runfolder.formats import check_checksum, parsing, writing
from pbbackend._util.whole_files import replacing
from pbbackend.errors import BadType

_CHECKSUM_KEY = "crc32"  # In the file's metadata.
_PACKED = ":packed"


def _without_shared_memory(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that overlap, such as tied weights. The others, which may be large, stay."""
    owned = {name: tensor.detach().cpu().resolve_conj().resolve_neg().contiguous() for name, tensor in tensors.items()}
    end = 0
    for name, tensor in sorted(owned.items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() < end or not tensor.nbytes:
            owned[name] = tensor.clone()
        else:
            end = tensor.data_ptr() + tensor.nbytes
    return owned


def _flatten(state: object) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}

    def store(tensor: Tensor, path: str) -> str:
        name = f"{len(tensors)}{path.encode(errors='replace').decode()}"
        tensors[name] = tensor
        return name

    def convert(value: Any, path: str) -> object:
        if isinstance(value, Tensor):
            return {"tensor": store(value, path)}
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return value.item()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": store(torch.tensor(np.array(value, order="C")), path)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, Mapping):
            return {"dict": [[convert(key, path), convert(item, f"{path}/{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [convert(item, f"{path}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        raise BadType(
            f"cannot keep a {type(value).__name__} at {path}: state holds None, numbers, text, bytes, arrays and "
            "tensors, in lists, tuples and dicts"
        )

    tree = bytearray(json.dumps(convert(state, "")).encode())
    return _without_shared_memory(tensors) | {"tree": torch.frombuffer(tree, dtype=torch.uint8)}


def _unflatten(tensors: Mapping[str, Tensor]) -> Any:
    # Cloned, because what safetensors loads may be a view of the file, and aligned otherwise than torch would.
    readers: dict[str, Callable[[Any], object]] = {
        "dict": dict,
        "tuple": tuple,
        "bytes": bytes.fromhex,
        "tensor": lambda name: tensors[name].clone(),
        "array": lambda name: tensors[name].clone().numpy(),
    }

    def read(tagged: dict[str, Any]) -> object:
        ((tag, content),) = tagged.items()
        return readers[tag](content)

    return json.loads(tensors["tree"].numpy().tobytes(), object_hook=read)


def dumps(state: object) -> bytes:
    return safetensors.torch.save(_flatten(state))


def loads(data: bytes) -> Any:
    return _unflatten(safetensors.torch.load(data))


def checksum(tensors: Mapping[str, Tensor]) -> int:
    """Of all that is read from a file: each tensor's name, dtype, shape and bytes."""
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc


def _save(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None, *, durable: bool) -> None:
    with writing(path), replacing(path, durable=durable) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors makes files that only their owner can read.
        safetensors.torch.save_file(tensors, partial, metadata)
        partial.chmod(mode)


def save(path: Path, state: object) -> None:
    """With a checksum, and so that it survives a loss of power."""
    tensors = _flatten(state)
    _save(path, tensors, {_CHECKSUM_KEY: str(checksum(tensors))}, durable=True)


def load(path: Path) -> tuple[Any, bool]:
    """The state, and whether the file has a checksum. Raises Damaged if that does not match."""
    with parsing(path), safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if (expected := (file.metadata() or {}).get(_CHECKSUM_KEY)) is not None:
            check_checksum(path, found=checksum(tensors), expected=int(expected))
        return _unflatten(tensors), expected is not None


def save_weights(
    path: Path, weights: Mapping[str, Any], metadata: dict[str, str] | None = None, *, durable: bool = False
) -> None:
    """A plain safetensors file, which `model.load_state_dict(load_file(path))` reads.

    A module's extra state that is no tensor becomes the bytes of a state file, which takes `load_weights` to read.
    """
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    for name in weights.keys() - tensors.keys():
        tensors[name + _PACKED] = torch.frombuffer(bytearray(dumps(weights[name])), dtype=torch.uint8)
    _save(path, _without_shared_memory(tensors), metadata, durable=durable)


def load_weights(path: Path) -> dict[str, Any]:
    with parsing(path):
        return {
            name.removesuffix(_PACKED): loads(tensor.numpy().tobytes()) if name.endswith(_PACKED) else tensor
            for name, tensor in safetensors.torch.load_file(path).items()
        }
