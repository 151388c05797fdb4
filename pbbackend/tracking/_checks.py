"""What writers and receivers accept. Each function returns a plain value, or raises an error that names the cause."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pbbackend._util.lazy_types import is_instance
from pbbackend.errors import BadType, BadValue

if TYPE_CHECKING:
    import numpy as np

    Array = np.ndarray[Any, Any]

MAX_STEP = (1 << 63) - 1
MAX_TIME_S = 9e9
_MAX_TAG_CHARACTERS = 4096


def tag(value: object) -> str:
    if not isinstance(value, str):
        raise BadType(f"a tag must be text, not {type(value).__name__}")
    if not 0 < len(value) <= _MAX_TAG_CHARACTERS:
        raise BadValue(f"a tag must have 1 to {_MAX_TAG_CHARACTERS:,} characters, not {len(value):,}")
    if text(value) != value:
        raise BadValue(f"the tag {value!r} is not valid Unicode")
    return str.__str__(value)


def name(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise BadType(f"{what} must be text, not {type(value).__name__}")
    if not value.strip():
        raise BadValue(f"{what} is empty")
    return value


def text(value: str) -> str:
    """Escapes lone surrogates, which no tracker takes."""
    return str.encode(value, "utf-8", "backslashreplace").decode()


def step(tag: str, value: Any) -> int | None:
    if value is None:
        return None
    try:
        if isinstance(value, bool):
            raise TypeError
        whole = operator.index(value)
    except TypeError:
        raise BadType(f"{tag!r}: the step must be an integer or None, not {type(value).__name__}") from None
    if not 0 <= whole <= MAX_STEP:
        raise BadValue(f"{tag!r}: the step is {whole}, but must not be negative or above 2**63 - 1")
    return whole


def walltime(tag: str, value: object) -> float | None:
    if value is None:
        return None
    if not 0 <= (seconds := number(tag, value, what="walltime")) < MAX_TIME_S:
        raise BadValue(f"{tag!r}: walltime is {seconds}, but must be seconds since 1970")
    return seconds


def number(tag: str, value: Any, *, what: str = "a scalar") -> float:
    if hasattr(value, "shape") and hasattr(value, "item"):
        try:
            value = value.item()
        except (ValueError, RuntimeError):
            raise BadValue(f"{tag!r}: {what} must be one number, not of shape {tuple(value.shape)}") from None
    if type(value) is float:
        return value
    if not isinstance(value, numbers.Real):
        raise BadType(f"{tag!r}: {what} must be a number, not {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        raise BadValue(f"{tag!r}: the number is too large for a float") from None


def mapping(tag: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise BadType(f"{tag!r}: expected a mapping from names to values, not {type(value).__name__}")
    return value


def array(tag: str, value: Any) -> Array:
    """Booleans or real numbers, on the CPU. Floats that numpy lacks, such as bfloat16, become float32."""
    import numpy as np

    try:
        if is_instance(value, "torch", "Tensor"):
            is_narrow = value.is_floating_point() and value.element_size() < 4 and str(value.dtype) != "torch.float16"
            value = (value.detach().float() if is_narrow else value).numpy(force=True)
        result = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadType(f"{tag!r}: cannot read the {type(value).__name__} as an array: {error}") from None
    if result.dtype.kind not in "biuf":
        raise BadType(f"{tag!r}: expected an array of real numbers, not {type(value).__name__} of {result.dtype}")
    dtype = np.dtype(np.float64) if result.dtype.itemsize > 8 else result.dtype.newbyteorder("=")
    return result.astype(dtype, copy=False)
