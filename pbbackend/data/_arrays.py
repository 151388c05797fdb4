"""From arrays of any type to a checked Dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbbackend.data import _limits
from pbbackend.data._dataset import Dataset, Scaling
from pbbackend.data._errors import data_error, format_shape
from pbbackend.data._hold_out import HoldOut
from pbbackend.data.columns import Columns

Array = NDArray[Any]
Part = tuple[Array, Array]

_IGNORED = -100  # torch's losses leave this label out. Among several labels a sample, any negative one may be padding.


@dataclass(frozen=True)
class RawData:
    """What a source holds, unchecked. `classes` is a lower bound on the number of classes.

    The scalings are for arrays that already are standardized.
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
    x_scaling: Scaling | None = None
    y_scaling: Scaling | None = None
    validation: Part | None = None
    val_owners: Array | None = None
    columns: Columns | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def build(
    raw: RawData,
    where: object,
    *,
    seed: int,
    test_share: float,
    validation_share: float = 0.0,
    default_scale: float = 1.0,
    for_test: HoldOut | None = None,
    keeps_float64: bool = False,
) -> Dataset:
    """Check `raw` and bring it to the types of a Dataset. An array that needs no change is not copied.

    A part that `raw` lacks is held out: first the test rows, and then `validation_share` of the rest.
    `for_test` was made ahead, and is used if it is for as many rows.
    """
    floats = [np.float64 if keeps_float64 and each.dtype.name == "float64" else np.float32 for each in raw.train]
    check = partial(check_part, where=where, floats=floats)
    train_x, train_y = check(raw.train, which="training")
    owners = None if raw.owners is None else _number_owners(raw.owners, len(train_y), where)
    held_out: list[str] = []

    def take(share: float, name: str) -> tuple[Part, Array | None]:
        nonlocal train_x, train_y, owners
        is_ready = for_test is not None and name == "test" and for_test.rows == len(train_y)
        hold_out = for_test if for_test and is_ready else HoldOut(seed, name, len(train_y), owners)
        is_held = hold_out.choose(train_y, share, where)
        held, kept = np.flatnonzero(is_held), np.flatnonzero(~is_held)
        taken = (train_x.take(held, 0), train_y.take(held, 0)), None if owners is None else owners.take(held)
        train_x, train_y = train_x.take(kept, 0), train_y.take(kept, 0)
        owners = None if owners is None else owners.take(kept)
        held_out.append(name)
        return taken

    others = {"test": take(test_share, "test")[0] if raw.test is None else check(raw.test, which="test")}
    val_owners = raw.val_owners
    if raw.validation is not None:
        others["validation"] = check(raw.validation, which="validation")
    elif validation_share:
        others["validation"], val_owners = take(validation_share, "validation")
    for which, part in others.items():
        for name, train, other in zip("xy", (train_x, train_y), part, strict=True):
            if (train.dtype, train.shape[1:]) != (other.dtype, other.shape[1:]):
                found = f"a training {name} is {_describe(train)}, but a {which} {name} is {_describe(other)}"
                raise data_error(where, found)
    ys = [train_y, *(y for _, y in others.values())]
    (test_x, test_y), (val_x, val_y) = others["test"], others.get("validation", (None, None))
    classes = max(raw.classes, *(int(y.max()) + 1 for y in ys)) if train_y.dtype == np.int64 else 0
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
        x_scaling=raw.x_scaling,
        y_scaling=raw.y_scaling,
        val_x=val_x,
        val_y=val_y,
        val_owners=val_owners,
        columns=raw.columns,
        notes=raw.notes,
        warnings=raw.warnings,
        held_out=tuple(held_out),
        is_scale_known=raw.scale is not None,
    )


def stored_dtype(dtype: np.dtype[Any], floats: type = np.float32) -> np.dtype[Any]:
    """The type in which a Dataset holds inputs of this type."""
    return dtype if dtype == np.uint8 else np.dtype(np.int64 if dtype.kind in "iu" else floats)


def standardize(train: Array, *others: Array) -> Scaling | None:
    """Bring each column of floats to mean 0 and deviation 1, in place. Both come from the training part."""
    if train.dtype != np.float32:
        return None
    mean = np.asarray(train.mean(axis=0, dtype=np.float64), dtype=np.float32)
    train -= mean
    # Unlike `std`, this makes no copy of the whole array.
    variance = np.einsum("i...,i...->...", train, train, dtype=np.float64) / len(train)
    deviation = np.where(variance > 1e-60, np.sqrt(variance), 1).astype(np.float32)
    train /= deviation
    for other in others:
        other -= mean
        other /= deviation
    return mean, deviation


def check_part(part: Part, where: object, which: str, floats: Sequence[type] = (np.float32, np.float32)) -> Part:
    """`floats` are the types for an x and a y that are not integers."""
    x, y = part
    for name, array in (("x", x), ("y", y)):
        if array.dtype.kind not in "biuf":
            found = "text" if array.dtype.kind in "SU" else f"values of type {array.dtype}"
            raise data_error(where, f"the {which} {name} holds {found}, but must hold numbers")
        if not array.ndim or not array.size:
            raise data_error(where, f"the {which} {name} holds no samples: its shape is {array.shape}")
    if len(x) != len(y):
        raise data_error(where, f"the {which} x has {len(x):,} rows, but its y has {len(y):,}")
    x = x.astype(stored_dtype(x.dtype, floats[0]), copy=False)
    y = y.astype(floats[1] if y.dtype.kind == "f" else np.int64, copy=False)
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


def _describe(array: Array) -> str:
    return f"{format_shape(array.shape[1:])} of {array.dtype}"
