"""The form that every source is read into."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbbackend.data.columns import Columns

Scaling = tuple[NDArray[np.float32], NDArray[np.float32]]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Samples and their targets, a row each, in a training part and a test part.

    `x` is float32, int64 or uint8. Bytes are a quarter of their size as floats; training divides them by `scale`.
    `is_scale_known` is false if their source did not say by what.
    `y` is int64 labels in `range(classes)`, or float32 targets with `classes` 0.
    For a run with the user's own model, arrays of float64 stay so.
    `owners`, if the data comes divided, has the number of each training row's client, from 0 with none left out.
    `test_owners` has that of each test row, if each client was given a test set. It is -1 if those name other clients.
    `class_names`, if the labels were names, has the name of each class, by its number. `owner_names` has the
    name of each owner, and `feature_names` of each column of `x`.
    `x_scaling` and `y_scaling`, if those were standardized, are (mean, deviation): the file had x * deviation + mean.
    `columns`, for a table, says how its cells became `x`.
    `val_x`, `val_y` and `val_owners` are the validation part, if there is one.
    `held_out` names those of the "test" and "validation" parts that were taken from the training part.
    `notes` say what was read, a line each, and `warnings` what was assumed or left out without being asked for.
    """

    train_x: NDArray[Any] = field(repr=False)
    train_y: NDArray[Any] = field(repr=False)
    test_x: NDArray[Any] = field(repr=False)
    test_y: NDArray[Any] = field(repr=False)
    scale: float
    classes: int
    owners: NDArray[np.int64] | None = field(default=None, repr=False)
    class_names: tuple[str, ...] | None = None
    x_scaling: Scaling | None = field(default=None, repr=False)
    y_scaling: Scaling | None = field(default=None, repr=False)
    feature_names: tuple[str, ...] | None = field(default=None, repr=False)
    owner_names: tuple[str, ...] | None = field(default=None, repr=False)
    test_owners: NDArray[np.int64] | None = field(default=None, repr=False)
    val_x: NDArray[Any] | None = field(default=None, repr=False)
    val_y: NDArray[Any] | None = field(default=None, repr=False)
    val_owners: NDArray[np.int64] | None = field(default=None, repr=False)
    columns: Columns | None = field(default=None, repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
    warnings: tuple[str, ...] = field(default=(), repr=False)
    held_out: tuple[str, ...] = field(default=(), repr=False)
    is_scale_known: bool = field(default=True, repr=False)
