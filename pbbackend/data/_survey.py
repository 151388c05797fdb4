"""Learning what a run must know of lazy data sets, while reading as few samples as it can."""

import contextlib
import dataclasses
import itertools
import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pbbackend._util import portable
from pbbackend._util.lazy_types import is_instance
from pbbackend._util.samples import as_array, input_and_target, is_array, is_pair_of_arrays, leaves
from pbbackend._util.seeds import seeded
from pbbackend.data import _limits
from pbbackend.data._arrays import Array, stored_dtype
from pbbackend.data._errors import data_error
from pbbackend.data._hold_out import HoldOut
from pbbackend.data._objects import Given, copy_of
from pbbackend.data.lazy import LazyData, LazySets, Rows, Sets
from pbbackend.errors import BadType

_PROBES = 8
_COPIED_BYTES = 1 << 30
_REMEDY = "Give a function that makes the data set, for each stub to call"


def survey(
    given: Given,
    *,
    seed: int,
    test_share: float,
    validation_share: float,
    needs_labels: bool,
    reopen: Callable[[], Sets] | None,
) -> LazyData:
    """`reopen` makes the data sets anew, if they came from a function."""
    sets, where = given.sets(), given.where
    LazySets(sets, None).reseed()
    sizes = [len(each) for each in sets.train]
    owners = np.repeat(np.arange(len(sizes)), sizes) if given.train_names else None
    labels = _labels([*sets.train, *sets.test], must_know=needs_labels)
    classes = 0 if labels is None else int(labels.max()) + 1
    if classes > _limits.CLASSES:
        labels, classes = None, 0  # They are numbers of some other kind.
    train_y = np.zeros((sum(sizes), 0), np.int64) if labels is None else labels[: sum(sizes)]
    held = None
    if not sets.test:
        held = HoldOut(seed, "test", len(train_y), owners).choose(train_y, test_share, where)
        train_y, owners = train_y[~held], None if owners is None else owners[~held]
    is_validation = val_owners = None
    if validation_share:
        chosen = HoldOut(seed, "validation", len(train_y), owners).choose(train_y, validation_share, where)
        is_validation = np.zeros(sum(sizes), np.bool_)
        is_validation[slice(None) if held is None else ~held] = chosen
        train_y = train_y[~chosen]
        owners, val_owners = (None, None) if owners is None else (owners[~chosen], owners[chosen])
    lazy = LazySets(sets, held, is_validation)
    first = lazy.part("test")[0]
    x, y = input_and_target(first)
    first_input = as_array(x) if _is_regular(x) else None
    return LazyData(
        sets=lazy,
        for_stubs=partial(_describe, lazy, reopen, where),
        train_y=train_y,
        classes=classes,
        owners=owners,
        test_owners=given.test_owners([len(each) for each in sets.test]),
        val_owners=val_owners,
        outputs=classes or (as_array(y).size if _is_regular(y) and as_array(y).dtype.kind == "f" else 0),
        first_input=None if first_input is None else first_input.astype(stored_dtype(first_input.dtype)),
        is_pairs=is_pair_of_arrays(first),
        checksum=_probe(lazy, seed)[0],
    )


def _is_regular(value: Any) -> bool:
    """Whether it is one array of numbers."""
    try:
        return is_array(value) and as_array(value).dtype.kind in "biuf"
    except ValueError:  # Lists of different lengths.
        return False


def _spread(rows: int, count: int = _PROBES) -> list[int]:
    return sorted({place * (rows - 1) // (count - 1) for place in range(count)})


def _label(sample: object) -> int:
    """Negative if its target is not one class."""
    target = input_and_target(sample)[1]
    if not _is_regular(target) or (array := as_array(target)).size != 1 or array.dtype.kind == "f":
        return -1
    return int(array.item())


def _labels(sets: list[Any], *, must_know: bool) -> Array | None:
    """The class of every sample. None if they have none, or if only reading them all would tell."""
    rows, listed = Rows(sets), [each for each in map(_listed_labels, sets) if each is not None]
    if len(listed) == len(sets):
        labels = np.concatenate(listed)
        if all(labels[row] == _label(rows[row]) for row in _spread(len(rows))):  # A transform may change them.
            return labels if labels.min() >= 0 else None
    if not must_know and not all(isinstance(each, list) for each in sets):
        return None
    known = itertools.takewhile(lambda label: label >= 0, (_label(rows[row]) for row in range(len(rows))))
    labels = np.fromiter(known, np.int64)
    return labels if len(labels) == len(rows) else None


def _listed_labels(dataset: Any) -> Array | None:
    """From an attribute, where torchvision's data sets have them."""
    if is_instance(dataset, "torch.utils.data", "Subset"):
        whole = _listed_labels(dataset.dataset)
        return None if whole is None else whole[as_array(dataset.indices)]
    for name in "targets", "labels":
        if _is_regular(listed := getattr(dataset, name, None)):
            labels = as_array(listed)
            if labels.shape == (len(dataset),) and labels.dtype.kind != "f":
                return labels.astype(np.int64)
    return None


def _probe(lazy: LazySets, seed: int) -> tuple[int, int]:
    """The checksum of a few samples, and an estimate of the bytes of all."""
    checksum = size = 0
    with seeded(seed, "data.probe"):
        lazy.reseed()
        for rows in lazy.part("train"), lazy.part("test"):
            for row in (probed := _spread(len(rows))):
                for content in map(_content, leaves(rows[row])):
                    checksum = zlib.crc32(content, checksum)
                    size += math.ceil(len(content) * len(rows) / len(probed))
    return checksum, size


def _content(leaf: object) -> bytes:
    if isinstance(leaf, str | bytes):
        return leaf if isinstance(leaf, bytes) else leaf.encode(errors="surrogatepass")
    try:
        return as_array(leaf).tobytes() if _is_regular(leaf) else b""
    except (TypeError, RuntimeError):  # A sparse tensor, for one.
        return b""


def _describe(lazy: LazySets, reopen: Callable[[], Sets] | None, where: str) -> portable.Description:
    """Data sets that cannot be copied, for an open file in them, are made anew in each stub or else read here."""
    try:
        return portable.describe(lazy)
    except BadType as error:
        cause = str(error)
    assert isinstance(lazy.sets, Sets)
    with contextlib.suppress(BadType):
        if reopen is not None:
            return portable.describe(dataclasses.replace(lazy, sets=reopen))
        (checksum, size), (other_checksum, _) = _probe(lazy, 0), _probe(lazy, 1)
        if checksum == other_checksum and size <= _COPIED_BYTES:  # So reading once changes nothing.
            parts = ([[copy_of(each[row]) for row in range(len(each))] for each in part] for part in lazy.sets)
            return portable.describe(dataclasses.replace(lazy, sets=Sets(*parts)))
    raise data_error(where, f"it cannot be copied into stubs: {cause}. {_REMEDY}")
