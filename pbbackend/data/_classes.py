"""Numbering classes."""

from collections.abc import Sequence

import numpy as np

from pbbackend._util.wording import listed, show
from pbbackend.data._arrays import Array
from pbbackend.data._errors import data_error

_LARGEST_KEPT_LABEL = 999


def number_classes(values: Array, classes: Array) -> tuple[Array, tuple[str, ...] | None]:
    """For whole numbers, of which `classes` are the different ones, sorted. Small ones stay, and need no names."""
    if classes[0] >= 0 and classes[-1] <= max(_LARGEST_KEPT_LABEL, len(classes)):
        return values.astype(np.int64), None
    return np.searchsorted(classes, values), tuple(str(int(value)) for value in classes)


def renumber(y: Array, names: Sequence[str] | None, wanted: Sequence[str] | None, where: object) -> Array:
    """Labels that count `names`, as those that count `wanted`. Without names, a class is called by its number."""
    if y.dtype.kind == "f" or tuple(names or ()) == tuple(wanted or ()):
        return y
    present, codes = np.unique(y, return_inverse=True)
    texts = [names[number] if names else str(number) for number in present.tolist()]
    numbers = {name: at for at, name in enumerate(wanted)} if wanted else {t: int(t) for t in texts if t.isdecimal()}
    if unknown := [text for text in texts if text not in numbers]:
        if not names and wanted and present[0] >= 0 and present[-1] < len(wanted):
            return y  # They are the classes' numbers.
        known = f"the classes are {listed(wanted)}" if wanted else "the classes are numbers"
        raise data_error(where, f"it has the class {show(unknown[0])}, but in training {known}")
    return np.array([numbers[text] for text in texts], np.int64)[codes].reshape(y.shape)
