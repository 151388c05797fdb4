"""model.safetensors: the global model's state_dict, and what is needed to serve it.

local/client-N.safetensors: the tensors in which that client's own model differs from it.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import METADATA_KEY, parsing, writing
from pbbackend._runfolder.settings import read_config
from pbbackend.errors import BadValue

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A scaling is [mean, deviation]. What is None is left out of the file."""

    input_shape: Sequence[int]  # Of one sample, as the data set holds it.
    input_dtype: str  # Empty if the input is not one array.
    scale: float  # What a uint8 sample is divided by.
    outputs: int
    x_scaling: Sequence[Sequence[float]] | None = None
    y_scaling: Sequence[float] | None = None
    class_names: Sequence[str] | None = None
    feature_names: Sequence[str] | None = None
    columns: Mapping[str, Any] | None = None  # How a table's cells become the input: `pbbackend.data.columns`.


def write_model(folder: Path, weights: Mapping[str, Tensor], info: ModelInfo) -> str:
    """Returns the file's SHA-256."""
    from pbbackend._runfolder.state_files import save_weights

    stored = {key: value for key, value in asdict(info).items() if value is not None}
    save_weights(folder / names.MODEL, weights, {METADATA_KEY: json.dumps(stored)}, durable=True)
    with (folder / names.MODEL).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def weights_file(path: Path) -> Path:
    """A run's folder stands for its model."""
    return path / names.MODEL if path.is_dir() else path


def read_model_info(path: Path) -> ModelInfo:
    """`path` is a run's folder, or a copy of its model."""
    with parsing(weights_file(path)), safetensors.safe_open(weights_file(path), "numpy") as file:
        stored = json.loads(file.metadata()[METADATA_KEY])
        return ModelInfo(**{field.name: stored[field.name] for field in fields(ModelInfo) if field.name in stored})


def write_local(folder: Path, clients: Iterable[tuple[int, Mapping[str, Any]]]) -> None:
    """Replaces all clients' files."""
    from pbbackend._runfolder.state_files import save_weights

    with writing(folder / names.LOCAL_MODELS):
        (folder / names.LOCAL_MODELS).mkdir(exist_ok=True)
    stale = set((folder / names.LOCAL_MODELS).glob("client-*.safetensors"))
    for client, values in clients:
        save_weights(_local_path(folder, client), values, durable=True)
        stale.discard(_local_path(folder, client))
    for path in stale:
        path.unlink()


def _local_path(folder: Path, client: int) -> Path:
    return folder / names.LOCAL_MODELS / f"client-{client}.safetensors"


def clients_with_local(folder: Path) -> list[int]:
    numbers = (path.stem.removeprefix("client-") for path in (folder / names.LOCAL_MODELS).glob("client-*.safetensors"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def read_local(folder: Path, client: int) -> dict[str, Tensor]:
    """Empty for a client that never trained."""
    from pbbackend._runfolder.state_files import load_weights

    path = _local_path(folder, client)
    return load_weights(path) if path.exists() else {}


def read_weights(folder: Path, client: int | None = None) -> dict[str, Tensor]:
    """With `client`, that client's own model. One that never trained has the local tensors as they were built."""
    from pbbackend._runfolder.state_files import load_weights

    weights = load_weights(folder / names.MODEL)
    if client is None:
        return weights
    total = read_config(folder)["clients"]["total"]
    if client not in range(total):
        raise BadValue(f"client is {client!r}, but the run's clients are numbered from 0 to {total - 1}")
    return weights | read_local(folder, int(client))
