"""The parts of one sample of a user's data set. Torch is never imported to find them."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbbackend._util.lazy_types import is_instance

TARGET_NAMES = ("labels", "label", "targets", "target", "y")


def target_key(fields: Mapping[Any, Any]) -> str | None:
    """The key under which a dict has its targets."""
    return next((name for name in TARGET_NAMES if name in fields), None)


def as_array(value: Any) -> NDArray[Any]:
    if is_instance(value, "torch", "Tensor"):
        value = (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy(force=True)
    return np.asarray(value)


def is_array(value: object) -> bool:
    """True of numbers, arrays, tensors and Pillow's images, and of lists that start with one."""
    while isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, str | bytes):
        return False
    return isinstance(value, numbers.Real) or hasattr(value, "__array__") or hasattr(value, "__array_interface__")


def is_pair_of_arrays(sample: object) -> bool:
    """A tuple of numbers counts as an array, unless it is a target with a class in it: that is one for each head."""
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        return False
    return all(
        all(isinstance(item, kind) for item in part) if isinstance(part, tuple) else is_array(part)
        for part, kind in zip(sample, (numbers.Real, float), strict=True)
    )


def input_and_target(sample: object) -> tuple[Any, Any]:
    """The input is None if there are several, and the target if there is none."""
    if isinstance(sample, Mapping):
        key = target_key(sample)
        inputs, target = [value for name, value in sample.items() if name != key], sample.get(key)
    elif isinstance(sample, tuple | list) and len(sample) > 1:
        *inputs, target = sample
    else:
        inputs, target = [sample], None
    return inputs[0] if len(inputs) == 1 else None, target


def leaves(value: object) -> Iterator[Any]:
    """What it holds, inside any dicts, tuples and lists."""
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value
