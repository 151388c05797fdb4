"""Records in the layout of _core/log/record_layout.h, for those that the native log call does not write itself."""

import logging
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import msgpack

from pbbackend._core import native
from pbbackend._util.text import to_utf8
from pbbackend.log._record import Record
from pbbackend.log.fields import pack_fields, plain_fields, unpack_fields

_HEAD = struct.Struct("<qHHI")
_SITE_HEAD = struct.Struct("<Iii")
_SPILL = struct.Struct("<QQQ")
MAX_NAME_CHARACTERS = 64  # Of a worker or a level.
_CUT_OVERHEAD_BYTES = 768  # The heads and lengths, those two names, and the marks.


def _sized(data: bytes) -> tuple[bytes, bytes]:
    return len(data).to_bytes(4, "little"), data


def _int32(value: int) -> int:
    return max(min(value, (1 << 31) - 1), -(1 << 31))


def describe(
    *, pid: int, worker: str, level: int, logger: str, file: str, line: int, function: str, format: str = ""
) -> bytes:
    texts = str(logging.getLevelName(level))[:MAX_NAME_CHARACTERS], worker, logger, file, function, format
    parts = (part for text in texts for part in _sized(to_utf8(text)))
    return b"".join([_SITE_HEAD.pack(pid & 0xFFFFFFFF, _int32(line), _int32(level)), *parts])


@dataclass(slots=True, kw_only=True)
class Entry:
    """A record on its way into a ring. `pid` and `worker` default to the sender's."""

    time_ns: int
    level: int
    logger: str
    file: str
    line: int
    function: str
    message: bytes
    fields: bytes = b""
    exception: bytes = b""
    flags: int = 0
    pid: int = 0
    worker: str = ""

    @classmethod
    def of(cls, record: Record, *, flags: int = 0) -> Self:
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
            flags=flags,
            pid=record.pid,
            worker=record.worker,
        )

    def encode(self, pid: int, worker: str) -> bytes:
        site = describe(
            pid=self.pid or pid,
            worker=self.worker or worker,
            level=self.level,
            logger=self.logger,
            file=self.file,
            line=self.line,
            function=self.function,
        )
        flags = self.flags | native.RECORD_TEXT | native.thread_flags()
        parts = [*_sized(site), *_sized(self.message)]
        for flag, section in (native.RECORD_FIELDS, self.fields), (native.RECORD_EXCEPTION, self.exception):
            if section:
                flags |= flag
                parts += _sized(section)
        return b"".join([_HEAD.pack(self.time_ns, native.SITE_INLINE, flags, 0), *parts])

    def cut(self, max_bytes: int) -> Self:
        """A marked copy that encodes to at most `max_bytes`."""
        room = max_bytes - _CUT_OVERHEAD_BYTES
        site = {name: getattr(self, name)[-(room // 32) :] for name in ("logger", "file", "function", "worker")}
        room -= sum(len(to_utf8(text)) for text in site.values())
        fields = self.fields if len(self.fields) <= room // 4 else pack_fields({"cut_bytes": len(self.fields)})
        exception = _shorten(self.exception, max(room // 4, room - len(fields) - len(self.message)))
        message = _shorten(self.message, room - len(fields) - len(exception))
        flags = self.flags | native.RECORD_CUT
        return replace(self, message=message, fields=fields, exception=exception, flags=flags, **site)


def _shorten(text: bytes, size: int) -> bytes:
    size = max(size, 0)
    if len(text) <= size:
        return text
    while size and text[size] & 0xC0 == 0x80:
        size -= 1
    return text[:size] + f" [cut: {len(text) - size:,} more bytes]".encode()


def spill_frame(time_ns: int, token: int, size: int, checksum: int, *, padded_to: int) -> bytes:
    head = _HEAD.pack(time_ns, native.SITE_INLINE, native.RECORD_SPILLED, 0)
    return (head + _SPILL.pack(token, size, checksum)).ljust(padded_to, b"\0")


def decode(batch: bytes) -> Iterator[tuple[int, Record]]:
    """Flags and record, for each in a batch of the hub's msgpack style."""
    unpacker = msgpack.Unpacker(unicode_errors="surrogatepass", max_buffer_size=0, read_size=1024, use_list=False)
    unpacker.feed(batch)
    for file, line, level, pid, worker, logger, function, time_ns, flags, message, fields, exception in unpacker:
        record = Record(
            file,
            line,
            level,
            message,
            time=time_ns / 1e9,
            pid=pid,
            worker=worker,
            logger=logger,
            function=function,
            fields=unpack_fields(fields),
            exception=exception or None,
        )
        yield flags, record
