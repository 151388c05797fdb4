"""Finding the models in a folder. This is the only place that turns names into paths, and no request reaches it."""

import re
from collections.abc import Iterator
from pathlib import Path

from pbbackend.errors import ConfigError, Error
from pbbackend.serving._run import is_run, run_source
from pbbackend.serving._source import Source
from pbbackend.serving.triton.config import choose_versions, instance_args, read_config

_VERSION = re.compile(r"0|[1-9][0-9]*")
_IMPORTS_TORCH = re.compile(rb"^[ \t]*(import|from)[ \t]+torch\b", re.MULTILINE)


def find_models(path: Path) -> list[Source]:
    """Versions come in rising order. Raises one ConfigError for all the models that cannot be served."""
    try:
        folders = [path] if is_run(path) else sorted(filter(_may_be_model, path.iterdir()))
        if (path / "config.pbtxt").exists():
            raise ConfigError(f"{path} is one model: serve the folder that holds it, {path.parent}")
    except OSError as error:
        raise ConfigError(f"the model repository {path} cannot be read: {error.strerror}") from None
    sources: list[Source] = []
    faults = []
    for folder in folders:
        try:
            sources += [run_source(folder)] if is_run(folder) else _triton_sources(folder)
        except (Error, OSError) as error:
            faults.append(f"model {folder.name!r} cannot be served: {error}")
    if faults:
        raise ConfigError("; ".join(faults))
    if not sources:
        raise ConfigError(f"{path} holds no model: it needs NAME/config.pbtxt and NAME/1/model.py, or a finished run")
    return sources


def _may_be_model(path: Path) -> bool:
    return path.is_dir() and not path.name.startswith((".", "__")) and path.name != "lost+found"


def _triton_sources(folder: Path) -> Iterator[Source]:
    config = read_config(folder)
    present = [int(path.name) for path in folder.iterdir() if path.is_dir() and _VERSION.fullmatch(path.name)]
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
        )
