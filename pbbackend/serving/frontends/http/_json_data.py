"""A tensor's elements as a JSON list. A ValueError's message follows the tensor's name."""

import json
import re
import struct
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from pbbackend.serving import _tensors
from pbbackend.serving._errors import brief
from pbbackend.serving._messages import Tensor
from pbbackend.serving._tensors import DTYPES
from pbbackend.serving.frontends.http import _json

_PIECE_BYTES = 256 << 10  # Of text. Only one piece at a time becomes Python objects.
_TOKEN = re.compile(rb"%s|[^\s,\[\]]+" % _json.STRING)
_LENGTH = struct.Struct("<I")
_BOOLS, _INTS, _FLOATS = (msgspec.json.Decoder(kind) for kind in (list[bool], list[int], list[float]))
# For each type of number: its code in `struct`, its decoder, and the types that its elements may have in JSON.
_NUMBERS: dict[str, tuple[str, msgspec.json.Decoder[Any], tuple[type, ...]]] = {
    "BOOL": ("?", _BOOLS, (bool,)),
    **{f"UINT{bits}": (code, _INTS, (int,)) for bits, code in zip((8, 16, 32, 64), "BHIQ", strict=True)},
    **{f"INT{bits}": (code, _INTS, (int,)) for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)},
    **{f"FP{bits}": (code, _FLOATS, (int, float)) for bits, code in zip((16, 32, 64), "efd", strict=True)},
    "BF16": ("f", _FLOATS, (int, float)),
}


def from_json(text: bytes, datatype: str, shape: list[int] | None = None) -> tuple[bytes | memoryview, int]:
    """Returns the elements' bytes and their number, which must fit `shape` if that is given. Nesting is ignored, as in
    Triton. Nothing is rounded to a whole number, wrapped around or parsed from a string.
    """
    if datatype == "BYTES":
        data, count = _strings(text)
        if shape is not None:
            _tensors.check_count(count, shape)
        return data, count
    flat = text.translate(None, b"[] \t\r\n")
    count = flat.count(b",") + 1 if flat.strip(b",") else 0
    if shape is not None:
        _tensors.check_count(count, shape)
    if len(flat) <= _PIECE_BYTES or not count:
        return _numbers(flat, datatype) if count else b"", count
    joined = bytearray()
    for piece in _pieces(flat):
        joined += _numbers(piece, datatype)
    return memoryview(joined), count


def _pieces(flat: bytes) -> Iterator[bytes]:
    start = 0
    while (end := flat.find(b",", start + _PIECE_BYTES)) >= 0:
        yield flat[start:end]
        start = end + 1
    yield flat[start:]


def _elements(text: bytes, datatype: str, allowed: tuple[type, ...]) -> Iterator[Any]:
    for token in _TOKEN.finditer(text):
        if token[0].startswith(b"{"):
            raise ValueError(f"holds an object, which is not {datatype}")
        if type(value := _json.scalar(token[0])) not in allowed:
            raise ValueError(f"holds {brief(value)}, which is not {datatype}")
        yield value


def _strings(text: bytes) -> tuple[memoryview, int]:
    data, count = bytearray(), 0
    for string in map(str.encode, _elements(text, "BYTES", (str,))):
        data += _LENGTH.pack(len(string))
        data += string
        count += 1
    return memoryview(data), count


def _numbers(flat: bytes, datatype: str) -> bytes:
    _, decoder, allowed = _NUMBERS[datatype]
    try:
        values = decoder.decode(b"[%s]" % (flat or b","))
    except msgspec.DecodeError:  # There is a NaN, or a fault to name.
        values = list(_elements(flat, datatype, allowed))
        if len(values) != flat.count(b",") + 1:
            raise ValueError("has an empty list among its elements") from None
    if (data := _pack(values, datatype)) is None:
        culprit = next(value for value in values if _pack([value], datatype) is None)
        raise ValueError(f"holds {brief(culprit)}, which is outside the range of {datatype}")
    return data


def _pack(values: list[Any], datatype: str) -> bytes | None:
    """None if a value is out of range."""
    try:
        data = struct.pack(f"<{len(values)}{_NUMBERS[datatype][0]}", *values)
    except (struct.error, OverflowError):
        return None
    if datatype != "BF16":
        return data
    wide = np.frombuffer(data, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = wide.astype(DTYPES[datatype])
        return None if (np.isinf(narrow) & np.isfinite(wide)).any() else narrow.tobytes()


def to_json(tensor: Tensor, *, unwrap_single: bool = False) -> msgspec.Raw:
    """A flat list. With `unwrap_single`, a tensor of one element gives that element."""
    values: list[Any]
    if tensor.datatype == "BYTES":
        try:
            values = [string.decode() for string in _tensors.split_strings(bytes(tensor.data))]
        except UnicodeDecodeError:
            raise ValueError("holds bytes that are not UTF-8, which JSON cannot carry: ask for binary_data") from None
    elif tensor.datatype in ("FP16", "BF16", "BOOL"):
        array = np.frombuffer(tensor.data, DTYPES[tensor.datatype])
        values = (array.astype(np.float32) if tensor.datatype == "BF16" else array).tolist()
    else:
        values = memoryview(tensor.data).cast(_NUMBERS[tensor.datatype][0]).tolist()  # type: ignore[call-overload]
    content = values[0] if unwrap_single and len(values) == 1 else values
    text = msgspec.json.encode(content)
    if tensor.datatype != "BYTES" and b"n" in text:  # msgspec writes null for NaN and Infinity.
        text = json.dumps(content, separators=(",", ":")).encode()
    return msgspec.Raw(text)
