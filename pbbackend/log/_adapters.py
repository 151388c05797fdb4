"""The destinations that are not regular files: a text stream, a pipe or device, and an object with `emit`."""

import contextlib
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from pbbackend._core import native
from pbbackend._util import console
from pbbackend.log import _levels
from pbbackend.log._control import Filter
from pbbackend.log._line_format import line_format, literal
from pbbackend.log._outputs import Chunk, SinkAdapter
from pbbackend.log._packed import PACKED, unpack_records
from pbbackend.log._record import Record, Sink

_CHUNK_RECORDS = 64
_CHUNK_BYTES = 16 << 10
_RECORD_END = b"\xff"  # No UTF-8 has this byte.
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


class LineAdapter(SinkAdapter):
    """A record ends where a line that is not indented begins, unless `mark_record_ends` has been called."""

    _has_marks = False

    def mark_record_ends(self) -> None:
        """For a line format whose records may have any lines."""
        self.line_format += line_format(literal(_RECORD_END))
        self._has_marks = True

    def chunks(self, batch: bytes, count: int) -> Iterator[Chunk]:
        start = 0
        while start < len(batch):
            end = batch.find(_RECORD_END if self._has_marks else b"\n", start + _CHUNK_BYTES) + 1 or len(batch)
            chunk = batch[start:end]
            if self._has_marks:
                records, chunk = chunk.count(_RECORD_END), chunk.replace(_RECORD_END, b"")
            else:
                records = chunk.count(b"\n") - chunk.count(b"\n    ")
            records = count if end == len(batch) else min(count, records)
            yield records, partial(self._write, chunk)
            start, count = end, count - records

    def _write(self, lines: bytes) -> None:
        raise NotImplementedError


class ConsoleAdapter(LineAdapter):
    def __init__(
        self, name: str, filter: Filter, line_format: bytes, stream: Callable[[], TextIO], *, has_json_strings: bool
    ) -> None:
        super().__init__(name, filter, line_format)
        self._stream = stream
        self._has_json_strings = has_json_strings

    def _write(self, lines: bytes) -> None:
        native.mark_hub_thread(native.RECORD_FROM_SINK | native.RECORD_ECHO)  # The stream may log what it is given.
        stream, text = self._stream(), lines.decode()
        if self._has_json_strings and not text.isascii() and not console.takes_unicode(stream):
            text = _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text)  # Python's escapes are not JSON.
        console.write(stream, text)


class DeviceAdapter(LineAdapter):
    def __init__(self, name: str, filter: Filter, line_format: bytes, path: Path) -> None:
        super().__init__(name, filter, line_format)
        self._path = path
        self._opened: tuple[int, os.stat_result] | None = None

    def _own_fd(self) -> int | None:
        """None also if the program has closed the descriptor, whose number may then be another file's."""
        with contextlib.suppress(OSError):
            if self._opened is not None and os.path.samestat(os.fstat(self._opened[0]), self._opened[1]):
                return self._opened[0]
        return None

    def _write(self, lines: bytes) -> None:
        if (fd := self._own_fd()) is None:  # Not earlier: opening a named pipe waits for its reader.
            fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC)
            self._opened = fd, os.fstat(fd)
        console.write_all(fd, lines)

    def close(self) -> None:
        if (fd := self._own_fd()) is not None:
            os.close(fd)


class RecordAdapter(SinkAdapter):
    """Gives Records to an object with `emit`, except those that `skips(flags, record)`."""

    def __init__(
        self, name: str, sink: Sink, *, may_wait: bool = False, skips: Callable[[int, Record], bool] | None = None
    ) -> None:
        super().__init__(name, Filter(min_level=_levels.parse(getattr(sink, "level", logging.NOTSET))), PACKED)
        self.may_wait = may_wait
        self._sink = sink
        self._skips = skips

    def chunks(self, batch: bytes, count: int) -> Iterator[Chunk]:
        for from_sink, run in itertools.groupby(unpack_records(batch), lambda item: item[1] & native.RECORD_FROM_SINK):
            while items := list(itertools.islice(run, _CHUNK_RECORDS)):
                counted = sum(kind != native.KIND_NOTICE for kind, _, _ in items)
                yield counted, partial(self._emit, items, bool(from_sink))

    def _emit(self, items: list[tuple[int, int, Record]], from_sink: bool) -> None:
        skips = self._skips
        records = [record for _, flags, record in items if skips is None or not skips(flags, record)]
        if not records:
            return
        if not self.may_wait:
            native.mark_hub_thread(native.RECORD_FROM_SINK | (native.RECORD_ECHO if from_sink else 0))
        self._sink.emit(records)

    def flush(self) -> None:
        getattr(self._sink, "flush", super().flush)()

    def close(self) -> None:
        getattr(self._sink, "close", super().close)()
