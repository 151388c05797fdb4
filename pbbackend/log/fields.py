"""A record's fields: plain data, fixed at the moment that it is given."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgpack

from pbbackend._core import native
from pbbackend._util.lazy_types import is_instance
from pbbackend._util.text import safely

_MAX_DEPTH = 16
_AS_THEY_ARE = frozenset({str, float, bool, type(None)})


def plain_fields(fields: Mapping[Any, object], _parents: tuple[int, ...] = ()) -> dict[str, object]:
    """A copy that holds only what JSON has types for. The rest becomes its str()."""
    return {
        key if type(key) is str else safely(str, key): _plain_value(value, _parents)
        for key, value in list(fields.items())
    }


def _plain_value(value: Any, parents: tuple[int, ...]) -> object:
    kind = type(value)
    if kind in _AS_THEY_ARE or (kind is int and -(1 << 63) <= value < 1 << 64):
        return value
    with contextlib.suppress(Exception):
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            if id(value) in parents or len(parents) >= _MAX_DEPTH:
                return "..."
            parents = (*parents, id(value))
            if isinstance(value, Mapping):
                return plain_fields(value, parents)
            return [_plain_value(member, parents) for member in value]
        if _is_scalar(value) and type(item := value.item()) in (bool, int, float, str):
            return item
    return str.__str__(safely(str, value))


def _is_scalar(value: Any) -> bool:
    kinds = ("numpy", "generic"), ("numpy", "ndarray"), ("torch", "Tensor")
    return any(is_instance(value, *kind) for kind in kinds) and value.ndim == 0


def pack_fields(fields: Mapping[str, object] | None) -> bytes:
    """Takes what `plain_fields` returns."""
    if not fields:
        return b""
    return msgpack.Packer(unicode_errors="surrogatepass", buf_size=256).pack(fields)  # type: ignore[no-any-return]


def unpack_fields(packed: bytes) -> dict[str, Any]:
    return msgpack.unpackb(packed, unicode_errors="surrogatepass") if packed else {}


def current_fields() -> dict[str, object]:
    return native.context_var.get() or {}


@contextlib.contextmanager
def context(**fields: object) -> Iterator[None]:
    """Adds fields to every record logged inside the block, by this thread or asyncio task and the tasks it starts."""
    token = native.context_var.set(current_fields() | plain_fields(fields))
    try:
        yield
    finally:
        native.context_var.reset(token)


def replace_fields(fields: dict[str, object] | None) -> None:
    """Sets this thread's context to what `current_fields` gave in another process."""
    native.context_var.set(fields)
