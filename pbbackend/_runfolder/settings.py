"""config.json, which is itself a config, and checkpoints/identity.json, which a resume is compared with."""

import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import FORMAT, check_checksum, parsing, read_json, write_json

DATA_KEY = "the data"  # In the identity: the data set's sizes and checksum.
ENGINE_KEY = "the engine"  # The most clients in a cohort of the fused engine. None, or absent, for the reference.
MODEL_KEY = "the model"  # Its tensors by name, each in words. A run that began in format 1 has none.
TEST_KEY = "the test inputs"  # Their checksum, if they are an array. A run that fine-tunes this one compares it.
WEIGHTS_KEY = "the first weights"  # The checksum of what model.weights names, if it is set.


def argument_key(argument: str) -> str:
    """In the identity: the key that describes what was passed in Python for this argument."""
    return f"Federation({argument}=)"


def by_dotted_key(sections: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_items(sections, ""))


def _items(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _items(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def write_config(folder: Path, sections: Mapping[str, Any]) -> None:
    write_json(folder / names.CONFIG, sections)


def read_config(folder: Path) -> dict[str, Any]:
    """As it was stored, with no check of its keys or paths."""
    return read_json(folder / names.CONFIG)


def write_identity(folder: Path, settings: Mapping[str, Any]) -> None:
    """`settings` is all that decides the result: the config by dotted key, the data, and what Python passed."""
    write_json(folder / names.IDENTITY, {"format": FORMAT, "settings": settings, "crc32": _checksum(settings)})


def read_identity(folder: Path) -> dict[str, Any]:
    path = folder / names.IDENTITY
    with parsing(path):
        stored = read_json(path)
        if stored["format"] > 1:
            check_checksum(path, found=_checksum(stored["settings"]), expected=stored["crc32"])
        return dict(stored["settings"])


def _checksum(settings: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(settings).encode())
