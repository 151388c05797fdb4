"""A log record as users' sinks get it, and what such a sink must provide."""

import logging
from collections.abc import Sequence
from typing import Any, Protocol, Self, runtime_checkable

import msgpack

from pbbackend.errors import BadValue
from pbbackend.log.fields import plain_fields

_FORMAT = 1
_TYPES: dict[str, type | tuple[type, ...]] = {
    "file": str,
    "line": int,
    "level": int,
    "message": str,
    "time": (float, int),
    "pid": int,
    "worker": str,
    "logger": str,
    "function": str,
    "fields": dict,
    "exception": (str, type(None)),
    "own_level_name": str,  # Left out if it is empty.
}


class _AsInADataclass:
    """Lets `dataclasses.asdict` and `replace` take a Record. That module is too slow for every writer to import."""

    def __set_name__(self, _kind: type, name: str) -> None:
        self._name = name

    def __get__(self, _record: object, _kind: object) -> object:
        import dataclasses

        value = getattr(dataclasses.make_dataclass("Record", list(_TYPES.items())), self._name)
        setattr(Record, self._name, value)
        return value


class Record:
    """`level` is one of logging's numbers, `time` is seconds since the epoch, and `exception` is a traceback's text.

    `own_level_name` is what the writer calls the level, where this process's `logging` would call it otherwise.
    """

    __slots__ = tuple(_TYPES)
    __match_args__ = ("file", "line", "level", "message")
    __dataclass_fields__, __dataclass_params__ = _AsInADataclass(), _AsInADataclass()

    def __init__(
        self,
        file: str,
        line: int,
        level: int,
        message: str,
        *,
        time: float = 0.0,
        pid: int = 0,
        worker: str = "",
        logger: str = "",
        function: str = "",
        fields: dict[str, Any] | None = None,
        exception: str | None = None,
        own_level_name: str = "",
    ) -> None:
        self.file, self.line, self.level, self.message = file, line, level, message
        self.time, self.pid, self.worker = time, pid, worker
        self.logger, self.function = logger, function
        self.fields = {} if fields is None else fields
        self.exception, self.own_level_name = exception, own_level_name

    def __repr__(self) -> str:
        return f"Record({', '.join(f'{name}={value!r}' for name, value in self._values().items())})"

    def __eq__(self, other: object) -> bool:
        return self._values() == other._values() if isinstance(other, Record) else NotImplemented

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _TYPES}

    def _with(self, **changes: Any) -> Self:
        return type(self)(**self._values() | changes)

    @property
    def level_name(self) -> str:
        return self.own_level_name or logging.getLevelName(self.level)

    def to_bytes(self) -> bytes:
        """As msgpack. Field values that JSON has no type for become text, as they do in a log."""
        values = self._values()
        _check(values)
        values["fields"] = plain_fields(self.fields)
        if not self.own_level_name:
            del values["own_level_name"]
        return msgpack.packb([_FORMAT, *values.values()], unicode_errors="surrogatepass")  # type: ignore[no-any-return]

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> Self:
        try:
            version, *items = msgpack.unpackb(data, unicode_errors="surrogatepass")
            if len(items) == len(_TYPES) - 1:
                items.append("")
            values = dict(zip(_TYPES, items, strict=version == _FORMAT))
        except (ValueError, TypeError, msgpack.UnpackException) as error:
            raise BadValue(f"these {len(data):,} bytes are not a Record: {error}") from None
        if version != _FORMAT:
            raise BadValue(f"the Record has format {version!r}, but this pbbackend reads format {_FORMAT}")
        _check(values)
        return cls(**values)


@runtime_checkable
class Sink(Protocol):
    """A sink of your own. The hub calls it on a thread that serves no other sink.

    It may also have `flush()` and `close()`, which the hub's own call, and a `level` below which it gets nothing.
    """

    def emit(self, records: Sequence[Record], /) -> None: ...


def _check(values: dict[str, object]) -> None:
    for name, value in values.items():
        if not isinstance(value, _TYPES[name]):
            raise BadValue(f"a Record's {name} cannot be of type {type(value).__name__}")
