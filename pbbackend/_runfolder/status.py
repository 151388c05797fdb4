"""status.json: whether a run is going, and how it ended."""

import contextlib
import enum
from pathlib import Path
from typing import NamedTuple

from pbbackend._runfolder import names
from pbbackend._runfolder._logged_failure import logged_failure
from pbbackend._runfolder.formats import FORMAT, Damaged, parsing, read_json, write_json
from pbbackend._runfolder.summary import Summary, read_summary
from pbbackend._util.addresses import hide_in_text
from pbbackend.log.reader import is_being_written


class State(enum.StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"
    INTERRUPTED = "interrupted"  # Never stored: the file says "running", but no process has the folder's log.


class Status(NamedTuple):
    state: State
    reason: str = ""


def status_of(summary: Summary) -> Status:
    return Status(State.FINISHED if summary.finished else State.STOPPED, summary.reason)


def write_status(folder: Path, status: Status) -> None:
    write_json(folder / names.STATUS, {"format": FORMAT, "state": status.state, "reason": hide_in_text(status.reason)})


def read_status(folder: Path, damaged: list[Damaged]) -> Status:
    """A damaged file is added to `damaged`, and the status is worked out without it."""
    is_live = is_being_written(folder / names.JSON_LOG)  # First: a run that ends meanwhile has then stored its end.
    found = []
    for read in _stored, _from_summary:  # A folder of format 1 has only the summary.
        try:
            with contextlib.suppress(FileNotFoundError):
                found.append(read(folder))
        except Damaged as error:
            damaged.append(error)
    if not found and not is_live and (failure := logged_failure(folder)) is not None:
        return Status(State.FAILED, failure)
    status = found[0] if found else Status(State.RUNNING)
    return Status(State.INTERRUPTED) if status.state is State.RUNNING and not is_live else status


def _from_summary(folder: Path) -> Status:
    return status_of(read_summary(folder))


def _stored(folder: Path) -> Status:
    values = read_json(folder / names.STATUS)
    with parsing(folder / names.STATUS):
        return Status(State(values["state"]), str(values["reason"]))
