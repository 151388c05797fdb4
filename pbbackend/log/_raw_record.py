"""Records as tuples of encoded values: what Python sends to a hub, and what a hub gives a Python sink."""

import time
from collections.abc import Callable
from typing import NamedTuple, Self

from pbbackend._core import native
from pbbackend._util.text import to_utf8
from pbbackend.log._record import Record
from pbbackend.log.fields import pack_fields, plain_fields

_CUT_OVERHEAD_BYTES = 768  # Enough for the layout's own bytes, the worker's and the level's name, and the cut marks.


class RawRecord(NamedTuple):
    """A record of any kind, as the native `emit` takes it. With no `pid` or `worker`, it gets the sender's."""

    level: int = 0
    logger: str = ""
    file: str = ""
    line: int = 0
    function: str = ""
    pid: int = 0
    worker: str = ""
    time_ns: int = 0
    kind: int = native.KIND_LOG
    flags: int = 0
    message: bytes = b""
    fields: bytes = b""
    exception: bytes = b""
    level_name: str = ""  # By default, what `logging` calls the level.
    origin: bytes = b""  # By default the sending thread's, if the hub wants one and the record is this process's.

    @classmethod
    def of(cls, record: Record, *, kind: int = native.KIND_LOG, flags: int = 0) -> Self:
        return cls(
            time_ns=round(record.time * 1e6) * 1000 if 0 < record.time < 9e9 else time.time_ns(),
            level=record.level,
            logger=record.logger,
            file=record.file,
            line=record.line,
            function=record.function,
            message=to_utf8(record.message),
            fields=pack_fields(plain_fields(record.fields)),
            exception=to_utf8(record.exception or ""),
            kind=kind,
            flags=flags,
            pid=record.pid,
            worker=record.worker,
            level_name=record.own_level_name,
        )

    def redacted(self, redactor: Callable[[bytes, bytes, bytes], tuple[bytes, bytes, bytes]] | None) -> Self:
        if redactor is None or self.kind == native.KIND_POINT:
            return self
        message, fields, exception = parts = redactor(*(given := (self.message, self.fields, self.exception)))
        return self if parts == given else self._replace(message=message, fields=fields, exception=exception)

    def cut(self, max_bytes: int) -> Self:
        """A marked copy that encodes to at most `max_bytes`."""
        origin = self.origin if len(self.origin) <= max_bytes // 8 else b""
        room = max_bytes - _CUT_OVERHEAD_BYTES - len(origin)
        site = {name: getattr(self, name)[-(room // 32) :] for name in ("logger", "file", "function", "worker")}
        room -= sum(len(to_utf8(text)) for text in site.values())
        fields = self.fields if len(self.fields) <= room // 4 else pack_fields({"cut_bytes": len(self.fields)})
        exception = _shorten(self.exception, max(room // 4, room - len(fields) - len(self.message)))
        message = _shorten(self.message, room - len(fields) - len(exception))
        flags = self.flags | native.RECORD_CUT
        return self._replace(message=message, fields=fields, exception=exception, flags=flags, origin=origin, **site)


def _shorten(text: bytes, size: int) -> bytes:
    size = max(size, 0)
    if len(text) <= size:
        return text
    while size and text[size] & 0xC0 == 0x80:
        size -= 1
    return text[:size] + f" [cut: {len(text) - size:,} more bytes]".encode()
