"""Reading a user's own objects, torch Datasets above all, into arrays. Torch is never imported to do it."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pbbackend.data._arrays import Array, Part, RawData
from pbbackend.data._dataset import Dataset
from pbbackend.data._errors import data_error, format_shape


def read_object(value: object, where: str) -> RawData:
    """Read a Dataset of ours, a tuple (train, test), or a training part alone."""
    if isinstance(value, Dataset):
        return RawData(
            (_as_array(value.train_x), _as_array(value.train_y)),
            (_as_array(value.test_x), _as_array(value.test_y)),
            None if value.owners is None else _as_array(value.owners),
            scale=value.scale,
            classes=value.classes,
            class_names=value.class_names,
            feature_names=value.feature_names,
            owner_names=value.owner_names,
            x_scaling=value.x_scaling,
            y_scaling=value.y_scaling,
        )
    if isinstance(value, tuple) and len(value) != 2:
        raise data_error(where, f"the data is a tuple of {len(value)}, but a tuple must be (train, test)")
    train, test = value if isinstance(value, tuple) else (value, None)
    train_part, owners = _read_part(train, where, "the training set")
    return RawData(train_part, None if test is None else _read_part(test, where, "the test set")[0], owners)


def _read_part(value: object, where: str, what: str) -> tuple[Part, Array | None]:
    """Read one data set, or one for each client; then also say whose each row is."""
    if isinstance(value, list) and value and not _is_sample(value[0]):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping) or not value:
        return _read_samples(value, where, what), None
    if value.keys() == {"train", "test"}:
        raise data_error(
            where, 'a dict has one data set a client, not "train" and "test"; give the tuple (train, test)'
        )
    parts = {name: _read_samples(samples, where, f"{what} of client {name!r}") for name, samples in value.items()}
    xs, ys = zip(*parts.values(), strict=True)
    for axis, arrays in (("x", xs), ("y", ys)):
        for name, array in zip(parts, arrays, strict=True):
            if _form(array[0]) != _form(arrays[0][0]):
                raise _mismatch(where, f"{axis} in {what} of client {name!r}", array[0], arrays[0][0])
    return (np.concatenate(xs), np.concatenate(ys)), np.repeat(np.arange(len(ys)), [len(y) for y in ys])


def _is_sample(item: object) -> bool:
    """Tell a pair (x, y) from a client's data set, which may be a list of two such pairs."""
    return isinstance(item, tuple) or (isinstance(item, list) and len(item) == 2 and not isinstance(item[1], tuple))


def _read_samples(samples: Any, where: str, what: str) -> Part:
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and type(samples) is torch_data.TensorDataset and len(samples.tensors) == 2 and len(samples):
        return _as_array(samples.tensors[0]).copy(), _as_array(samples.tensors[1]).copy()
    xs: list[Array] = []
    ys: list[Array] = []
    for number, sample in enumerate(_iterate(samples, where, what)):
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise data_error(where, f"sample {number} of {what} is of type {type(sample).__name__}, not a pair (x, y)")
        for axis, arrays, item in (("x", xs, sample[0]), ("y", ys, sample[1])):
            arrays.append(_as_array(item).copy())  # A data set may hand out the same buffer every time.
            if _form(arrays[-1]) != _form(arrays[0]):
                raise _mismatch(where, f"{axis} in sample {number} of {what}", arrays[-1], arrays[0])
    if not xs:
        raise data_error(where, f"{what} is empty")
    return np.stack(xs), np.stack(ys)


def _iterate(samples: Any, where: str, what: str) -> Iterator[object]:
    advice = ""
    if hasattr(samples, "batch_sampler"):
        advice = "; give the loader's .dataset"
    elif hasattr(samples, "__array__"):
        advice = "; wrap arrays as TensorDataset(x, y), or as list(zip(x, y))"
    elif isinstance(samples, Iterable) and not isinstance(samples, str | bytes):
        return iter(samples)
    elif hasattr(samples, "__len__") and hasattr(samples, "__getitem__") and not isinstance(samples, str | bytes):
        return (samples[index] for index in range(len(samples)))
    raise data_error(
        where, f"{what} is of type {type(samples).__name__}, but must be a data set of (x, y) pairs{advice}"
    )


def _as_array(value: Any) -> Array:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)


def _form(item: Array) -> tuple[tuple[int, ...], bool]:
    """What must agree between samples. Other types are promoted, but bytes would lose their scale."""
    return item.shape, bool(item.ndim) and item.dtype == np.uint8


def _mismatch(where: str, what: str, found: Array, first: Array) -> Exception:
    this, that = (f"{format_shape(item.shape)} of {item.dtype}" for item in (found, first))
    return data_error(where, f"{what} is {this}, but the first is {that}; pad or convert them to one shape and type")
