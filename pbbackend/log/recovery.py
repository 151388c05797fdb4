"""Saving the records of a hub that died, and clearing what dead processes left in /dev/shm."""

import contextlib
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from pbbackend._core import native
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
    files: tuple[str, ...] = ()
    printed: bool = False  # Whether records went to a standard stream, in place of sinks that are not files.
    problem: str | None = None  # Then the segments are still there.


def recover_files(paths: set[str]) -> None:
    """For a new hub: finishes the work of every dead hub that wrote one of these files.

    What only their other sinks were to get goes to standard error, since standard output is the program's own.
    """
    if not paths:
        return
    for control in _control.readable_hubs():
        with contextlib.closing(control.claim):
            shares_a_file = any(file.path in paths for file in control.manifest.files)
            if shares_a_file and _take_over(control) and (problem := _replay(control, sys.stderr).problem):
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
                return _replay(control, sys.stdout)
        shm.unlink(name)
        return Outcome(name)


def _replay(control: _control.Control, stream: TextIO) -> Outcome:
    """Carries on from the dead hub's last commit. If this process is killed too, the next does the same."""
    control.native.close()
    kept = [settings for settings in control.manifest.files if Path(settings.path).parent.is_dir()]
    shown = control.manifest.journal if kept else _control.Filter()
    if shown is None or len(kept) == native.MAX_FILES:
        return _replay_into(control, kept)
    try:
        path, queued = _save_journal(control)
    except OSError as error:
        if kept:  # A machine with no temporary folder must still be able to start its hub.
            return _replay_into(control, kept)
        return Outcome(control.name, problem=f"cannot make a temporary file: {error}")
    outcome = _replay_into(control, [*kept, _control.FileSettings(filter=shown, line_format=_styles.TEXT, path=path)])
    outcome = replace(outcome, records=outcome.records + queued)
    if not _print_and_remove(Path(path), stream):
        return outcome
    return replace(outcome, files=outcome.files[:-1], printed=True)


def _replay_into(control: _control.Control, kept: list[_control.FileSettings]) -> Outcome:
    try:
        with contextlib.ExitStack() as undo:
            undo.callback(control.claim.close)
            may_share = control.has_partner()
            files = [undo.enter_context(contextlib.closing(LogFile(each, may_share=may_share))) for each in kept]
            drain_thread = DrainThread(control, files, [], stall_s=math.inf, must_write=True)
            undo.pop_all()
    except (BadValue, HubError, OSError) as error:
        return Outcome(control.name, problem=str(error))
    drain_thread.finish(Deadline(None))
    paths = tuple(settings.path for settings in kept)
    return Outcome(control.name, drain_thread.drain.counts()[0], paths, problem=drain_thread.failure)


def _save_journal(control: _control.Control) -> tuple[str, int]:
    """Moves the journal into a temporary file. Returns its path, and how many records it has."""
    _, end_pos = control.native.journal_span()
    lines = control.read_journal()
    with tempfile.NamedTemporaryFile(prefix=f"{control.name}-", suffix=".log", delete=False) as file:
        file.write(lines)
    control.native.release_journal(end_pos)
    return file.name, lines.count(b"\n") - lines.count(b"\n    ")


def _print_and_remove(path: Path, stream: TextIO) -> bool:
    """The file stays if the stream breaks, as under `| head`."""
    try:
        with path.open(encoding="utf-8", errors="replace") as lines:  # A journal that overflowed starts anywhere.
            while text := lines.read(1 << 16):
                console.write(stream, text)
    except OSError:
        return False
    path.unlink()
    return True
