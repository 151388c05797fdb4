"""Puts the data set where the stubs find it. The server keeps only a description of it."""

import math
import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from pbbackend._runfolder.model_file import ModelInfo
from pbbackend._util.wording import printable
from pbbackend.config import Config
from pbbackend.config.paths import names_code
from pbbackend.data import Dataset
from pbbackend.data.lazy import LazyData, LazySets
from pbbackend.data.sources import load_as_first_release
from pbbackend.data.split import Split
from pbbackend.errors import ConfigError, DataError
from pbbackend.federation import _loading
from pbbackend.federation.executors import Executor
from pbbackend.log import Logger

if TYPE_CHECKING:
    from pbbackend.training.components import Components

_FIRST_BATCH_ROWS = 32
_ARRAYS = ("train_x", "train_y", "test_x", "test_y")


@dataclass(frozen=True, kw_only=True)
class DataInfo:
    config: Config  # With the partition that "auto" stands for.
    split: Split
    model_info: ModelInfo
    test_rows: int
    own_test_rows: list[int] | None  # By client, if each has a test set of its own.
    val_rows: int
    own_val_rows: list[int] | None  # By client, if each also has a test set of its own.
    first_batch: Callable[["Components", bool], Any]  # The start of the test set, in float64 if told so.
    is_lazy: bool
    is_test_held_out: bool  # From the training samples.
    checksum: str
    test_checksum: str | None  # Of the test inputs alone, unless they are lazy.
    client_names: tuple[str, ...] | None
    notes: tuple[str, ...]  # What was read, a line each.
    takes_float64: bool = False  # Known once the model is built.

    def for_float64_model(self) -> Self:
        info = self.model_info
        if info.input_dtype == "float32" and info.columns is None:
            info = replace(info, input_dtype="float64")
        return replace(self, model_info=info, takes_float64=True)


def share(
    config: Config,
    source: Any,
    given: Mapping[str, Any],
    executor: Executor,
    log: Logger,
    *,
    is_old: bool,
    trained: ModelInfo | None = None,
    loaded: Dataset | LazyData | None = None,
) -> DataInfo:
    """Fills the executor's arena for the Runner's SharedData. `is_old` is for a run that the first release began.

    `trained` is of the weights that the run starts from, and `loaded` is the data, if it has been read already.
    """
    has_collate, has_own_model = _loading.has_collate(config, given), _loading.has_own_model(config, given)
    dataset: Dataset | LazyData
    if is_old:
        dataset = load_as_first_release(config, source)
        config = _with_partition(config, "iid") if config.data.partition == "auto" else config
    else:
        dataset = loaded or _loading.load_data(config, source, given, trained)
    notes = _log_what_was_read(dataset, log)
    if config.train.patience is not None and config.data.validation_share == 0:
        log.warning("with no validation part, train.patience stops by the test set, which flatters the test score")
    if isinstance(dataset, Dataset) and not dataset.classes and config.train.target_accuracy is not None:
        raise ConfigError("train.target_accuracy is set, but the data's targets are numbers and not classes")
    if _has_owners_by_chance(dataset, config, source):
        log.warning('the file names clients, but not clients.total of them, so its samples are pooled as for "iid"')
        config = _with_partition(config, "iid")
    split = Split(dataset, config)
    config = _with_partition(config, split.partition)
    test_owners = _test_owners(dataset, config)
    val_rows = 0 if config.data.validation_share == 0 else _count_validation_rows(dataset)
    val_owners = dataset.val_owners if val_rows and test_owners is not None else None

    if isinstance(dataset, Dataset):
        inputs, scale, test_rows = dataset.test_x, dataset.scale, len(dataset.test_y)
        arrays, checksum, lazy = {name: getattr(dataset, name) for name in _ARRAYS}, 0, None
        arrays |= {"val_x": dataset.val_x, "val_y": dataset.val_y} if val_rows else {}
        details = _details(dataset)
    else:
        if not has_own_model and (dataset.first_input is None or not dataset.outputs):
            raise ConfigError(
                f'model "{config.model.name}" needs samples of one array and a target: give your own model'
            )
        inputs = np.empty(0) if dataset.first_input is None else dataset.first_input[None]
        scale, test_rows = 1.0, len(dataset.sets.part("test"))
        arrays, checksum = {"train_y": dataset.train_y}, dataset.checksum
        details, lazy = {"outputs": dataset.outputs}, executor.send_lazy(dataset.sets, dataset.for_stubs)
    is_one_array = isinstance(dataset, Dataset) or (dataset.is_pairs and not has_collate)
    dtype = ("float32" if inputs.dtype.kind == "f" else inputs.dtype.name) if is_one_array else ""
    if trained is not None and dtype == trained.input_dtype and scale == 1 and config.data.scale is None:
        scale = trained.scale
    else:
        scale = _choose_scale(config, inputs if dtype == "uint8" else None, scale, log, has_own_model=has_own_model)
    if notes and isinstance(dataset, Dataset) and scale != dataset.scale:
        notes += (f"the uint8 inputs are divided by {scale:g}: data.scale changes that",)
    info = ModelInfo(input_shape=inputs.shape[1:], input_dtype=dtype, scale=scale, **details)

    form = {name: getattr(info, name) for name in ("input_shape", "input_dtype", "scale", "outputs")}
    parts = {"test_rows": test_rows, "test_owners": test_owners, "val_rows": val_rows, "val_owners": val_owners}
    executor.data.put(arrays | form | parts | {"lazy": lazy})
    for array in *arrays.values(), dataset.owners, test_owners:
        checksum = checksum if array is None else zlib.crc32(np.ascontiguousarray(array).data, checksum)
    if isinstance(dataset, Dataset):
        first = dataset.test_x[:_FIRST_BATCH_ROWS].copy(), dataset.test_y[:_FIRST_BATCH_ROWS].copy()
    return DataInfo(
        config=config,
        split=split,
        model_info=info,
        test_rows=test_rows,
        own_test_rows=None if test_owners is None else np.bincount(test_owners).tolist(),
        val_rows=val_rows,
        own_val_rows=None if val_owners is None else np.bincount(val_owners, minlength=config.clients.total).tolist(),
        first_batch=partial(_first_batch, first if isinstance(dataset, Dataset) else dataset.sets, scale),
        is_lazy=isinstance(dataset, LazyData),
        is_test_held_out="test" in dataset.held_out,
        checksum=f"{len(dataset.train_y)} + {test_rows} samples with checksum {checksum:08x}",
        test_checksum=f"{zlib.crc32(np.ascontiguousarray(inputs).data):08x}" if lazy is None else None,
        client_names=dataset.owner_names if isinstance(dataset, Dataset) and split.partition == "natural" else None,
        notes=notes,
    )


def share_no_data(config: Config, executor: Executor, log: Logger) -> DataInfo:
    """For clients that load their own. A task is made of rows, so each gets one that it never reads."""
    x, y = np.zeros((1, 1), np.float32), np.zeros(1, np.int64)
    one_each = Config.from_dict({"clients": {"total": config.clients.total}, "data": {"size": 1}})
    data = share(one_each, Dataset(x, y, x, y, scale=1.0, classes=1), {}, executor, log, is_old=False)
    unknown = ModelInfo(input_shape=(), input_dtype="", scale=1.0, outputs=0)
    return replace(data, config=config, model_info=unknown, first_batch=lambda *_: None, checksum="none")


def _log_what_was_read(dataset: Dataset | LazyData, log: Logger) -> tuple[str, ...]:
    if isinstance(dataset, LazyData):
        return ()
    for note in dataset.notes:
        log.info("%s", note)
    for warning in dataset.warnings:
        log.warning("%s", warning)
    return tuple(map(printable, dataset.notes))


def _count_validation_rows(dataset: Dataset | LazyData) -> int:
    if isinstance(dataset, LazyData):
        return len(dataset.sets.part("val"))
    return 0 if dataset.val_y is None else len(dataset.val_y)


def _has_owners_by_chance(dataset: Dataset | LazyData, config: Config, source: object) -> bool:
    """A file may have a column or an array of clients that the config neither asks for nor fits."""
    data, source = config.data, config.data.source if source is None else source
    is_file = isinstance(source, os.PathLike) or (isinstance(source, str) and not names_code(source))
    if not is_file or dataset.owners is None or data.partition != "auto" or data.client is not None:
        return False
    if isinstance(dataset, Dataset) and dataset.owner_names and dataset.columns is None:
        return False  # LEAF's users are what its layout is for.
    return int(dataset.owners.max()) + 1 != config.clients.total


def _with_partition(config: Config, partition: str) -> Config:
    return config.model_copy(update={"data": config.data.model_copy(update={"partition": partition})})


def _details(dataset: Dataset) -> dict[str, Any]:
    """Fields of its ModelInfo."""
    return {
        "outputs": dataset.classes or math.prod(dataset.train_y.shape[1:]),
        "x_scaling": dataset.x_scaling and [array.tolist() for array in dataset.x_scaling],
        "y_scaling": dataset.y_scaling and [array.tolist() for array in dataset.y_scaling],
        "class_names": dataset.class_names or None,
        "feature_names": dataset.feature_names or None,
        "columns": dataset.columns and dataset.columns.to_json(),
    }


def _test_owners(dataset: Dataset | LazyData, config: Config) -> NDArray[np.int64] | None:
    """None unless each client has a test set of its own."""
    if dataset.test_owners is None or config.data.partition != "natural":
        return None
    if dataset.test_owners.min() >= 0:
        return dataset.test_owners
    if config.clients.do_test:
        raise DataError(
            "clients.do_test is true, but the test sets are not for the same clients as the training sets; "
            "give one for each client, or a single test set to have each client hold samples back"
        )
    return None


def _choose_scale(
    config: Config, inputs: NDArray[Any] | None, scale: float, log: Logger, *, has_own_model: bool
) -> float:
    """`inputs` are some samples, if they are bytes. `scale` is the source's own."""
    if inputs is None and config.data.scale is not None:
        raise ConfigError("data.scale is set, but it divides only inputs that are one uint8 array, with no collate")
    if inputs is None or config.data.scale is not None or scale != 1:
        return config.data.scale or scale
    if not has_own_model and (inputs.ndim > 2 or inputs.max() > 127):
        log.info(
            "the built-in model takes the uint8 inputs as pixels, and divides them by 255: data.scale changes that"
        )
        return 255.0
    if inputs.ndim > 2 and inputs.max() > 127:
        log.warning(
            "the uint8 inputs reach the model as they are: set data.scale to 255 for pixels in 0..1, or else to 1"
        )
    return 1.0


def _first_batch(
    source: LazySets | tuple[NDArray[Any], NDArray[Any]], scale: float, components: "Components", takes_float64: bool
) -> Any:
    import torch

    from pbbackend.training import LazySamples, Samples

    floats = torch.float64 if takes_float64 else torch.float32
    form: dict[str, Any] = {"scale": scale, "bytes_as": floats, "floats_as": floats}
    with components.borrowed_collate() as collate:
        if isinstance(source, LazySets):
            source.reseed()
            return LazySamples(source.part("test"), collate=collate, **form)[:_FIRST_BATCH_ROWS]
        samples = Samples(*map(torch.from_numpy, source), **form)
        return (samples if collate is None else LazySamples(samples, collate=collate))[:]
