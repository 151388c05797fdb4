"""Finding the models in a folder. A name from a request is looked up among the folders found, and never made a path."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pbbackend.errors import ConfigError, Error
from pbbackend.serving._control import Control
from pbbackend.serving._run import is_run, run_source
from pbbackend.serving._source import Source
from pbbackend.serving.triton.config import choose_versions, instance_args, read_config

_VERSION = re.compile(r"0|[1-9][0-9]*")
_IMPORTS_TORCH = re.compile(rb"^[ \t]*(import|from)[ \t]+torch\b", re.MULTILINE)


def find_folders(repositories: Iterable[Path]) -> dict[str, Path]:
    """By the models' names."""
    found: dict[str, Path] = {}
    for path in repositories:
        try:
            folders = [path] if is_run(path) else sorted(filter(_may_be_model, path.iterdir()))
            if (path / "config.pbtxt").exists():
                raise ConfigError(f"{path} is one model: serve the folder that holds it, {path.parent}")
        except OSError as error:
            raise ConfigError(f"the model repository {path} cannot be read: {error.strerror}") from None
        for folder in folders:
            if found.setdefault(folder.name, folder) != folder:
                raise ConfigError(f"model {folder.name!r} is in both {found[folder.name].parent} and {folder.parent}")
    return found


def read_sources(folder: Path, control: Control) -> list[Source]:
    """The versions to serve, in rising order. Raises ConfigError."""
    try:
        return [run_source(folder)] if is_run(folder) else list(_triton_sources(folder, control))
    except (Error, OSError) as error:
        raise ConfigError(f"model {folder.name!r} cannot be served: {error}") from None


def stamp(folder: Path) -> set[tuple[str, int, int]]:
    """A value that changes when any file of the model does. It also removes bytecode that is out of date."""
    found, seen = set(), set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        folders[:] = [name for name in folders if is_new and name != "__pycache__"]
        found.add((parent, 0, 0))
        for path in (os.path.join(parent, name) for name in files):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                found.add((path, status.st_size, status.st_ctime_ns))
                # Python compares whole seconds and sizes, so it would miss a small edit that came soon after a load.
                cached = importlib.util.cache_from_source(path)
                if path.endswith(".py") and os.stat(cached).st_mtime_ns <= status.st_ctime_ns:
                    os.remove(cached)
    return found


def _may_be_model(path: Path) -> bool:
    return path.is_dir() and not path.name.startswith((".", "__")) and path.name != "lost+found"


def _triton_sources(folder: Path, control: Control) -> Iterator[Source]:
    config = read_config(folder, control.config_name)
    present = [int(path.name) for path in folder.iterdir() if path.is_dir() and _VERSION.fullmatch(path.name)]
    if "ensemble_scheduling" in config:  # Its version's folder is empty, so git and most archives leave it out.
        for version in choose_versions(config, present or [1]):
            yield Source(folder.name, str(version), folder, config, instance_args=[], needs_torch=False)
        return
    for version in choose_versions(config, present):
        file = folder / str(version) / config["default_model_filename"]
        if not file.is_file():
            raise ConfigError(f"there is no file {file}")
        yield Source(
            name=folder.name,
            version=str(version),
            folder=folder,
            config=config,
            instance_args=instance_args(config),
            needs_torch=_IMPORTS_TORCH.search(file.read_bytes()) is not None,
            auto_complete=control.auto_complete,
        )
