"""From a caller's value to what is sent: checked, and copied as it is at that moment."""

import io
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pbbackend.errors import BadType, BadValue
from pbbackend.log import Record
from pbbackend.log.fields import pack_fields, plain_fields
from pbbackend.log.points import MAX_RECORD_BYTES
from pbbackend.tracking import _checks, _histograms, _images
from pbbackend.tracking._kinds import AnalyticsDataType as Kind

_MAX_BYTES = MAX_RECORD_BYTES - (64 << 10)  # Leaves room for the tag and the other keys.

_MEMBER_KINDS = {
    Kind.SCALARS: Kind.SCALAR,
    Kind.METRICS: Kind.METRIC,
    Kind.PARAMETERS: Kind.PARAMETER,
    Kind.INIT_DATA: Kind.PARAMETER,
    Kind.TAGS: Kind.TAG,
}


class Item(NamedTuple):
    """A point without its time and step. For a type that is kept as a file, `value` is the file's bytes."""

    tag: str
    type: str
    value: Any


def items(tag: str, value: object, kind: Kind, options: Mapping[str, Any]) -> list[Item]:
    if not isinstance(kind, Kind):
        raise BadType(f"{tag!r}: data_type must be an AnalyticsDataType, not {type(kind).__name__}")
    if kind not in _MEMBER_KINDS:
        return [_item(tag, value, kind, options)]
    members = _checks.mapping(tag, value)
    pairs = _flattened(members) if kind is Kind.METRICS else members.items()
    prefix = f"{tag}/" if kind is Kind.SCALARS else ""
    return [_item(prefix + _checks.tag(name), each, _MEMBER_KINDS[kind], options) for name, each in pairs]


def _flattened(members: Mapping[Any, Any]) -> Iterator[tuple[str, object]]:
    for name, value in members.items():
        if isinstance(value, Mapping):
            yield from ((f"{_checks.tag(name)}.{_checks.tag(inner)}", each) for inner, each in _flattened(value))
        else:
            yield name, value


def _item(tag: str, value: Any, kind: Kind, options: Mapping[str, Any]) -> Item:
    match kind:
        case Kind.SCALAR | Kind.METRIC:
            return Item(tag, "scalar", _checks.number(tag, value))
        case Kind.PARAMETER | Kind.TAG:
            plain = _valid_unicode(plain_fields({tag: value})[tag])
            within_limit(tag, pack_fields({tag: plain}))
            return Item(tag, kind.name.lower(), plain)
        case Kind.TEXT | Kind.LOG_RECORD:
            return Item(tag, "text", _text(tag, value, kind))
        case Kind.HISTOGRAM:
            counts = _histograms.summarize(tag, value, options.get("bins", "tensorflow"), options.get("max_bins"))
            return Item(tag, "histogram", counts)
        case Kind.IMAGE:
            return Item(tag, "image", within_limit(tag, _images.png(tag, value, options.get("dataformats"))))
        case Kind.TENSOR:
            return Item(tag, "tensor", within_limit(tag, _npy(tag, value)))
        case _:
            return Item(tag, "model", within_limit(tag, _safetensors(tag, value)))


def within_limit(tag: str, content: bytes) -> bytes:
    if len(content) > _MAX_BYTES:
        raise BadValue(f"{tag!r}: the value takes {len(content):,} bytes, but a point holds {_MAX_BYTES:,} at most")
    return content


def _valid_unicode(value: object) -> object:
    if isinstance(value, dict):
        return {_checks.text(name): _valid_unicode(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_valid_unicode(each) for each in value]
    return _checks.text(value) if isinstance(value, str) else value


def _text(tag: str, value: object, kind: Kind) -> str:
    if kind is Kind.LOG_RECORD and isinstance(value, logging.LogRecord):
        value = f"{value.levelname} {value.getMessage()}"
    elif kind is Kind.LOG_RECORD and isinstance(value, Record):
        value = f"{logging.getLevelName(value.level)} {value.message}"
    if not isinstance(value, str):
        raise BadType(f"{tag!r}: expected text, not {type(value).__name__}")
    return within_limit(tag, _checks.text(value).encode()).decode()


def _npy(tag: str, value: object) -> bytes:
    import numpy as np

    encoded = io.BytesIO()
    np.save(encoded, _checks.array(tag, value), allow_pickle=False)
    return encoded.getvalue()


def _safetensors(tag: str, model: Any) -> bytes:
    import safetensors.numpy

    weights = _checks.mapping(tag, model.state_dict() if hasattr(model, "state_dict") else model)
    arrays = {_checks.tag(name): _checks.array(f"{tag}/{name}", each).copy("C") for name, each in weights.items()}
    return safetensors.numpy.save(arrays)
