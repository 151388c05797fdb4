"""A run folder, read in whatever state it is. What cannot be read becomes a note, and the rest is still shown."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import Damaged
from pbbackend._runfolder.names import is_run
from pbbackend._runfolder.settings import by_dotted_key, read_config, read_identity
from pbbackend._runfolder.status import State, Status, read_status
from pbbackend._util.text import one_line
from pbbackend.errors import DataError
from pbbackend.report._images import Gallery, read_gallery
from pbbackend.report._labels import LabelMix, read_label_mix
from pbbackend.report._problems import Problems, read_problems
from pbbackend.report._tables import History, Tasks, read_history, read_tasks
from pbbackend.report._words import cut

_MAX_REASON_CHARACTERS = 4000

_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    state: State
    reason: str
    settings: dict[str, Any]  # By dotted key.
    history: History | None
    tasks: Tasks | None
    labels: LabelMix | None
    gallery: Gallery
    problems: Problems
    notes: list[str]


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
    damaged: list[Damaged] = []

    def unless_unreadable(file: str, read: Callable[[], _T]) -> _T | None:
        try:
            return read()
        except FileNotFoundError:
            pass
        except OSError as error:
            file = Path(error.filename).name if error.filename else file
            notes.append(f"Left out {file}, which cannot be read: {error.strerror or error}.")
        except Damaged as error:
            damaged.append(error)
        return None

    status = unless_unreadable(names.STATUS, lambda: read_status(folder, damaged)) or Status(State.INTERRUPTED)
    # The identity adds the data's checksum, and what was passed in Python.
    identity = unless_unreadable(names.IDENTITY, lambda: read_identity(folder)) or {}
    config = unless_unreadable(names.CONFIG, lambda: read_config(folder)) or {}
    return Run(
        name=name,
        state=status.state,
        reason=_sentence(status),
        settings=identity | by_dotted_key(config),
        problems=unless_unreadable(names.JSON_LOG, lambda: read_problems(folder / names.JSON_LOG, notes)) or Problems(),
        gallery=unless_unreadable(names.METRICS, lambda: read_gallery(folder / names.METRICS, notes)) or Gallery(),
        history=unless_unreadable(names.HISTORY, lambda: read_history(folder, notes)),
        tasks=unless_unreadable(names.CLIENTS, lambda: read_tasks(folder, notes)),
        labels=unless_unreadable(names.LABELS, lambda: read_label_mix(folder)),
        notes=[*(f"Left out {error.path.name}, which is damaged." for error in damaged), *notes],
    )


def _sentence(status: Status) -> str:
    if status.state is State.FAILED:
        return cut(status.reason, _MAX_REASON_CHARACTERS)
    if status.state is State.RUNNING:
        return "It was still going when this page was made."
    if status.state is State.INTERRUPTED:
        return "It left no summary and no reason, as when a run is killed."
    return f"It {status.reason}."
