"""From the value of `data.source` to a Dataset."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from pbbackend._runfolder.model_file import ModelInfo
from pbbackend._util import portable, user_code
from pbbackend.config import Config
from pbbackend.config.paths import locate, names_code, nearest_file
from pbbackend.data._arrays import Part, RawData, build, check_part
from pbbackend.data._csv import read_csv
from pbbackend.data._csv_columns import ColumnSettings
from pbbackend.data._dataset import Dataset
from pbbackend.data._errors import data_error
from pbbackend.data._idx import read_idx_folder
from pbbackend.data._npz import read_npz
from pbbackend.data._objects import Given, read_ours
from pbbackend.data._seeding import seeded
from pbbackend.data._survey import survey
from pbbackend.data.lazy import LazyData, Sets
from pbbackend.errors import BadValue, ConfigError, DataError

_LazyReader = Callable[[Given, Callable[[], Sets] | None], LazyData | None]


def load(
    source: object,
    *,
    seed: int = 1,
    test_share: float = 0.2,
    validation_share: float = 0.0,
    label: str | int | None = None,
    client: str | int | None = None,
    ignore: Iterable[str | int] = (),
) -> Dataset:
    """Read a data set into arrays, once. Bad data, or an error in its code, is a one-line DataError.

    `source` is "digits", a CSV or .npz file, an IDX folder, a function or its "file.py:name", or what that returns:
    a torch Dataset of (x, y), a list or dict of them with one a client, a tuple (train, test), or a Dataset of ours.
    Without a test part, `test_share` of the samples are held out. `seed` decides which, and seeds the user's code.
    Without a validation part, `validation_share` of the rest are held out too.
    `label`, `client` and `ignore` are columns of a CSV, by name or by number from 1.
    """
    if not 0 < test_share < 1:
        raise BadValue(f"test_share is {test_share}, but must lie between 0 and 1")
    if not 0 <= validation_share < 1:
        raise BadValue(f"validation_share is {validation_share}, but must be at least 0 and less than 1")
    columns = ColumnSettings(
        label=None if label is None else str(label),
        client=None if client is None else str(client),
        ignore=tuple(map(str, [ignore] if isinstance(ignore, str | int) else ignore)),
    )
    dataset = _load(source, columns, seed, test_share, validation_share=validation_share)
    assert isinstance(dataset, Dataset)
    return dataset


def load_for(
    config: Config, given: object = None, *, has_collate: bool = False, needs_classes: bool = False
) -> Dataset | LazyData:
    """The data of a run. `given` is what Python passed in place of `data.source`."""

    def read_lazily(sets: Given, reopen: Callable[[], Sets] | None) -> LazyData | None:
        if not has_collate and sets.are_arrays():
            return None
        needs_labels = needs_classes or config.data.partition in ("bias", "shard", "dirichlet")
        shares = {"test_share": config.data.test_share, "validation_share": config.validation_share}
        return survey(sets, seed=config.data.seed, needs_labels=needs_labels, reopen=reopen, **shares)

    return _load_for(config, given, read_lazily=read_lazily)


def load_as_first_release(config: Config, given: object = None) -> Dataset:
    """For the runs that it began: all is read once, bytes are divided by 255, and test sets have no owners."""
    dataset = _load_for(config, given, default_scale=255.0)
    assert isinstance(dataset, Dataset)
    return dataclasses.replace(dataset, test_owners=None)


def load_as_trained(source: object, info: ModelInfo, config: Config) -> Part:
    """The source's test part, or else all of it, in the form that a run's test part had. Nothing is fitted."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and source != "digits" and not names_code(source)):
        path = locate(Path(os.path.expanduser(source)))
        raw = read_ours(read_idx_folder(path)) if path.is_dir() else read_npz(path)
    else:
        read = _read_own(_read_digits() if source == "digits" else source, "the data source", config.data.seed, None)
        assert isinstance(read, RawData)
        raw = read
    return check_part(raw.test or raw.train, source, "test")


def code_of(source: object) -> list[str]:
    """The files and modules that another machine needs to read the source lazily."""
    if isinstance(source, str) and names_code(source):
        with _as_data_error(source):
            return [user_code.resolve(source).rpartition(":")[0]]
    return [where for each in portable.sources_of(source) for where in each]


def _load_for(config: Config, given: object, **options: Any) -> Dataset | LazyData:
    data, loss = config.data, config.train.loss
    columns = ColumnSettings(label=data.label, client=data.client, ignore=data.ignore, wants_quantity=loss == "mse")
    source = data.source if given is None else given
    dataset = _load(source, columns, data.seed, data.test_share, validation_share=config.validation_share, **options)
    if given is None and isinstance(dataset, Dataset) and dataset.y_scaling is not None and loss == "cross_entropy":
        raise data_error(
            source,
            "its labels are quantities, with fractions or with too many values to be classes; "
            'set train.loss = "mse" to predict them, or set data.label to another column',
        )
    return dataset


def _load(
    source: object,
    columns: ColumnSettings,
    seed: int,
    test_share: float,
    *,
    validation_share: float = 0.0,
    default_scale: float = 1.0,
    read_lazily: _LazyReader | None = None,
) -> Dataset | LazyData:
    finish = partial(
        build, seed=seed, test_share=test_share, validation_share=validation_share, default_scale=default_scale
    )
    if isinstance(source, str) and source == "digits":
        _refuse_columns(source, columns)
        return finish(read_ours(_read_digits()), source)
    if not isinstance(source, os.PathLike) and (not isinstance(source, str) or names_code(source)):
        where = source if isinstance(source, str) else getattr(source, "__qualname__", "the data source")
        read = _read_own(source, where, seed, read_lazily)
        return read if isinstance(read, LazyData) else finish(read, where)
    path = locate(Path(os.path.expanduser(source)))
    if not os.path.exists(path):
        raise data_error(path, f"no such folder or file{nearest_file(path)}")
    if not path.is_dir() and path.suffix.lower() != ".npz":
        return finish(read_csv(path, columns), path)
    _refuse_columns(path, columns)
    return finish(read_ours(read_idx_folder(path)) if path.is_dir() else read_npz(path), path)


def _refuse_columns(where: object, columns: ColumnSettings) -> None:
    for key in ("label", "client", "ignore"):
        if getattr(columns, key):
            raise data_error(where, f"data.{key} is set, but only a CSV has columns")


def _read_own(source: object, where: str, seed: int, read_lazily: _LazyReader | None) -> RawData | LazyData:
    with _as_data_error(where):
        source = user_code.resolve(source) if isinstance(source, str) else source
        with _opened(source, seed) as value:
            if isinstance(value, Dataset):
                return read_ours(value)
            given = Given.of(value, where)
            reopen = None if value is source else partial(_reopen, source, where, seed)
            if read_lazily is None or (lazy := read_lazily(given, reopen)) is None:
                return given.read()
    return dataclasses.replace(lazy, for_stubs=_as_data_error(where)(lazy.for_stubs))


def _reopen(source: object, where: str, seed: int) -> Sets:
    with _opened(source, seed) as value:
        return Given.of(value, where).sets()


@contextlib.contextmanager
def _opened(source: object, seed: int) -> Iterator[object]:
    """What a function returns, or else the source itself. The generators stay seeded in the block."""
    if isinstance(source, str):
        # Apart from the call, whose draws must not depend on whether the module was already imported.
        with seeded(seed, "data.import"):
            source = user_code.load(source)
    with seeded(seed, "data.source"):
        yield source() if callable(source) else source


@contextlib.contextmanager
def _as_data_error(where: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except ConfigError as error:
        raise data_error(where, str(error)) from None
    except (Exception, SystemExit) as error:
        file, line = user_code.where_raised(error, ours=(contextlib.__file__,))
        is_in_user_code = not file.startswith((user_code.PACKAGE_FOLDER + os.sep, "<frozen"))
        place = f" ({file}, line {line})" if is_in_user_code else ""
        raise data_error(where, f"{type(error).__name__}: {' '.join(str(error).split())}{place}") from error


def _read_digits() -> Dataset:
    try:
        with resources.as_file(resources.files("pbbackend.data") / "digits.npz") as path:
            raw = read_npz(path)
    except DataError as error:
        raise DataError(f"{error}; reinstall pbbackend") from None
    assert raw.test is not None
    return Dataset(*raw.train, *raw.test, scale=16.0, classes=10)
