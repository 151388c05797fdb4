"""Arrays as other tools leave them, brought to the form that torch's models and losses take. Each change has a note."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from pbbackend._runfolder.model_file import ModelInfo
from pbbackend.data._arrays import Array, RawData
from pbbackend.data._classes import number_classes
from pbbackend.data._errors import data_error, format_shape
from pbbackend.data._settings import Settings

_CHANNELS = (1, 3, 4)
_SMALLEST_IMAGE_SIDE = 8
_FEW_CLASSES = 20
_PARTS = ("train", "test", "validation")


def adapt_labels(raw: RawData, where: object, settings: Settings) -> RawData:
    """Text becomes classes. So do one-hot rows and whole floats, if the loss needs classes."""
    ys = _arrays(raw, 1)
    if any(not y.ndim or not y.size or y.shape[1:] != ys[0].shape[1:] for y in ys):
        return raw
    is_one_column = ys[0].shape[1:] in ((), (1,))
    if all(y.dtype.kind in "SU" for y in ys) and is_one_column:
        names = np.unique(np.concatenate([y.ravel() for y in ys]))
        texts = tuple(name.decode(errors="replace") if isinstance(name, bytes) else name for name in names.tolist())
        raw = _changed(raw, 1, lambda y: np.searchsorted(names, y.ravel()))
        return dataclasses.replace(raw, class_names=texts, classes=len(texts))
    if settings.target != "classes" or any(y.dtype.kind not in "biuf" for y in ys):
        return raw
    if ys[0].ndim == 2 and not is_one_column and all(((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all() for y in ys):
        raw = _changed(raw, 1, lambda y: y.argmax(axis=1), "the labels are one-hot, and are read as classes")
        return dataclasses.replace(raw, classes=ys[0].shape[1])
    if not is_one_column or not all(np.isfinite(y).all() for y in ys):
        return raw
    classes = np.unique(np.concatenate([y.ravel() for y in ys]))
    if ys[0].dtype.kind != "f" and classes.tolist() != [-1, 1]:
        return raw
    if (classes % 1).any() or len(classes) > max(_FEW_CLASSES, len(ys[0]) / 2):
        found = "its labels are quantities, with fractions or with too many values to be classes"
        raise data_error(where, f'{found}; set train.loss = "mse" to predict them')
    raw = _changed(raw, 1, lambda y: number_classes(y.ravel(), classes)[0], "the labels are whole, and so are classes")
    return dataclasses.replace(raw, class_names=number_classes(classes, classes)[1])


def adapt_inputs(raw: RawData, where: object, settings: Settings) -> RawData:
    """A model of the user's own gets the file's types, since its integers may be token ids."""
    xs = _arrays(raw, 0)
    if any(x.dtype.kind not in "biuf" or not x.ndim or not x.size or x.shape[1:] != xs[0].shape[1:] for x in xs):
        return raw
    shape, model = xs[0].shape[1:], settings.builtin_model
    side = math.isqrt(math.prod(shape))
    is_flat_image = len(shape) == 1 and side >= _SMALLEST_IMAGE_SIDE and side * side == shape[0]
    if model and xs[0].dtype.kind == "f":
        for x in xs:
            if not np.isfinite([x.min(), x.max()]).all():
                row = np.argwhere(~np.isfinite(x))[0, 0]
                raise data_error(where, f"x holds NaN or infinity, first in row {row}; only a table's gaps are filled")
    if xs[0].dtype.kind in "iu" and any(x.dtype != np.uint8 for x in xs):
        may_be_pixels = settings.scale is not None or (model and (len(shape) > 1 or is_flat_image))
        if may_be_pixels and _lie_within(xs, 255):
            raw = _changed(raw, 0, lambda x: x.astype(np.uint8), f"the {xs[0].dtype} inputs are read as bytes")
        elif model:
            raw = _changed(raw, 0, lambda x: x.astype(np.float32), f"the {xs[0].dtype} inputs are read as floats")
    if _has_channels_last(xs, where, settings):
        note = f"the {format_shape(shape)} inputs have their channels moved first: data.channels_last changes that"
        return _changed(raw, 0, lambda x: np.moveaxis(x, -1, 1), note)
    if model == "cnn" and (len(shape) == 2 or is_flat_image):
        image = (1, *shape) if len(shape) == 2 else (1, side, side)
        return _changed(raw, 0, lambda x: x.reshape(-1, *image), f"the inputs are images of {format_shape(image)}")
    return raw if shape or not model else _changed(raw, 0, lambda x: x[:, None])


def as_trained(x: Array, info: ModelInfo, where: object) -> Array:
    """Makes the changes that the inputs of the model's training may have had."""
    shape, dtype = tuple(info.input_shape), np.dtype(info.input_dtype or x.dtype)
    found = f"a sample is {format_shape(x.shape[1:])} of {x.dtype}"
    if x.ndim == 4 and x.shape[1:] != shape:
        x = np.moveaxis(x, -1, 1)
    elif math.prod(x.shape[1:]) == math.prod(shape) and (x.ndim <= 2 or (1, *x.shape[1:]) == shape):
        x = x.reshape(-1, *shape)
    # Floats for a model of bytes, or bytes for a model of floats, are likely to be pixels in other units.
    is_integers = x.dtype.kind in "iu" and x.dtype != np.uint8 and (dtype != np.uint8 or _lie_within([x], 255))
    if x.shape[1:] != shape or not (x.dtype == dtype or is_integers or x.dtype.kind == dtype.kind):
        raise data_error(where, f"{found}, but the model takes {format_shape(shape)} of {dtype}")
    return np.ascontiguousarray(x, dtype)


def _has_channels_last(xs: list[Array], where: object, settings: Settings) -> bool:
    shape = xs[0].shape[1:]
    if settings.channels_last and len(shape) < 2:
        raise data_error(where, f"data.channels_last is true, but a sample is {format_shape(shape)}")
    if settings.channels_last is not None:
        return settings.channels_last
    if len(shape) != 3 or shape[-1] not in _CHANNELS or shape[0] in _CHANNELS:
        return False
    return settings.builtin_model == "cnn" or (min(shape[:2]) >= _SMALLEST_IMAGE_SIDE and _lie_within(xs, 255))


def _lie_within(xs: list[Array], most: int) -> bool:
    return all(x.min() >= 0 and x.max() <= most for x in xs)


def _arrays(raw: RawData, at: int) -> list[Array]:
    return [part[at] for name in _PARTS if (part := getattr(raw, name)) is not None]


def _changed(raw: RawData, at: int, change: Callable[[Array], Array], *notes: str) -> RawData:
    """`at` is 0 for the inputs and 1 for the labels."""
    parts = {name: part for name in _PARTS if (part := getattr(raw, name)) is not None}
    parts = {name: (x, change(y)) if at else (change(x), y) for name, (x, y) in parts.items()}
    return dataclasses.replace(raw, notes=(*raw.notes, *notes), **parts)
