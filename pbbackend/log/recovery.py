"""Saving the records of a hub that died, and clearing what dead processes left in /dev/shm."""

import contextlib
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pbbackend._util import console
from pbbackend._util.deadline import Deadline
from pbbackend.errors import BadValue, HubError, IpcError
from pbbackend.ipc import shm
from pbbackend.log import _control, _styles
from pbbackend.log._control import is_hub_name, remove_segments
from pbbackend.log._drain_thread import DrainThread
from pbbackend.log._files import LogFile

__all__ = ["Outcome", "is_hub_name", "recover_all", "recover_files", "remove_segments"]

_TAKE_OVER_S = 10.0


@dataclass(frozen=True)
class Outcome:
    name: str
    records: int = 0
    files: tuple[str, ...] = ()  # Empty if the records went to standard output.
    problem: str | None = None  # Then the segments are still there.


def recover_files(paths: set[str]) -> None:
    """For a new hub: finishes the work of every dead hub that wrote one of these files."""
    if not paths:
        return
    for control in _control.readable_hubs():
        with contextlib.closing(control.claim):
            shares_a_file = any(file.path in paths for file in control.manifest.files)
            if shares_a_file and _take_over(control) and (problem := _replay(control).problem):
                raise HubError(f"a hub that died left records for the same file, and they cannot be saved: {problem}")
    for hub in filter(is_hub_name, _owners()):
        if not _control.exists(hub):
            remove_segments(hub)


def _take_over(control: _control.Control) -> bool:
    """Whether the hub is dead and now ours. Waits for one that is closing, or that another process is recovering."""
    deadline = Deadline(_TAKE_OVER_S)
    while not control.claim.take(shm.OWNER_BYTE):
        if not control.native.is_closed() or deadline.passed:
            return False
        time.sleep(0.01)
    return _control.exists(control.name)


def _owners() -> list[str]:
    return sorted({name.partition(".")[0] for name in shm.names()})


def recover_all() -> Iterator[Outcome]:
    """Recovers or removes each of this user's segments that has no living owner."""
    for name in _owners():
        try:
            outcome = _recover(name)
        except IpcError as error:
            outcome = Outcome(name, problem=str(error))
        if outcome is not None:
            yield outcome


def _recover(name: str) -> Outcome | None:
    try:
        claim = shm.claim(name)
    except shm.NoSuchSegment:  # Only rings are left: made just as their hub closed, or it was killed then.
        remove_segments(name)
        return None
    with contextlib.closing(claim):
        if not claim.take(shm.OWNER_BYTE):
            return None
        if is_hub_name(name):
            try:
                control = _control.Control.open(name)
            except shm.NoSuchSegment:
                return None
            except IpcError as error:
                if isinstance(error, shm.OtherLayout) or any(each.startswith(f"{name}.") for each in shm.names()):
                    raise
            else:
                control.claim = claim
                return _replay(control)
        shm.unlink(name)
        return Outcome(name)


def _replay(control: _control.Control) -> Outcome:
    """Carries on from the dead hub's last commit. If this process is killed too, the next does the same."""
    control.native.close()
    kept = [settings for settings in control.manifest.files if Path(settings.path).parent.is_dir()]
    return _replay_into(control, kept) if kept else _replay_to_stdout(control)


def _replay_into(control: _control.Control, kept: list[_control.FileSettings]) -> Outcome:
    try:
        with contextlib.ExitStack() as undo:
            undo.callback(control.claim.close)
            files = [undo.enter_context(contextlib.closing(LogFile(settings))) for settings in kept]
            for number in range(len(control.manifest.files)):
                if (write := control.native.unfinished_write(number)) is not None:
                    for file in files:
                        file.undo_write(*write)
            drain_thread = DrainThread(control, files, [], stall_s=math.inf, must_write=True)
            undo.pop_all()
    except (BadValue, HubError, OSError) as error:
        return Outcome(control.name, problem=str(error))
    drain_thread.finish(Deadline(None))
    return Outcome(
        control.name, drain_thread.drain.counts()[0], tuple(settings.path for settings in kept), drain_thread.failure
    )


def _replay_to_stdout(control: _control.Control) -> Outcome:
    """Writes the records to a temporary file first, which stays if the output breaks, as under `| head`."""
    try:
        with tempfile.NamedTemporaryFile(prefix=f"{control.name}-", suffix=".log", delete=False) as made:
            path = Path(made.name)
    except OSError as error:
        return Outcome(control.name, problem=f"cannot make a temporary file: {error}")
    settings = _control.FileSettings(filter=_control.Filter(), line_format=_styles.TEXT, path=str(path))
    outcome = _replay_into(control, [settings])
    try:
        with path.open(encoding="utf-8") as lines:
            while text := lines.read(1 << 16):
                console.write(sys.stdout, text)
    except OSError:
        return outcome
    path.unlink()
    return replace(outcome, files=())
