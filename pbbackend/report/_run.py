"""A run folder, read in whatever state it is. What cannot be read becomes a note, and the rest is still shown."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from pbbackend._util.text import one_line
from pbbackend.errors import DataError
from pbbackend.federation import _folder
from pbbackend.log.reader import is_being_written
from pbbackend.report._images import Gallery, read_gallery
from pbbackend.report._labels import LabelMix, read_label_mix
from pbbackend.report._problems import Problems, read_problems
from pbbackend.report._tables import History, Tasks, read_history, read_tasks

_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    state: str  # finished, stopped, running, failed or interrupted
    reason: str
    settings: dict[str, Any]  # By dotted key.
    history: History | None
    tasks: Tasks | None
    labels: LabelMix | None
    gallery: Gallery
    problems: Problems
    notes: list[str]


def is_run(folder: Path) -> bool:
    """Other programs' folders often have a config.json and checkpoints, or a log.jsonl and nothing else of ours."""
    held = {name for name in _folder._NAMES if os.path.exists(folder / name)}
    return len(held) > 1 and bool(held & {"log.jsonl", "history.csv", "clients.csv"})


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Raises DataError for a folder that holds no run, and DataError or RunError for a newer format."""
    distinct: dict[str, Path] = {}
    for folder in folders:
        try:
            children = list(folder.iterdir())
        except OSError as error:
            raise DataError(f"cannot read the run folder {folder}: {error.strerror}") from None
        if not is_run(folder):
            advice = f"the runs in it are {folder / '*'}" if any(map(is_run, children)) else "give the --out of a run"
            raise DataError(f"{folder} holds no run: {advice}")
        distinct.setdefault(os.path.realpath(folder), Path(os.path.abspath(folder)))
    paths = list(distinct.values())
    return [_read(path, _name(path, paths)) for path in paths]


def _name(path: Path, among: Sequence[Path]) -> str:
    """The shortest end of the path that no other has."""
    depth = 1
    while any(other != path and other.parts[-depth:] == path.parts[-depth:] for other in among):
        depth += 1
    return one_line(str(Path(*path.parts[-depth:])))


def _read(folder: Path, name: str) -> Run:
    notes: list[str] = []

    def part(file: str, read: Callable[[Path, list[str]], _T]) -> _T | None:
        try:
            return read(folder / file, notes)
        except FileNotFoundError:
            return None
        except OSError as error:
            notes.append(f"Left out {file}, which cannot be read: {error.strerror or error}.")
            return None

    is_live = is_being_written(folder / "log.jsonl")  # First: a run that ends meanwhile then has its summary.
    summary = part("summary.json", _read_json)
    # The identity adds the data's checksum, and the parts that were passed in Python.
    identity = part("checkpoints/identity.json", _read_json) or {}
    config = part("config.json", _read_json) or {}
    settings = dict(_folder._flatten(config))
    if isinstance(identity.get("settings"), dict):
        settings = identity["settings"] | settings
    problems = part("log.jsonl", read_problems) or Problems()
    gallery, last_round_at = part("metrics.jsonl", read_gallery) or (Gallery(), 0.0)
    state, reason = _state(summary, problems, is_live=is_live, last_round_at=last_round_at)
    return Run(
        name=name,
        state=state,
        reason=reason,
        settings=settings,
        history=part("history.csv", read_history),
        tasks=part("clients.csv", read_tasks),
        labels=part(_folder.LABELS, read_label_mix),
        gallery=gallery,
        problems=problems,
        notes=notes,
    )


def _read_json(path: Path, notes: list[str]) -> dict[str, Any] | None:
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        notes.append(f"Left out {path.name}, which is damaged.")
        return None
    _folder.check_format(path, values.get("format", _folder.FORMAT))
    return values


def _state(
    summary: dict[str, Any] | None, problems: Problems, *, is_live: bool, last_round_at: float
) -> tuple[str, str]:
    if summary is not None:
        return "finished" if summary.get("finished") else "stopped", f"It {summary.get('reason', 'ended')}."
    if is_live:
        return "running", "It was still going when this page was made."
    # A log that is kept at WARNING does not tell of a resume, but later rounds do.
    if problems.failure is not None and problems.failed_at >= f"{datetime.fromtimestamp(last_round_at, UTC):%FT%T.%f}":
        return "failed", problems.failure
    return "interrupted", "It left no summary and no reason, as when a run is killed."
