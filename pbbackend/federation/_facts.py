"""The data set goes into shared memory once. The server keeps only these facts about it."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbbackend.config import Config
from pbbackend.data.sources import load_for
from pbbackend.data.split import Split
from pbbackend.errors import ConfigError
from pbbackend.ipc import Arena

_FIRST_BATCH_ROWS = 32


@dataclass(frozen=True, kw_only=True)
class DataFacts:
    split: Split
    test_rows: int
    outputs: int
    scale: float
    first_batch: tuple[NDArray[Any], NDArray[Any]]
    checksum: str
    class_names: tuple[str, ...] | None
    feature_names: tuple[str, ...] | None
    client_names: tuple[str, ...] | None
    scalings: dict[str, list[Any]]  # "x_scaling" and "y_scaling" where the data has them, as JSON can hold them.


def share(config: Config, source: Any, arena: Arena) -> DataFacts:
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
    return DataFacts(
        split=split,
        test_rows=len(dataset.test_y),
        outputs=outputs,
        scale=dataset.scale,
        first_batch=(dataset.test_x[:_FIRST_BATCH_ROWS].copy(), dataset.test_y[:_FIRST_BATCH_ROWS].copy()),
        checksum=f"{len(dataset.train_y)} + {len(dataset.test_y)} samples with checksum {checksum:08x}",
        class_names=dataset.class_names,
        feature_names=dataset.feature_names,
        client_names=dataset.owner_names if config.data.partition == "natural" else None,
        scalings={
            name: [array.tolist() for array in scaling]
            for name, scaling in (("x_scaling", dataset.x_scaling), ("y_scaling", dataset.y_scaling))
            if scaling is not None
        },
    )
