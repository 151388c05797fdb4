"""Parsing a request, within a limit on its fields: an empty one takes 2 bytes on the wire and up to 90 in memory."""

from typing import Any

from google.protobuf.message import DecodeError

from pbbackend.serving._errors import RequestError

MAX_WIRE_FIELDS = 250_000

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.


def parse(kind: Any, data: bytes) -> Any:
    try:
        if len(data) > 2 * MAX_WIRE_FIELDS:
            _count_fields(kind.DESCRIPTOR, data, 0, len(data), 0)
        return kind.FromString(data)
    except (DecodeError, IndexError) as error:
        raise RequestError(f"the request is not a valid {kind.__name__}: {error}") from None


def _count_fields(descriptor: Any, data: bytes, at: int, end: int, count: int) -> int:
    """protobuf has no such limit of its own. This only steps over the fields, and into those that are messages."""
    while at < end:
        if (count := count + 1) > MAX_WIRE_FIELDS:
            limit = f"the limit of {MAX_WIRE_FIELDS:,} fields"
            raise RequestError(f"the request has more than {limit}: send many strings as raw_input_contents")
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            _, at = _varint(data, at)
        elif tag & 7 == _LENGTH_DELIMITED:
            size, at = _varint(data, at)
            field = descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
            if field is not None and field.message_type is not None:
                count = _count_fields(field.message_type, data, at, at + size, count)
            at += size
        else:
            at += _FIXED_BYTES.get(tag & 7, 0)
    return count


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise DecodeError("a number is too long")
