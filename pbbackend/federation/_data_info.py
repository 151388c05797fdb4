"""Puts the data set into shared memory. The server keeps only a description of it."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbbackend._runfolder.model_file import ModelInfo
from pbbackend.config import Config
from pbbackend.data.sources import load_for
from pbbackend.data.split import Split
from pbbackend.errors import ConfigError
from pbbackend.ipc import Arena

_FIRST_BATCH_ROWS = 32


@dataclass(frozen=True, kw_only=True)
class DataInfo:
    split: Split
    model_info: ModelInfo
    test_rows: int
    first_batch: tuple[NDArray[Any], NDArray[Any]]
    checksum: str
    client_names: tuple[str, ...] | None


def share(config: Config, source: Any, arena: Arena) -> DataInfo:
    """Fills the arena with the fields of the Runner's SharedData."""
    dataset = load_for(config, source)
    if not dataset.classes and config.train.target_accuracy is not None:
        raise ConfigError("train.target_accuracy is set, but the data's targets are numbers and not classes")
    split = Split(dataset, config)
    arrays = {name: getattr(dataset, name) for name in ("train_x", "train_y", "test_x", "test_y")}
    outputs = dataset.classes or math.prod(dataset.train_y.shape[1:])
    arena.put(arrays | {"scale": dataset.scale, "outputs": outputs})
    checksum = 0
    for array in [*arrays.values(), *([] if dataset.owners is None else [dataset.owners])]:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    model_info = ModelInfo(
        input_shape=dataset.test_x.shape[1:],
        input_dtype=dataset.test_x.dtype.name,
        scale=dataset.scale,
        outputs=outputs,
        x_scaling=dataset.x_scaling and [array.tolist() for array in dataset.x_scaling],
        y_scaling=dataset.y_scaling and [array.tolist() for array in dataset.y_scaling],
        class_names=dataset.class_names or None,
        feature_names=dataset.feature_names or None,
    )
    return DataInfo(
        split=split,
        model_info=model_info,
        test_rows=len(dataset.test_y),
        first_batch=(dataset.test_x[:_FIRST_BATCH_ROWS].copy(), dataset.test_y[:_FIRST_BATCH_ROWS].copy()),
        checksum=f"{len(dataset.train_y)} + {len(dataset.test_y)} samples with checksum {checksum:08x}",
        client_names=dataset.owner_names if config.data.partition == "natural" else None,
    )
