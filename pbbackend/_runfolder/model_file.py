"""model.safetensors: the global model's state_dict, and what is needed to serve it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import METADATA_KEY, parsing

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A scaling is [mean, deviation]. What is None is left out of the file."""

    input_shape: Sequence[int]  # Of one sample, as the data set holds it.
    input_dtype: str
    scale: float  # What a uint8 sample is divided by.
    outputs: int
    x_scaling: Sequence[Sequence[float]] | None = None
    y_scaling: Sequence[float] | None = None
    class_names: Sequence[str] | None = None
    feature_names: Sequence[str] | None = None


def write_model(folder: Path, weights: Mapping[str, Tensor], info: ModelInfo) -> str:
    """Returns the file's SHA-256."""
    from pbbackend._runfolder.state_files import save_weights

    stored = {key: value for key, value in asdict(info).items() if value is not None}
    save_weights(folder / names.MODEL, weights, {METADATA_KEY: json.dumps(stored)}, durable=True)
    with (folder / names.MODEL).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_model_info(folder: Path) -> ModelInfo:
    with parsing(folder / names.MODEL), safetensors.safe_open(folder / names.MODEL, "numpy") as file:
        stored = json.loads(file.metadata()[METADATA_KEY])
        return ModelInfo(**{field.name: stored[field.name] for field in fields(ModelInfo) if field.name in stored})


def read_weights(folder: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    with parsing(folder / names.MODEL):
        return load_file(folder / names.MODEL)
