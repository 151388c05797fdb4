"""One line of metrics.jsonl. docs/tracking.md describes the format."""

import enum
import json
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from pbbackend.errors import DataError
from pbbackend.tracking import _checks

FORMAT = 1
SERVER = "server"
# Only TensorBoard shows these. `_plugins` describes their files.
PLUGIN_TYPES = frozenset({"audio", "embedding", "graph", "hparams", "layout", "mesh", "pr_curve", "video"})
SUFFIXES = {"image": ".png", "tensor": ".npy"} | dict.fromkeys(["model", *PLUGIN_TYPES], ".safetensors")
STEPLESS = frozenset({"parameter", "tag"})
TYPES = frozenset({"scalar", "text", "histogram", *STEPLESS, *SUFFIXES})

_FILE = re.compile(r"[^/\0]*\.files/[0-9a-f]{32}\.[a-z]+")  # So that a line cannot name any other file.


class RunState(enum.StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"
    KILLED = "killed"


END_STATES = RunState.FINISHED, RunState.STOPPED, RunState.FAILED  # Those that an end line can hold.


@dataclass(frozen=True, slots=True, kw_only=True)
class Point:
    """One value of one series. `time` is in seconds since 1970.

    `value` is a float for a scalar, a Path for a type that is kept as a file, and JSON data for the other types.
    """

    time: float
    tag: str
    type: str
    value: Any
    step: int | None
    worker: str = ""
    client: int | None = None
    round: int | None = None

    @property
    def site(self) -> str:
        """Either "server", or like "client-3"."""
        return SERVER if self.client is None else f"client-{self.client}"


class Line(NamedTuple):
    type: str
    round: int | None
    task: int | None
    attempt: int | None
    point: Point | None  # None for a settle, resume or end line, and for a type that a later version added.
    state: RunState | None  # Of the run from this line on, if the line changes it.
    log_dir: str | None  # Of the TBWriter, if it was given one.


def parse(text: bytes, path: Path) -> Line | None:
    """None if the line is damaged. Raises DataError for a format that this version does not know."""
    try:
        keys = json.loads(text)
        if (found := keys["format"]) > FORMAT:
            raise DataError(f"{path} has format {found}, and this pbbackend reads format {FORMAT}: upgrade it")
        kind, round = keys["type"], _integer(keys, "round")
        point = _point(keys, kind, round, path) if kind in TYPES else None
        state = RunState(keys["state"]) if kind == "end" else RunState.RUNNING if kind == "resume" else None
        log_dir = _checks.text(keys["log_dir"]) if "log_dir" in keys else None
        return Line(kind, round, _integer(keys, "task"), _integer(keys, "attempt"), point, state, log_dir)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        return None


def _integer(keys: dict[str, Any], name: str) -> int | None:
    value = keys.get(name)
    if value is None or (type(value) is int and abs(value) <= _checks.MAX_STEP):
        return value
    raise TypeError(name)


def _point(keys: dict[str, Any], kind: str, round: int | None, path: Path) -> Point:
    tag = _checks.tag(keys["tag"])
    time = _checks.walltime(tag, keys.get("walltime"))
    return Point(
        time=datetime.fromisoformat(keys["time"]).timestamp() if time is None else time,
        tag=tag,
        type=kind,
        value=_value(keys, kind, path),
        step=None if kind in STEPLESS else _checks.step(tag, keys.get("step")),
        worker=keys["worker"],
        client=_integer(keys, "client"),
        round=round,
    )


def _value(keys: dict[str, Any], kind: str, path: Path) -> object:
    if kind == "scalar":
        return float(keys["value"])
    if kind in SUFFIXES:
        if not _FILE.fullmatch(keys["file"]):
            raise ValueError("file")
        return path.parent / str(keys["file"])
    data = keys["data"]
    if kind == "histogram":
        if len(data["edges"]) != len(data["counts"]) + 1:
            raise ValueError("edges")
        floats = {name: float(data[name]) for name in ("min", "max", "sum", "sum_squares")}
        return data | floats | {"edges": list(map(float, data["edges"])), "counts": list(map(int, data["counts"]))}
    return _checks.text(data) if kind == "text" else data
