"""From the value of `data.source` to a Dataset."""

import os
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

from pbbackend._util import user_code
from pbbackend.config import Config
from pbbackend.config.paths import locate, names_code, nearest_file
from pbbackend.data._arrays import RawData, build
from pbbackend.data._csv import read_csv
from pbbackend.data._csv_columns import ColumnSettings
from pbbackend.data._dataset import Dataset
from pbbackend.data._errors import data_error
from pbbackend.data._idx import read_idx_folder
from pbbackend.data._npz import read_npz
from pbbackend.data._objects import read_object
from pbbackend.data._seeding import seeded
from pbbackend.errors import BadValue, ConfigError, DataError


def load(
    source: object,
    *,
    seed: int = 1,
    test_share: float = 0.2,
    label: str | int | None = None,
    client: str | int | None = None,
    ignore: Iterable[str | int] = (),
) -> Dataset:
    """Read a data set into arrays, once. Bad data, or an error in its code, is a one-line DataError.

    `source` is "digits", a CSV or .npz file, an IDX folder, a function or its "file.py:name", or what that returns:
    a torch Dataset of (x, y), a list or dict of them with one a client, a tuple (train, test), or a Dataset of ours.
    Without a test part, `test_share` of the samples are held out. `seed` decides which, and seeds the user's code.
    `label`, `client` and `ignore` are columns of a CSV, by name or by number from 1.
    """
    if not 0 < test_share < 1:
        raise BadValue(f"test_share is {test_share}, but must lie between 0 and 1")
    columns = ColumnSettings(
        label=None if label is None else str(label),
        client=None if client is None else str(client),
        ignore=tuple(map(str, [ignore] if isinstance(ignore, str | int) else ignore)),
    )
    return _load(source, columns, seed, test_share)


def load_for(config: Config, given: object = None) -> Dataset:
    """The data of a run. `given` is what Python passed in place of `data.source`."""
    data, loss = config.data, config.train.loss
    columns = ColumnSettings(label=data.label, client=data.client, ignore=data.ignore, wants_quantity=loss == "mse")
    source = data.source if given is None else given
    dataset = _load(source, columns, config.seed, data.test_share)
    if given is None and dataset.y_scaling is not None and loss == "cross_entropy":
        raise data_error(
            source,
            "its labels are quantities, with fractions or with too many values to be classes; "
            'set train.loss = "mse" to predict them, or set data.label to another column',
        )
    return dataset


def _load(source: object, columns: ColumnSettings, seed: int, test_share: float) -> Dataset:
    if isinstance(source, str) and source == "digits":
        _refuse_columns(source, columns)
        return _read_digits()
    if not isinstance(source, os.PathLike) and (not isinstance(source, str) or names_code(source)):
        where = source if isinstance(source, str) else getattr(source, "__qualname__", "the data source")
        return build(_run_user_code(source, where, seed), where, seed=seed, test_share=test_share)
    path = locate(Path(os.path.expanduser(source)))
    if not os.path.exists(path):
        raise data_error(path, f"no such folder or file{nearest_file(path)}")
    if not path.is_dir() and path.suffix.lower() != ".npz":
        return build(read_csv(path, columns), path, seed=seed, test_share=test_share)
    _refuse_columns(path, columns)
    return read_idx_folder(path) if path.is_dir() else build(read_npz(path), path, seed=seed, test_share=test_share)


def _refuse_columns(where: object, columns: ColumnSettings) -> None:
    for key in ("label", "client", "ignore"):
        if getattr(columns, key):
            raise data_error(where, f"data.{key} is set, but only a CSV has columns")


def _run_user_code(source: object, where: str, seed: int) -> RawData:
    try:
        if isinstance(source, str):
            # Apart from the call, whose draws must not depend on whether the module was already imported.
            with seeded(seed, "data.import"):
                source = user_code.load(user_code.resolve(source))
        with seeded(seed, "data.source"):
            return read_object(source() if callable(source) else source, where)
    except DataError:
        raise
    except ConfigError as error:
        raise data_error(where, str(error)) from None
    except (Exception, SystemExit) as error:
        file, line = user_code.where_raised(error)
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
