"""A run folder, read in whatever state it is. What cannot be read becomes a note, and the rest is still shown."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import Damaged
from pbbackend._runfolder.settings import ENGINE_KEY, TEST_KEY, by_dotted_key, read_config, read_identity
from pbbackend._runfolder.status import State, Status, read_status
from pbbackend._runfolder.summary import Summary, read_summary
from pbbackend.report._images import Gallery, read_gallery
from pbbackend.report._labels import LabelMix, read_label_mix
from pbbackend.report._problems import Problems, read_problems
from pbbackend.report._scalars import Scalars
from pbbackend.report._tables import History, Tasks, read_history, read_tasks
from pbbackend.report._traces import Trace
from pbbackend.report._words import ClientNames, cut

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
    summary: Summary | None
    scalars: dict[tuple[str, bool], Trace]  # By tag, and whether clients sent it.
    unread_scalars: set[tuple[str, bool]]
    seeds: tuple["Run", ...] = ()  # For a setting of a sweep: its runs. Its other fields are those of the first.

    @property
    def averaged(self) -> list["Run"]:
        """The runs that its lines are of: a setting's finished ones, or without any, those that have not failed."""
        finished = [run for run in self.seeds if run.state is State.FINISHED]
        return (finished or [run for run in self.seeds if run.state is not State.FAILED]) if self.seeds else [self]

    @property
    def client_names(self) -> ClientNames:
        return self.labels.client_names if self.labels else ClientNames()


def read_run(folder: Path, name: str, *, is_whole: bool = True) -> Run:
    """Without `is_whole`, its tasks and images are left out."""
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
    history = unless_unreadable(names.HISTORY, lambda: read_history(folder, notes))
    scalars = Scalars(history.curves if history else ())
    gallery = unless_unreadable(
        names.METRICS, lambda: read_gallery(folder / names.METRICS, notes, scalars.add, loads=is_whole)
    )
    has_ended = status.state in (State.FINISHED, State.STOPPED)  # Otherwise any summary is from before a resume.
    return Run(
        name=name,
        state=status.state,
        reason=_sentence(status),
        settings=_for_readers(identity) | by_dotted_key(config),
        problems=unless_unreadable(names.JSON_LOG, lambda: read_problems(folder / names.JSON_LOG, notes)) or Problems(),
        gallery=gallery or Gallery(),
        history=history,
        scalars=scalars.traces(),
        unread_scalars=scalars.left_out,
        summary=unless_unreadable(names.SUMMARY, lambda: read_summary(folder)) if has_ended else None,
        tasks=unless_unreadable(names.CLIENTS, lambda: read_tasks(folder, notes)) if is_whole else None,
        labels=unless_unreadable(names.LABELS, lambda: read_label_mix(folder)),
        notes=list(dict.fromkeys([*(f"Left out {error.path.name}, which is damaged." for error in damaged), *notes])),
    )


def _for_readers(identity: dict[str, Any]) -> dict[str, Any]:
    shown = {key: value for key, value in identity.items() if key != TEST_KEY}
    if shown:
        size = identity.get(ENGINE_KEY)
        how = "one by one" if size == 1 else f"in stacks of up to {size}"
        shown[ENGINE_KEY] = "reference" if size is None else f"fused, with clients {how}"
    return shown


def _sentence(status: Status) -> str:
    if status.state is State.FAILED:
        return cut(status.reason, _MAX_REASON_CHARACTERS)
    if status.state is State.RUNNING:
        return "It was still going when this page was made."
    if status.state is State.INTERRUPTED:
        return "It left no summary and no reason, as when a run is killed."
    return f"It {status.reason}."
