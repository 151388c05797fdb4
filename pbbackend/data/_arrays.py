"""From arrays of any type to a checked Dataset."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbbackend._util.seeds import generator
from pbbackend.data import _limits
from pbbackend.data._dataset import Dataset, Scaling
from pbbackend.data._errors import data_error, format_shape
from pbbackend.data._row_groups import RowGroups, evenly_spaced

Array = NDArray[Any]
Part = tuple[Array, Array]

_IGNORED = -100  # torch's losses leave this label out. Among several labels a sample, any negative one may be padding.


@dataclass(frozen=True)
class RawData:
    """What a source holds, unchecked. `classes` is a lower bound on the number of classes.

    `standardize` asks for floats to be standardized. The scalings are for arrays that already were.
    """

    train: Part
    test: Part | None = None
    owners: Array | None = None
    test_owners: Array | None = None
    scale: float | None = None
    classes: int = 0
    class_names: tuple[str, ...] | None = None
    feature_names: tuple[str, ...] | None = None
    owner_names: tuple[str, ...] | None = None
    standardize: bool = False
    x_scaling: Scaling | None = None
    y_scaling: Scaling | None = None


def build(raw: RawData, where: object, *, seed: int, test_share: float, default_scale: float = 1.0) -> Dataset:
    """Check `raw` and bring it to the types of a Dataset. An array that needs no change is not copied."""
    train_x, train_y = _check_part(raw.train, where, "training")
    owners = None if raw.owners is None else _number_owners(raw.owners, len(train_y), where)
    if raw.test is None:
        held = hold_out(train_y, owners, test_share, generator(seed, "data.test"), where)
        test_x, test_y, train_x, train_y = train_x[held], train_y[held], train_x[~held], train_y[~held]
        owners = None if owners is None else owners[~held]
    else:
        test_x, test_y = _check_part(raw.test, where, "test")
    for name, train, test in (("x", train_x, test_x), ("y", train_y, test_y)):
        if (train.dtype, train.shape[1:]) != (test.dtype, test.shape[1:]):
            raise data_error(where, f"a training {name} is {_describe(train)}, but a test {name} is {_describe(test)}")
    classes = max(raw.classes, int(train_y.max()) + 1, int(test_y.max()) + 1) if train_y.dtype == np.int64 else 0
    if classes > _limits.CLASSES:
        limit = f"the limit is {_limits.CLASSES:,} classes"
        raise data_error(where, f"the highest label is {classes - 1:,}, but {limit}; give other targets as floats")
    if raw.class_names is not None and len(raw.class_names) != classes:
        raise data_error(where, f"there are {classes:,} classes, but class_names has {len(raw.class_names):,}")
    scale = float(default_scale if raw.scale is None else raw.scale) if train_x.dtype == np.uint8 else 1.0
    if not 0 < scale < np.inf:
        raise data_error(where, f"scale is {scale:g}, but must be greater than 0")
    if raw.test_owners is not None and raw.test_owners.shape != (len(test_y),):
        raise data_error(
            where, f"there are {len(test_y):,} test rows, but test_owners has shape {raw.test_owners.shape}"
        )
    return Dataset(
        train_x,
        train_y,
        test_x,
        test_y,
        scale=scale,
        classes=classes,
        owners=owners,
        test_owners=raw.test_owners,
        class_names=raw.class_names,
        feature_names=raw.feature_names,
        owner_names=raw.owner_names,
        x_scaling=_standardize(train_x, test_x) if raw.standardize else raw.x_scaling,
        y_scaling=_standardize(train_y, test_y) if raw.standardize else raw.y_scaling,
    )


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which a Dataset holds inputs of this type."""
    return dtype if dtype == np.uint8 else np.dtype(np.int64 if dtype.kind in "iu" else np.float32)


def _standardize(train: Array, test: Array) -> Scaling | None:
    """Bring each column of floats to mean 0 and deviation 1, in place. Both come from the training part."""
    if train.dtype != np.float32:
        return None
    mean = np.asarray(train.mean(axis=0, dtype=np.float64), dtype=np.float32)
    train -= mean
    # Unlike `std`, this makes no copy of the whole array.
    variance = np.einsum("i...,i...->...", train, train, dtype=np.float64) / len(train)
    deviation = np.where(variance > 1e-60, np.sqrt(variance), 1).astype(np.float32)
    train /= deviation
    test -= mean
    test /= deviation
    return mean, deviation


def _check_part(part: Part, where: object, which: str) -> Part:
    x, y = part
    for name, array in (("x", x), ("y", y)):
        if array.dtype.kind not in "biuf":
            found = "text" if array.dtype.kind in "SU" else f"values of type {array.dtype}"
            raise data_error(where, f"the {which} {name} holds {found}, but must hold numbers")
        if not array.ndim or not array.size:
            raise data_error(where, f"the {which} {name} holds no samples: its shape is {array.shape}")
    if len(x) != len(y):
        raise data_error(where, f"the {which} x has {len(x):,} rows, but its y has {len(y):,}")
    x = x.astype(stored_dtype(x.dtype), copy=False)
    y = y.astype(np.float32 if y.dtype.kind == "f" else np.int64, copy=False)
    if y.dtype == np.int64:
        y = y[:, 0] if y.shape[1:] == (1,) else y
        if y.ndim == 1 and y.min() < 0 and (lowest := y.min(where=y != _IGNORED, initial=0)) < 0:
            raise data_error(
                where, f"a {which} label is {lowest}, but labels count from 0; give other targets as floats"
            )
    elif not np.isfinite(y).all():
        raise data_error(
            where, f"the {which} y holds NaN or infinity, first in row {np.argwhere(~np.isfinite(y))[0, 0]}"
        )
    return np.ascontiguousarray(x), np.ascontiguousarray(y)


def _number_owners(names: Array, rows: int, where: object) -> NDArray[np.int64]:
    if names.shape not in ((rows,), (rows, 1)):
        raise data_error(
            where, f"there are {rows:,} training rows, but the array of their owners has shape {names.shape}"
        )
    return np.unique(names.ravel(), return_inverse=True)[1].astype(np.int64, copy=False)


def hold_out(
    y: Array, owners: Array | None, share: float, rng: np.random.Generator, where: object
) -> NDArray[np.bool_]:
    """Mark the test rows: a share of every label, but never the last row of an owner."""
    everyone = np.zeros(len(y), dtype=np.int64)
    by_owner = RowGroups(everyone if owners is None else owners, rng)
    kept = by_owner.take_in_order(np.arange(len(by_owner)))
    by_label = RowGroups(y if y.dtype == np.int64 and y.ndim == 1 else everyone, rng).rows
    spare = by_label[~np.isin(by_label, kept)]
    held = np.zeros(len(y), dtype=np.bool_)
    if not len(spare):
        whose = "it has" if owners is None else "each client has"
        raise data_error(where, f"{whose} only one sample, so none can be held out for testing; give a test part")
    held[spare[evenly_spaced(min(max(round(share * len(y)), 1), len(spare)), len(spare), rng)]] = True
    return held


def _describe(array: Array) -> str:
    return f"{format_shape(array.shape[1:])} of {array.dtype}"
