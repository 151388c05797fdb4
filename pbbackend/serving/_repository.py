"""Finding the models in a folder. This is the only place that turns names into paths, and no request reaches it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors

from pbbackend.errors import ConfigError, Error
from pbbackend.federation._folder import check_format
from pbbackend.serving import _config

_VERSION = re.compile(r"0|[1-9][0-9]*")
_IMPORTS_TORCH = re.compile(rb"^[ \t]*(import|from)[ \t]+torch\b", re.MULTILINE)
_RUN_TYPES = {"uint8": "TYPE_UINT8", "int64": "TYPE_INT64", "float32": "TYPE_FP32"}


@dataclass(frozen=True, kw_only=True)
class Source:
    """One version of one model."""

    name: str
    version: str
    folder: Path
    config: _config.Config
    instances: list[dict[str, str]]
    needs_torch: bool
    run: dict[str, Any] | None = None  # For a run folder: how to build its model.


def find_models(path: Path) -> list[Source]:
    """Versions come in rising order. Raises one ConfigError for all the models that cannot be served."""
    try:
        folders = [path] if _is_run(path) else sorted(filter(_may_be_model, path.iterdir()))
        if (path / "config.pbtxt").exists():
            raise ConfigError(f"{path} is one model: serve the folder that holds it, {path.parent}")
    except OSError as error:
        raise ConfigError(f"the model repository {path} cannot be read: {error.strerror}") from None
    sources: list[Source] = []
    faults = []
    for folder in folders:
        try:
            sources += [_run_source(folder)] if _is_run(folder) else _triton_sources(folder)
        except (Error, OSError) as error:
            faults.append(f"model {folder.name!r} cannot be served: {error}")
    if faults:
        raise ConfigError("; ".join(faults))
    if not sources:
        raise ConfigError(f"{path} holds no model: it needs NAME/config.pbtxt and NAME/1/model.py, or a finished run")
    return sources


def _may_be_model(path: Path) -> bool:
    return path.is_dir() and not path.name.startswith((".", "__")) and path.name != "lost+found"


def _is_run(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any((folder / name).exists() for name in ("summary.json", "run.log"))


def _triton_sources(folder: Path) -> Iterator[Source]:
    config = _config.read_config(folder)
    present = [int(path.name) for path in folder.iterdir() if path.is_dir() and _VERSION.fullmatch(path.name)]
    for version in _config.choose_versions(config, present):
        file = folder / str(version) / config["default_model_filename"]
        if not file.is_file():
            raise ConfigError(f"there is no file {file}")
        yield Source(
            name=folder.name,
            version=str(version),
            folder=folder,
            config=config,
            instances=_config.instances(config),
            needs_torch=_IMPORTS_TORCH.search(file.read_bytes()) is not None,
        )


def _run_source(folder: Path) -> Source:
    if not all((folder / name).is_file() for name in ("summary.json", "model.safetensors")):
        raise ConfigError("its run has not ended, so it has no model yet: wait for it, or resume it if it was killed")
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        check_format(folder / "summary.json", summary["format"])
        with safetensors.safe_open(folder / "model.safetensors", "np") as file:
            facts = json.loads(file.metadata()["pbbackend"])
        run = facts | {"section": json.loads((folder / "config.json").read_bytes())["model"]}
        data_type, dims = _RUN_TYPES[facts["input_dtype"]], [-1, *facts["input_shape"]]
        identity = folder / "checkpoints" / "identity.json"
        was_passed = identity.exists() and "Federation(model=)" in json.loads(identity.read_bytes())["settings"]
    except (ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise ConfigError(f"a file of its run is damaged: {error!r}") from None
    if was_passed:
        raise ConfigError(
            "its model was passed as Federation(model=...), so the folder does not say how to build it: "
            'name it in the config, as "file.py:Net", or write a model.py that loads model.safetensors'
        )
    config = _config.parse_config("", name=folder.name)
    config["input"] = [{"name": "input", "data_type": data_type, "dims": dims}]
    instances = _config.instances(config)
    return Source(
        name=folder.name, version="1", folder=folder, config=config, instances=instances, needs_torch=True, run=run
    )
