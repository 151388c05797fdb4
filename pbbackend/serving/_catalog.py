"""Which models a server has loaded, and why it has not loaded the others."""

from collections.abc import Iterator
from typing import NamedTuple

from pbbackend.serving._errors import ErrorCode, RequestError, brief
from pbbackend.serving._model import Model

UNLOADED = "unloaded"  # Triton's word for the reason.


class Absence(NamedTuple):
    versions: list[str]  # Empty if the folder could not be read that far.
    reason: str


class Catalog:
    def __init__(self) -> None:
        self.loaded: dict[str, dict[str, Model]] = {}  # By name and version. Versions are in rising order.
        self.absent: dict[str, Absence] = {}  # Those that failed to load, or were unloaded.

    def __iter__(self) -> Iterator[Model]:
        """Any thread may use it."""
        return (model for versions in list(self.loaded.values()) for model in versions.values())

    def versions(self, name: str) -> list[str]:
        """In rising order."""
        return list(self.loaded.get(name, ()))

    def find(self, name: str, version: str | None = None) -> Model:
        """The default is the highest version. Raises RequestError if there is no such model."""
        if (versions := self.loaded.get(name)) is None:
            if name in self.absent:
                why = "it was unloaded" if self.absent[name].reason == UNLOADED else "it could not be loaded"
                raise RequestError(f"model {name!r} is not available: {why}", ErrorCode.NOT_FOUND)
            raise RequestError(f"there is no model {brief(name)}", ErrorCode.NOT_FOUND)
        if not version:
            return next(reversed(versions.values()))
        if version not in versions:
            message = f"model {name!r} has no version {brief(version)}: it has {', '.join(versions)}"
            raise RequestError(message, ErrorCode.NOT_FOUND)
        return versions[version]
