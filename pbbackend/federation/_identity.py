"""A run's identity: all that decides its result. A resume must have the same one."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pbbackend._runfolder.settings import DATA_KEY, argument_key, by_dotted_key, read_identity
from pbbackend.config import Config
from pbbackend.errors import ConfigError

# Changing these changes no weights. The data is compared by its content, so that it may move.
_MAY_CHANGE = (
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


def identity_of(config: Config, given: Mapping[str, Any], *, data_checksum: str) -> dict[str, Any]:
    """`given` is what was passed in Python. The result holds only JSON's types."""
    passed = {argument_key(name): _name_of(value) for name, value in given.items() if name != "callbacks"}
    return dict(json.loads(json.dumps(by_dotted_key(config.to_dict()) | {DATA_KEY: data_checksum} | passed)))


def check_same(folder: Path, identity: dict[str, Any]) -> None:
    """Raises ConfigError, naming the first key in which the folder's run differs."""
    try:
        stored = by_dotted_key(Config().to_dict()) | read_identity(folder)  # A key newer than the run had its default.
    except FileNotFoundError:  # The run was killed before it wrote anything that depends on its settings.
        return
    for key in stored | identity:
        old: Any = stored.get(key)
        new: Any = identity.get(key)
        if old != new and not key.startswith(_MAY_CHANGE) and not (key == "train.rounds" and new > old):
            raise ConfigError(f"cannot resume {folder}: {key} was {json.dumps(old)}, and is now {json.dumps(new)}")


def _name_of(value: Any) -> Any:
    """Enough to notice, on a resume, that something else was passed."""
    if isinstance(value, list):
        return list(map(_name_of, value))
    if isinstance(value, functools.partial):
        settings = dict(enumerate(value.args)) | value.keywords
        name = _name_of(value.func)
    elif hasattr(value, "__qualname__"):
        return value.__qualname__
    else:
        name, settings = type(value).__qualname__, getattr(value, "__dict__", {})
        settings = {key: item for key, item in settings.items() if not str(key).startswith("_")}
    plain = [f"{key}={item!r}" for key, item in settings.items() if isinstance(item, int | float | str)]
    return f"{name}({', '.join(plain)})"
