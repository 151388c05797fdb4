"""Tracking points on their way through the rings, in the layout of _core/log/point.h."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgpack

from pbbackend._core import native
from pbbackend._util.text import from_utf8
from pbbackend.errors import BadValue
from pbbackend.log import _wire
from pbbackend.log._logger import make_logger
from pbbackend.log._outlets import Forward, Outlet, Piece
from pbbackend.log._route import MAX_RECORD_BYTES, Route
from pbbackend.log._sinks import Companion, FileSink

__all__ = [
    "MAX_RECORD_BYTES",
    "SUFFIXES",
    "Companion",
    "PointFileSink",
    "are_taken",
    "attachment",
    "files_folder",
    "send",
]

SUFFIXES = ".png", ".npy", ".safetensors"

_has_told: set[str] = set()


class PointFileSink(FileSink):
    """A file that gets a line of JSON for each point, and no log records."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        if self._is_stream():
            raise BadValue(f"{self.path} is a pipe or a device, but metrics need a regular file")
        self._style = native.STYLE_METRICS

    def start_readers(self, path: Path, report: Callable[[str], None]) -> Companion | None:
        """The hub calls it once the file is open. `path` has no links in it, and `report` logs a warning."""
        return None

    def _start_companion(self, report: Callable[[str], None]) -> Companion | None:
        return self.start_readers(Path(self._settings().path), report)


def are_taken(route: Route) -> bool:
    """Whether the route leads to a hub that keeps points."""
    return (link := route.link()) is not None and link.control.manifest.takes_points


def files_folder(metrics: Path) -> Path:
    return metrics.with_name(f"{metrics.name.removesuffix('.jsonl')}.files")


def attachment(suffix: str, content: bytes) -> bytes:
    return bytes([SUFFIXES.index(suffix)]) + hashlib.blake2b(content, digest_size=16).digest() + content


def send(route: Route, fields: bytes, file: bytes = b"") -> None:
    """Takes msgpack and an `attachment`. Waits while the ring is full, whatever the hub's `when_full`."""
    link = route.link()
    if link is not None and not file:
        if link.point_site:
            if route.put_point(link, link.point_site, fields):
                return
        elif link.control.manifest.takes_points:  # A writer's first point wakes the hub, which frees older rings.
            link.point_site = _wire.describe(
                pid=link.pid, worker=link.worker, level=0, logger="", file="", line=0, function=""
            )
    _send_any(route, _entry(time.time_ns(), fields, file))


def _entry(time_ns: int, fields: bytes, file: bytes, flags: int = native.RECORD_POINT, worker: str = "") -> _wire.Entry:
    return _wire.Entry(
        time_ns=time_ns, level=0, logger="", file="", line=0, function="", message=file, fields=fields, flags=flags,
        worker=worker,
    )  # fmt: skip


def _send_any(route: Route, entry: _wire.Entry) -> None:
    link = route.link()
    if link is not None and not link.control.manifest.takes_points:
        _tell(route, link.control.name, "the hub has no MetricsSink, so metrics are discarded: add one to its sinks")
    elif not route.send(entry, may_drop=False):
        _tell(route, "", "there is no hub, so metrics are discarded: open pb.LogHub([MetricsSink(path)]) first")


def _tell(route: Route, hub: str, message: str) -> None:
    if hub not in _has_told:
        _has_told.add(hub)
        make_logger(route, "pbbackend").warning(message)


class Relay(Outlet):
    """Passes points on along the route of a Forward, which itself passes on the log."""

    style = native.STYLE_RELAY
    level = 0
    name = "the host's metrics"
    may_wait = True

    def __init__(self, forward: Forward) -> None:
        self._route = forward._route

    def pieces(self, batch: bytes, count: int) -> Iterator[Piece]:
        unpacker = msgpack.Unpacker(raw=True, max_buffer_size=0, read_size=1024, use_list=False)
        unpacker.feed(batch)
        for *_, worker, _, _, time_ns, flags, file, fields, _ in unpacker:
            entry = _entry(time_ns, fields, file, flags, from_utf8(worker))
            yield 1, partial(_send_any, self._route, entry)
