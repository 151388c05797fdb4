"""Tracking points: sending them to a hub, and the sink that writes them to a file."""

import hashlib
import os
import time
from functools import partial
from pathlib import Path

from pbbackend._core import native
from pbbackend._util.deadline import Deadline
from pbbackend.errors import BadValue
from pbbackend.log._control import POINTS, FileSettings, Filter
from pbbackend.log._line_format import Has, json_string, line_format, literal, only_with, timestamp, value
from pbbackend.log._logger import make_logger
from pbbackend.log._outputs import FileFollowers, Outputs, Warn
from pbbackend.log._raw_record import RawRecord
from pbbackend.log._route import MAX_RECORD_BYTES, NAME_WAIT_S, Route
from pbbackend.log._sinks import FileSink

__all__ = [
    "MAX_RECORD_BYTES",
    "FileFollowers",
    "PointFileSink",
    "are_taken",
    "attachment",
    "files_folder",
    "send",
]


_warned_hubs: set[str] = set()


def metrics_format(folder_name: str) -> bytes:
    """A point's fields are its line's own keys. One whose fields cannot be read keeps only its time and worker."""
    file = ',"file":"', literal(os.fsencode(folder_name), "json"), "/", value("point_file"), '"'
    return line_format(
        *('{"format":1,"time":"', timestamp(utc=True), '"'),
        *(',"worker":', json_string("worker")),
        value("fields_members"),
        only_with(Has.FILE, *file),
        "}\n",
    )


class PointFileSink(FileSink):
    """A file that gets a line of JSON for each point, and no log records."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        if self._is_stream():
            raise BadValue(f"{self.path} is a pipe or a device, but metrics need a regular file")

    def start_readers(self, path: Path, report: Warn) -> FileFollowers | None:
        """The hub calls it once the file is open. `path` has no links in it, and `report` logs a warning."""
        return None

    def _add_to(self, outputs: Outputs) -> None:
        path = Path(os.path.realpath(self.path))
        folder = files_folder(path)
        outputs.files.append(
            FileSettings(
                filter=Filter(POINTS),
                line_format=metrics_format(folder.name),
                path=str(path),
                points_folder=str(folder),
            )
        )
        outputs.follower_starts.append(partial(self.start_readers, path))


def are_taken(route: Route) -> bool:
    """Whether the route leads to a hub that keeps points."""
    return (connection := route.connection()) is not None and connection.control.manifest.takes_points


def files_folder(metrics: Path) -> Path:
    return metrics.with_name(f"{metrics.name.removesuffix('.jsonl')}.files")


def attachment(suffix: str, content: bytes) -> bytes:
    """A .png, .npy or .safetensors file for a point to carry. The hub saves it under its content's digest."""
    return native.encode_point_file(suffix, hashlib.blake2b(content, digest_size=native.DIGEST_BYTES).digest(), content)


def send(route: Route, fields: bytes, file: bytes = b"") -> None:
    """Takes msgpack and an `attachment`. Waits while the ring is full, whatever the hub's `when_full`."""
    connection = route.connection()
    is_common = connection is not None and not file and connection.control.manifest.takes_points
    if not (is_common and route.emit_point(connection, fields)):
        send_raw(route, RawRecord(kind=native.KIND_POINT, time_ns=time.time_ns(), message=file, fields=fields))


def send_raw(route: Route, point: RawRecord) -> None:
    """Sends a point of any size. Warns once if there is no hub, or one that keeps no points.

    A log record can go to standard error, but a point has nowhere else to go. So the first one of each outage waits.
    """

    def is_settled(pause_s: float) -> bool:
        connection = route.connection()
        if connection is not None and not connection.control.manifest.takes_points:
            advice = "the hub has no MetricsSink, so metrics are discarded: add one to its sinks"
            _warn_once(route, connection.control.name, advice)
        elif route.send(point, may_drop=False):  # Only this finds out that a connection has broken.
            pass
        elif route.outage is None:
            advice = "there is no hub, so metrics are discarded: open pb.LogHub([MetricsSink(path)]) first"
            _warn_once(route, "", advice)
        elif not route.has_waited_in_vain:
            time.sleep(pause_s)
            return False
        return True

    if not is_settled(0) and not Deadline(NAME_WAIT_S).wait(is_settled) and (outage := route.outage) is not None:
        route.has_waited_in_vain = True
        make_logger(route, "pbbackend").warning(
            "metrics are discarded while their hub cannot be reached: %s", outage.cause
        )


def _warn_once(route: Route, hub: str, message: str) -> None:
    if hub not in _warned_hubs:
        _warned_hubs.add(hub)
        make_logger(route, "pbbackend").warning(message)
