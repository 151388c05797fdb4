"""Sorting out a user's own objects, torch Datasets above all, and reading them into arrays. Torch is never imported."""

import itertools
import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pbbackend._util.lazy_types import is_instance
from pbbackend._util.samples import as_array, is_pair_of_arrays, leaves
from pbbackend.data import _limits
from pbbackend.data._arrays import Array, Part, RawData
from pbbackend.data._dataset import Dataset
from pbbackend.data._errors import data_error, format_shape
from pbbackend.data._kinds import is_table
from pbbackend.data.lazy import Sets

_TORCH_DATA = "torch.utils.data"


def read_ours(value: Dataset) -> RawData:
    return RawData(
        (as_array(value.train_x), as_array(value.train_y)),
        (as_array(value.test_x), as_array(value.test_y)),
        None if value.owners is None else as_array(value.owners),
        test_owners=None if value.test_owners is None else as_array(value.test_owners),
        scale=value.scale if value.is_scale_known or value.scale != 1 else None,
        classes=value.classes,
        class_names=value.class_names,
        feature_names=value.feature_names,
        owner_names=value.owner_names,
        x_scaling=value.x_scaling,
        y_scaling=value.y_scaling,
        validation=None if value.val_x is None else (as_array(value.val_x), as_array(value.val_y)),
        val_owners=None if value.val_owners is None else as_array(value.val_owners),
        columns=value.columns,
        notes=value.notes,
        warnings=value.warnings,
    )


@dataclass
class Given:
    """A user's data sets, each under the words that name it in an error. The names are those of clients, if any."""

    where: str
    train: dict[str, Any]
    test: dict[str, Any]
    train_names: Sequence[object]
    test_names: Sequence[object]

    @classmethod
    def of(cls, value: object, where: str) -> Self:
        """From a tuple (train, test), or a training part alone."""
        if isinstance(value, tuple) and len(value) != 2:
            raise data_error(where, f"the data is a tuple of {len(value)}, but a tuple must be (train, test)")
        train, test = value if isinstance(value, tuple) else (value, None)
        train_sets, train_names = _sets_of(train, where, "the training set")
        test_sets, test_names = ({}, ()) if test is None else _sets_of(test, where, "the test set")
        return cls(where, train_sets, test_sets, train_names, test_names)

    def test_owners(self, sizes: Sequence[int]) -> Array | None:
        """The client of each test row. It is -1 throughout if the two parts name different clients."""
        if not self.train_names or not self.test_names:
            return None
        numbers = {name: number for number, name in enumerate(self.train_names)}
        is_matched = numbers.keys() == set(self.test_names)
        return np.repeat([numbers[name] if is_matched else -1 for name in self.test_names], sizes)

    def are_arrays(self) -> bool:
        """Whether they hold pairs of arrays, which no code of the user's could give differently a second time."""
        for part in self.train, self.test:
            for what, samples in part.items():
                if not _has_rows(samples):
                    first = list(itertools.islice(rest := iter(samples), 1))
                    part[what], samples = itertools.chain(first, rest), first
                if not _only_stores(samples) or (len(samples) and not is_pair_of_arrays(samples[0])):
                    return False
        return True

    def sets(self) -> Sets:
        """As data sets that have a length and rows. One that can only be iterated is read now."""
        for part in self.train, self.test:
            for what, samples in part.items():
                part[what] = samples if _has_rows(samples) else list(self._copies(samples, what))
                if not len(part[what]):
                    raise data_error(self.where, f"{what} is empty")
        return Sets(list(self.train.values()), list(self.test.values()))

    def _copies(self, samples: Iterable[object], what: str) -> Iterator[object]:
        size = 0
        for sample in map(copy_of, samples):
            size += sum(getattr(leaf, "nbytes", None) or sys.getsizeof(leaf) for leaf in leaves(sample))
            if size > _limits.ARRAY_BYTES:
                limit = f"is over the limit of {_limits.ARRAY_BYTES:,} bytes"
                raise data_error(self.where, f"{what} {limit}; give it __len__ and __getitem__, to be read lazily")
            yield sample

    def read(self) -> RawData:
        train, sizes = self._read_part(self.train)
        owners = np.repeat(np.arange(len(sizes)), sizes) if self.train_names else None
        if not self.test:
            return RawData(train, None, owners)
        test, sizes = self._read_part(self.test)
        return RawData(train, test, owners, test_owners=self.test_owners(sizes))

    def _read_part(self, sets: Mapping[str, Any]) -> tuple[Part, list[int]]:
        """Also returns the size of each data set."""
        xs, ys = zip(*(_read_samples(samples, self.where, what) for what, samples in sets.items()), strict=True)
        for axis, arrays in (("x", xs), ("y", ys)):
            for what, array in zip(sets, arrays, strict=True):
                if _form(array[0]) != _form(arrays[0][0]):
                    raise _mismatch(self.where, f"{axis} in {what}", array[0], arrays[0][0])
        part = (xs[0], ys[0]) if len(sets) == 1 else (np.concatenate(xs), np.concatenate(ys))
        return part, [len(y) for y in ys]


def copy_of(sample: Any) -> Any:
    """A data set may hand out the same buffer every time."""
    if isinstance(sample, dict):
        return {key: copy_of(item) for key, item in sample.items()}
    if isinstance(sample, tuple | list):
        return getattr(sample, "_make", type(sample))(map(copy_of, sample))
    if is_instance(sample, "torch", "Tensor"):
        return sample.clone()
    return sample.copy() if isinstance(sample, np.ndarray) else sample


def _sets_of(value: object, where: str, what: str) -> tuple[dict[str, Any], Sequence[object]]:
    """One data set, or one for each client; then also their names."""
    if isinstance(value, list) and value and not _is_sample(value[0], len(value)):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping) or not value:
        sets, names = {what: value}, []
    elif value.keys() == {"train", "test"}:
        raise data_error(
            where, 'a dict has one data set a client, not "train" and "test"; give the tuple (train, test)'
        )
    else:
        sets, names = {f"{what} of client {name!r}": samples for name, samples in value.items()}, list(value)
    for which, samples in sets.items():
        _check_kind(samples, where, which)
    return sets, names


def _is_sample(item: object, among: int) -> bool:
    """Tell a sample from a client's data set, which may be a list of two samples. Two arrays are likely x and y."""
    if isinstance(item, list):
        is_pair = len(item) == 2 and not isinstance(item[1], tuple | Mapping)
        return is_pair or (bool(item) and isinstance(item[0], numbers.Real))
    return isinstance(item, tuple | Mapping | str) or (hasattr(item, "__array__") and among > 2)


def _check_kind(samples: object, where: str, what: str) -> None:
    advice = ""
    if hasattr(samples, "batch_sampler"):
        advice = "; give the loader's .dataset"
    elif is_table(samples):
        advice = "; give one table, with the label and any client among its columns"
    elif hasattr(samples, "__array__"):
        advice = "; wrap arrays as TensorDataset(x, y), or as list(zip(x, y))"
    elif not isinstance(samples, str | bytes) and (isinstance(samples, Iterable) or _has_rows(samples)):
        return
    raise data_error(where, f"{what} is of type {type(samples).__name__}, but must be a data set{advice}")


def _has_rows(samples: object) -> bool:
    is_stream = is_instance(samples, _TORCH_DATA, "IterableDataset")
    return hasattr(samples, "__len__") and hasattr(samples, "__getitem__") and not is_stream


def _is_exactly(samples: object, name: str) -> bool:
    return type(samples) is getattr(sys.modules.get(_TORCH_DATA), name, None)


def _only_stores(samples: Any) -> bool:
    if _is_exactly(samples, "Subset"):
        return _only_stores(samples.dataset)
    if _is_exactly(samples, "ConcatDataset"):
        return all(map(_only_stores, samples.datasets))
    return type(samples) in (list, tuple) or _is_exactly(samples, "TensorDataset")


def _read_samples(samples: Any, where: str, what: str) -> Part:
    if _is_exactly(samples, "TensorDataset") and len(samples.tensors) == 2 and len(samples):
        return as_array(samples.tensors[0]).copy(), as_array(samples.tensors[1]).copy()
    xs: list[Array] = []
    ys: list[Array] = []
    in_order = samples if isinstance(samples, Iterable) else (samples[index] for index in range(len(samples)))
    for number, sample in enumerate(in_order):
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise data_error(where, f"sample {number} of {what} is of type {type(sample).__name__}, not a pair (x, y)")
        for axis, arrays, item in (("x", xs, sample[0]), ("y", ys, sample[1])):
            arrays.append(as_array(item).copy())  # A data set may hand out the same buffer every time.
            if _form(arrays[-1]) != _form(arrays[0]):
                raise _mismatch(where, f"{axis} in sample {number} of {what}", arrays[-1], arrays[0])
    if not xs:
        raise data_error(where, f"{what} is empty")
    return np.stack(xs), np.stack(ys)


def _form(item: Array) -> tuple[tuple[int, ...], bool]:
    """What must agree between samples. Other types are promoted, but bytes would lose their scale."""
    return item.shape, bool(item.ndim) and item.dtype == np.uint8


def _mismatch(where: str, what: str, found: Array, first: Array) -> Exception:
    this, that = (f"{format_shape(item.shape)} of {item.dtype}" for item in (found, first))
    remedy = "convert them to one shape and type, or give the run a collate function that pads them"
    return data_error(where, f"{what} is {this}, but the first is {that}; {remedy}")
