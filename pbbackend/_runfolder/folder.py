"""Claims a run's folder, records the run's state in it, and undoes a start that failed."""

import contextlib
import itertools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import writing
from pbbackend._runfolder.settings import write_config, write_identity
from pbbackend._runfolder.status import State, Status, status_of, write_status
from pbbackend._runfolder.summary import Summary, read_summary, write_summary
from pbbackend._util.whole_files import sync
from pbbackend.errors import RunError


class RunFolder:
    """A run calls `claim`, `write_settings`, `mark_running`, and then `mark_ended` or `mark_failed`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.has_settings = False  # From then on the folder is kept, whatever happens.
        self.is_running = False
        self.is_resumed = False
        self._made_folders: list[Path] = []
        self._found: set[Path] | None = None  # What a new run's folder held before the claim.

    def claim(self, *, resume: bool) -> None:
        """With `resume`, a folder that holds nothing of a run is claimed for a new one."""
        present = names.names_present(self.path)
        if resume and present:
            if names.CHECKPOINTS not in present:
                raise RunError(
                    f"{self.path} holds no run to resume, since it has no {names.CHECKPOINTS} folder: "
                    "check the path, or start the run anew"
                )
            self.is_resumed = True
            return
        try:
            if present:
                raise FileExistsError
            self._made_folders = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            found = set(self.path.iterdir())
            (self.path / names.CHECKPOINTS).mkdir()  # Of two runs that start at once, only one gets past this.
        except OSError as error:
            if isinstance(error, FileExistsError) and self.path.is_dir():
                raise RunError(f"{self.path} already holds a run: choose another folder, or resume that run") from None
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise RunError(f"cannot make the folder {self.path}: {reason}") from None
        self._found = found

    def write_settings(self, sections: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        write_config(self.path, sections)
        write_identity(self.path, identity)
        for made in self._made_folders:
            sync(made.parent)
        self.has_settings = True

    def mark_running(self) -> None:
        """Call it once a resume can no longer be refused. An earlier model and its summary stay until replaced."""
        write_status(self.path, Status(State.RUNNING))
        self.is_running = True
        checkpoints = self.path / names.CHECKPOINTS
        for half_written in *checkpoints.glob(".*.partial"), *checkpoints.glob(".tmp*"):
            half_written.unlink(missing_ok=True)

    def keep_later_model(self, rounds: int, *, finished: bool) -> Path | None:
        """Before the model is replaced by one of `rounds` rounds: keeps the old one too, if it had trained longer.

        That happens when a resume has had to fall back and is then stopped. Returns where the old one is.
        """
        try:
            is_later = read_summary(self.path).rounds > rounds
        except (OSError, RunError, TypeError):
            is_later = not finished
        if not is_later or not (self.path / names.MODEL).exists():
            return None
        places = (self.path / names.SAVED_MODELS / f"before-resume-{n}.safetensors" for n in itertools.count(1))
        kept = next(path for path in places if not path.exists())
        with writing(kept):
            kept.parent.mkdir(exist_ok=True)
            (self.path / names.MODEL).replace(kept)
            if (self.path / names.LOCAL_MODELS).exists():
                (self.path / names.LOCAL_MODELS).replace(kept.with_suffix(f".{names.LOCAL_MODELS}"))
            sync(kept.parent)
        return kept

    def mark_ended(self, summary: Summary) -> None:
        write_summary(self.path, summary)
        self.is_running = False
        write_status(self.path, status_of(summary))

    def mark_failed(self, reason: str) -> None:
        if self.is_running:
            with contextlib.suppress(RunError):  # The failure may be a full disk, and the caller must hear of that.
                write_status(self.path, Status(State.FAILED, reason))

    def remove_if_unused(self) -> None:
        """Removes what a new run made, if it ended before it wrote its settings."""
        if self._found is None or self.has_settings:
            return
        ours = {*names.WRITTEN_BY_EVERY_RUN, names.TENSORBOARD, names.WANDB}
        metrics = names.METRICS.removesuffix("jsonl")  # The trackers' cursors and the images are named after it.
        for path in set(self.path.iterdir()) - self._found:
            if path.name in ours or path.name.startswith((metrics, f".{metrics}")):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        with contextlib.suppress(OSError):
            for folder in self._made_folders:
                folder.rmdir()
