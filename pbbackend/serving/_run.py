"""Serving a run's folder as a model."""

import json
from pathlib import Path

import safetensors

from pbbackend.errors import ConfigError
from pbbackend.federation._folder import check_format
from pbbackend.serving._source import StoredRun


def is_run(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any((folder / name).exists() for name in ("summary.json", "run.log"))


def read_run(folder: Path) -> StoredRun:
    if not all((folder / name).is_file() for name in ("summary.json", "model.safetensors")):
        raise ConfigError("its run has not ended, so it has no model yet: wait for it, or resume it if it was killed")
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        check_format(folder / "summary.json", summary["format"])
        with safetensors.safe_open(folder / "model.safetensors", "np") as file:
            info = json.loads(file.metadata()["pbbackend"])
        section = json.loads((folder / "config.json").read_bytes())["model"]
        identity = folder / "checkpoints" / "identity.json"
        was_passed = identity.exists() and "Federation(model=)" in json.loads(identity.read_bytes())["settings"]
    except (ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise ConfigError(f"a file of its run is damaged: {error!r}") from None
    if was_passed:
        raise ConfigError(
            "its model was passed as Federation(model=...), so the folder does not say how to build it: "
            'name it in the config, as "file.py:Net", or write a model.py that loads model.safetensors'
        )
    return StoredRun(section, info)
