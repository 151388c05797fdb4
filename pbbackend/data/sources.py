"""From the value of `data.source` to a Dataset."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import resources
from typing import Any

import numpy as np

from pbbackend._runfolder.model_file import ModelInfo
from pbbackend._util import portable, user_code
from pbbackend._util.wording import suggestion
from pbbackend.config import Config
from pbbackend.config.paths import names_code
from pbbackend.data._adapt import adapt_inputs, adapt_labels, as_trained
from pbbackend.data._arrays import Part, build, check_part
from pbbackend.data._classes import renumber
from pbbackend.data._dataset import Dataset
from pbbackend.data._errors import data_error
from pbbackend.data._files import Read, arrays_with_test, read_path, tables_with_test
from pbbackend.data._kinds import Tables, tables_of
from pbbackend.data._npz import read_npz
from pbbackend.data._objects import Given, read_ours
from pbbackend.data._seeding import seeded
from pbbackend.data._settings import READING_KEYS, Settings
from pbbackend.data._survey import survey
from pbbackend.data.lazy import LazyData, Sets
from pbbackend.errors import BadType, BadValue, ConfigError, DataError

_LazyReader = Callable[[Given, Callable[[], Sets] | None], LazyData | None]


def load(
    source: object,
    *,
    seed: int = 1,
    test_share: float = 0.2,
    validation_share: float = 0.0,
    test: object = None,
    label: str | int | None = None,
    client: str | int | None = None,
    ignore: Iterable[str | int] = (),
    **keys: Any,
) -> Dataset:
    """Read a data set into arrays, once. Bad data, or an error in its code, is a one-line DataError.

    `source` is "digits", a file, a folder, a function or its "file.py:name", or what that returns: a DataFrame, a torch
    Dataset of (x, y), a list or dict of those with one a client, a tuple (train, test), or a Dataset of ours.
    Without a test part or a `test` source, `test_share` of the samples are held out. `seed` decides which, and seeds
    the user's code. Without a validation part, `validation_share` of the rest are held out too.
    `label`, `client` and `ignore` are columns of a table, by name or by number from 1. `keys` are the other keys of a
    config's `data` section that say how to read, such as `encoding`.
    """
    if not 0 < test_share < 1:
        raise BadValue(f"test_share is {test_share}, but must lie between 0 and 1")
    if not 0 <= validation_share < 1:
        raise BadValue(f"validation_share is {validation_share}, but must be at least 0 and less than 1")
    if unknown := sorted(keys.keys() - READING_KEYS):
        raise BadType(f"load() has no argument {unknown[0]}{suggestion(unknown[0], READING_KEYS)}")
    keys |= {"label": label, "client": client, "ignore": ignore}
    for key in keys.keys() & {"ignore", "categories", "numbers", "missing"}:
        keys[key] = [keys[key]] if isinstance(keys[key], str | int) else list(keys[key])
    shares = {"test_share": test_share, "validation_share": validation_share}
    dataset = _load(source, test, Settings.of(Config.from_dict({"data": keys}), seed=seed, **shares))
    assert isinstance(dataset, Dataset)
    return dataset


def load_for(
    config: Config,
    given: object = None,
    *,
    has_collate: bool = False,
    has_own_model: bool = True,
    has_own_loss: bool = False,
    trained: ModelInfo | None = None,
) -> Dataset | LazyData:
    """The data of a run. `given` is what Python passed in place of `data.source`.

    With `trained`, a table is encoded as that model's was, and nothing is fitted.
    """

    def read_lazily(sets: Given, reopen: Callable[[], Sets] | None) -> LazyData | None:
        if not has_collate and sets.are_arrays():
            return None
        needs_labels = not has_own_model or config.data.partition in ("bias", "shard", "dirichlet")
        shares = {"test_share": config.data.test_share, "validation_share": config.validation_share}
        return survey(sets, seed=config.data.seed, needs_labels=needs_labels, reopen=reopen, **shares)

    target = {"mse": "quantity", "cross_entropy": None if has_own_loss else "classes"}.get(config.train.loss)
    settings = _settings_of(config, target=target, builtin_model=None if has_own_model else config.model.name)
    settings = dataclasses.replace(settings, may_have_new_labels=bool(config.model.fresh), keeps_float64=has_own_model)
    source = config.data.source if given is None else given
    return _load(source, config.data.test, settings, read_lazily=read_lazily, trained=trained)


def load_as_first_release(config: Config, given: object = None) -> Dataset:
    """For the runs that it began: all is read once, bytes are divided by 255, and every column is a number."""
    settings = _settings_of(config, target="quantity" if config.train.loss == "mse" else None, is_first_release=True)
    dataset = _load(config.data.source if given is None else given, config.data.test, settings)
    assert isinstance(dataset, Dataset)
    if dataset.columns is not None and dataset.train_x.dtype == np.uint8:  # The user's own `load` read a pixel table.
        dataset = dataclasses.replace(dataset, scale=float(max(1, dataset.train_x.max(), dataset.test_x.max())))
    return dataclasses.replace(dataset, test_owners=None, val_x=None, val_y=None, val_owners=None, columns=None)


def load_as_trained(source: object, info: ModelInfo, config: Config) -> Part:
    """The source's test part, or else all of it, in the form that a run's test part had. Nothing is fitted."""
    has_classes = info.y_scaling is None and info.outputs > 1 and config.train.loss == "cross_entropy"
    settings = _settings_of(config, target="classes" if has_classes else None)
    read = _read(source, settings, is_for_testing=True)
    if isinstance(read, Tables):
        from pbbackend.data.tables import read_as_trained

        return read_as_trained(read, settings, info)
    assert isinstance(read, Read)
    raw = adapt_labels(read.raw, read.where, settings) if read.kind == "arrays" else read.raw
    x, y = raw.test or raw.train
    floats = [np.float64 if info.input_dtype == "float64" else np.float32] * 2
    checked, y = check_part((x, renumber(y, raw.class_names, info.class_names, read.where)), read.where, "test", floats)
    if y.dtype.kind != "f" and info.outputs > 1 and y.max() >= info.outputs:
        raise data_error(read.where, f"a label is {y.max()}, but the model has only {info.outputs} classes")
    x = as_trained(checked, info, read.where)
    if read.kind == "arrays" and info.x_scaling is not None:  # The arrays are in the units of the table.
        mean, deviation = np.array(info.x_scaling, np.float32)
        x = (x - mean) / deviation
    if read.kind == "arrays" and info.y_scaling is not None:
        y = (y.reshape(len(y)).astype(np.float32) - np.float32(info.y_scaling[0])) / np.float32(info.y_scaling[1])
    return x, y


def load_lazy_test_set(source: object, config: Config) -> LazyData:
    """As `load_as_trained`, for a run whose samples were not plain arrays. The training part is the same samples."""

    def read_lazily(sets: Given, _: object) -> LazyData:
        part = sets.test or sets.train
        sets = Given(sets.where, part, part, (), ())
        return survey(sets, seed=config.data.seed, test_share=0, validation_share=0, needs_labels=False, reopen=None)

    is_file = isinstance(source, os.PathLike) or (isinstance(source, str) and not names_code(source))
    read = None if is_file else _read(source, _settings_of(config), read_lazily=read_lazily)
    if not isinstance(read, LazyData):
        raise DataError("the run's samples were not plain arrays, so give a data set or code that makes one")
    return read


def code_of(source: object) -> list[str]:
    """The files and modules that another machine needs to read the source lazily."""
    if isinstance(source, str) and names_code(source):
        with _as_data_error(source):
            return [user_code.resolve(source).rpartition(":")[0]]
    if tables_of(source, "") is not None:  # It is read here, so no other machine needs pandas.
        return []
    return [where for each in portable.sources_of(source) for where in each]


def _settings_of(config: Config, **use: Any) -> Settings:
    return Settings.of(config, seed=config.data.seed, validation_share=config.validation_share, **use)


def _load(
    source: object,
    test: object,
    settings: Settings,
    *,
    read_lazily: _LazyReader | None = None,
    trained: ModelInfo | None = None,
) -> Dataset | LazyData:
    read = _read(source, settings, read_lazily=read_lazily)
    other = None if test is None else _read(test, settings, is_for_testing=True)
    if isinstance(read, LazyData):
        if other is not None:
            raise DataError("data.test is set, but the data is read lazily; have your code give a tuple (train, test)")
        settings.refuse_unused("the data source", [])
        return read
    assert not isinstance(other, LazyData)
    if isinstance(read, Tables):
        from pbbackend.data.tables import load_tables

        read = read if other is None else tables_with_test(read, other)
        settings.refuse_unused(read.parts["train"].where, read.kinds())
        return load_tables(read, settings, trained)
    settings.refuse_unused(read.where, [read.kind])
    raw = read.raw if other is None else arrays_with_test(read, other)
    if read.kind == "arrays" and not settings.is_first_release:
        raw = adapt_inputs(adapt_labels(raw, read.where, settings), read.where, settings)
    shares: dict[str, Any] = {"test_share": settings.test_share, "validation_share": settings.validation_share}
    scale = 255.0 if settings.is_first_release else 1.0
    return build(
        raw, read.where, seed=settings.seed, default_scale=scale, keeps_float64=settings.keeps_float64, **shares
    )


def _read(
    source: object, settings: Settings, *, read_lazily: _LazyReader | None = None, is_for_testing: bool = False
) -> Read | Tables | LazyData:
    if isinstance(source, str) and source == "digits":
        return Read(read_ours(_read_digits()), source)
    if isinstance(source, os.PathLike) or (isinstance(source, str) and not names_code(source)):
        return read_path(source, settings, is_for_testing=is_for_testing)
    where = source if isinstance(source, str) else getattr(source, "__qualname__", "the data source")
    with _as_data_error(where):
        source = user_code.resolve(source) if isinstance(source, str) else source
        with _opened(source, settings.seed) as value:
            if isinstance(value, Dataset):
                return Read(read_ours(value), where)
            if tables := tables_of(value, where):
                return tables
            given = Given.of(value, where)
            reopen = None if value is source else partial(_reopen, source, where, settings.seed)
            if read_lazily is None or (lazy := read_lazily(given, reopen)) is None:
                return Read(given.read(), where)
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
