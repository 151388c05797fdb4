"""A run's hold on its folder: claiming it, marking how far the run has got, and undoing a start that failed."""

import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pbbackend._runfolder import names
from pbbackend._runfolder.settings import write_config, write_identity
from pbbackend._runfolder.status import State, Status, status_of, write_status
from pbbackend._runfolder.summary import Summary, write_summary
from pbbackend.errors import RunError


class RunFolder:
    """A run calls `claim`, `write_settings`, `mark_running`, and then `mark_ended` or `mark_failed`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.has_settings = False  # From then on the folder is kept, whatever happens.
        self._is_running = False
        self._made_folders: list[Path] = []
        self._found: set[Path] | None = None  # What a new run's folder held before the claim.

    def claim(self, *, resume: bool) -> None:
        present = names.names_present(self.path)
        if resume:
            if names.CHECKPOINTS not in present:
                raise RunError(f"{self.path} holds no run to resume: check the folder, or start the run anew")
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
        self.has_settings = True

    def mark_running(self) -> None:
        """Removes earlier results and half-written checkpoints. Call it once a resume can no longer be refused."""
        write_status(self.path, Status(State.RUNNING))
        self._is_running = True
        checkpoints = self.path / names.CHECKPOINTS
        half_written = [*checkpoints.glob(".*.partial"), *checkpoints.glob(".tmp*")]
        for path in self.path / names.SUMMARY, self.path / names.MODEL, *half_written:
            path.unlink(missing_ok=True)

    def mark_ended(self, summary: Summary) -> None:
        write_summary(self.path, summary)
        self._is_running = False
        write_status(self.path, status_of(summary))

    def mark_failed(self, reason: str) -> None:
        if self._is_running:
            with contextlib.suppress(OSError):  # The failure may be a full disk, and the caller must hear of that.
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
