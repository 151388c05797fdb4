"""How a batch reaches each kind of sink that is not a regular file. An outlet runs on its feeder's thread."""

import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from pbbackend._core import native
from pbbackend._util import console
from pbbackend.errors import BadType
from pbbackend.log import _levels, _wire
from pbbackend.log._logging_sink import LoggingSink
from pbbackend.log._record import Record
from pbbackend.log._route import Route
from pbbackend.log._sinks import ConsoleSink, FileSink, Sink

# Small pieces let a slow sink show progress, so that it is not taken for a hung one.
_PIECE_RECORDS = 64
_PIECE_BYTES = 16 << 10
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")

Piece = tuple[int, Callable[[], object]]  # How many records it counts for, and the call that writes them.


class Outlet:
    style: int
    level: int
    name: str
    may_wait = False  # For room in a ring. A sink that waited for its own hub would be waiting for itself.

    def pieces(self, batch: bytes, count: int) -> Iterator[Piece]:
        raise NotImplementedError

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


class _Lines(Outlet):
    def __init__(self, sink: ConsoleSink | FileSink) -> None:
        self.style, self.level, self.name = sink._style, sink.level, repr(sink)

    def pieces(self, batch: bytes, count: int) -> Iterator[Piece]:
        start = 0
        while start < len(batch):
            end = batch.find(b"\n", start + _PIECE_BYTES) + 1 or len(batch)
            piece = batch[start:end]
            records = count if end == len(batch) else min(count, piece.count(b"\n") - piece.count(b"\n    "))
            yield records, partial(self._write, piece)
            start, count = end, count - records

    def _write(self, lines: bytes) -> None:
        raise NotImplementedError


class _Console(_Lines):
    def __init__(self, sink: ConsoleSink) -> None:
        super().__init__(sink)
        self._sink = sink

    def _write(self, lines: bytes) -> None:
        native.mark_hub_thread(native.RECORD_FROM_SINK | native.RECORD_ECHO)  # The stream may log what it is given.
        stream, text = self._sink._stream, lines.decode()
        if self._sink._style_name != "text" and not text.isascii() and not console.takes_unicode(stream):
            text = _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text)  # Python's escapes are not JSON.
        console.write(stream, text)


class _Device(_Lines):
    def __init__(self, sink: FileSink) -> None:
        super().__init__(sink)
        self._path = sink.path
        self._fd: int | None = None

    def _write(self, lines: bytes) -> None:
        if self._fd is None:  # Not earlier: opening a named pipe waits for its reader.
            self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC)
        console.write_all(self._fd, lines)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)


class Forward:
    """A sink that passes records on along a route, or into `logging` while the route has no hub."""

    def __init__(self, route: Route) -> None:
        self._route = route

    def __repr__(self) -> str:
        return "the host's log"

    def emit(self, records: Sequence[Record]) -> None:
        link = self._route.link()
        levels = {} if link is None else link.control.levels()
        for record in records:
            if link is not None and record.level < _levels.effective(record.logger, levels):
                continue
            if not self._route.send(_wire.Entry.of(record)):
                LoggingSink().emit([record])


class _Objects(Outlet):
    style = native.STYLE_MSGPACK

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.may_wait = isinstance(sink, Forward)
        self.level = _levels.parse(getattr(sink, "level", logging.NOTSET))
        self.name = repr(sink) if isinstance(sink, LoggingSink | Forward) else type(sink).__name__

    def pieces(self, batch: bytes, count: int) -> Iterator[Piece]:
        for from_sink, run in itertools.groupby(_wire.decode(batch), lambda item: item[0] & native.RECORD_FROM_SINK):
            while items := list(itertools.islice(run, _PIECE_RECORDS)):
                counted = sum(not flags & native.RECORD_NOTICE for flags, _ in items)
                yield counted, partial(self._emit, items, bool(from_sink))

    def _emit(self, items: list[tuple[int, Record]], from_sink: bool) -> None:
        if isinstance(self._sink, LoggingSink):
            pid = os.getpid()
            items = [item for item in items if not (item[0] & native.RECORD_VIA_LOGGING and item[1].pid == pid)]
            if not items:
                return
        if not self.may_wait:
            native.mark_hub_thread(native.RECORD_FROM_SINK | (native.RECORD_ECHO if from_sink else 0))
        self._sink.emit([record for _, record in items])

    def flush(self) -> None:
        getattr(self._sink, "flush", super().flush)()

    def close(self) -> None:
        getattr(self._sink, "close", super().close)()


def outlet_for(sink: object) -> Outlet:
    if isinstance(sink, Outlet):
        return sink
    if isinstance(sink, ConsoleSink):
        return _Console(sink)
    if isinstance(sink, FileSink):
        return _Device(sink)
    if isinstance(sink, logging.Handler):
        raise BadType(f"{sink!r} is a logging handler, not a sink: add it to a logger, and use pb.LoggingSink()")
    if isinstance(sink, type) or not isinstance(sink, Sink):
        raise BadType(f"{sink!r} is not a sink: use pb.FileSink(path), or an object with emit(records)")
    return _Objects(sink)
