"""A run's folder: claiming it, checking that a resume continues the same run, and undoing a start that failed."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pbbackend._util.whole_files import write_whole
from pbbackend.config import Config
from pbbackend.errors import ConfigError, RunError

FORMAT = 1
LABELS = "labels.safetensors"

_NAMES = (
    "config.json",
    "run.log",
    "log.jsonl",
    "metrics.jsonl",
    "history.csv",
    "clients.csv",
    LABELS,
    "model.safetensors",
    "summary.json",
    "checkpoints",
)
# Changing these changes no weights. The data is compared by its content, so that it may move.
_FREE = (
    "runtime.stubs",
    "runtime.executor",
    "runtime.address",
    "runtime.wait_s",
    "runtime.files",
    "log.",
    "tracking.",
    "checkpoint.",
    "clients.min_reports",
    "clients.retries",
    "clients.timeout_s",
    "data.source",
)


def check_format(path: Path, found: object) -> None:
    if found != FORMAT:
        raise RunError(f"{path} has format {found!r}, but this pbbackend reads format {FORMAT}: upgrade it")


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_whole(path, json.dumps(values, indent=2).encode() + b"\n")


class RunFolder:
    def __init__(self, path: Path, *, resume: bool) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self._identity = self.checkpoints / "identity.json"
        self._resume = resume
        self._made_folders: list[Path] = []
        self._found: set[Path] | None = None  # What was there before, until the run has begun.

    def claim(self) -> None:
        held = [name for name in _NAMES if (self.path / name).exists()]
        if self._resume:
            if "checkpoints" not in held:
                raise RunError(f"{self.path} holds no run to resume: check the folder, or start the run anew")
            return
        try:
            if held:
                raise FileExistsError
            self._made_folders = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            found = set(self.path.iterdir())
            self.checkpoints.mkdir()  # Of two runs that start at once, only one gets past this.
        except OSError as error:
            if isinstance(error, FileExistsError) and self.path.is_dir():
                raise RunError(f"{self.path} already holds a run: choose another folder, or resume that run") from None
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise RunError(f"cannot make the folder {self.path}: {reason}") from None
        self._found = found

    def begin(self, config: Config, others: Mapping[str, Any]) -> None:
        """`others` describes what decides the result beside the config: the data, and what Python passed."""
        now = json.loads(json.dumps(dict(_flatten(config.to_dict())) | dict(others)))
        if self._resume and self._identity.exists():
            self._check_same(now)
        write_json(self.path / "config.json", config.to_dict())
        write_json(self._identity, {"format": FORMAT, "settings": now})
        self._found = None

    def remove_results(self) -> None:
        """Once a resume is sure to go ahead. Saves that a kill cut short go too."""
        cut_short = [*self.checkpoints.glob(".*.partial"), *self.checkpoints.glob(".tmp*")]
        for path in self.path / "summary.json", self.path / "model.safetensors", *cut_short:
            path.unlink(missing_ok=True)

    def _check_same(self, now: Mapping[str, Any]) -> None:
        try:
            identity = json.loads(self._identity.read_bytes())
            check_format(self._identity, identity["format"])
            before = dict(identity["settings"])
        except (ValueError, LookupError, TypeError) as error:
            raise RunError(f"{self._identity} is damaged: {error}") from None
        before = dict(_flatten(Config().to_dict())) | before  # A key that is newer than the run had its default.
        for key in before | dict(now):
            old: Any = before.get(key)
            new: Any = now.get(key)
            if old != new and not key.startswith(_FREE) and not (key == "train.rounds" and new > old):
                raise ConfigError(
                    f"cannot resume {self.path}: {key} was {json.dumps(old)}, and is now {json.dumps(new)}"
                )

    def undo(self) -> None:
        """Removes what a run made if it never began."""
        if self._found is None:
            return
        ours = {*_NAMES, "tensorboard", "wandb"}
        for path in set(self.path.iterdir()) - self._found:
            if path.name in ours or path.name.startswith(("metrics.", ".metrics.")):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        with contextlib.suppress(OSError):
            for folder in self._made_folders:
                folder.rmdir()
