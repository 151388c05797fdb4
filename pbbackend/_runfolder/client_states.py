"""checkpoints/clients/TASK.safetensors: a client's state as that task left it.

The server handles them as bytes. Only the stub that trains the client looks inside.
"""

import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pbbackend._runfolder import names, state_files
from pbbackend._runfolder.formats import Damaged, check_checksum, parsing, writing
from pbbackend._util.whole_files import sync


@dataclass
class ClientState:
    """What is kept of a client between its tasks."""

    state: dict[str, Any] | None = None  # `Client.state`. None before its first task.
    callbacks: dict[str, Any] = field(default_factory=dict)  # By the callback's name.
    correction: dict[str, Any] = field(default_factory=dict)  # That of the strategy's client half.
    transforms: dict[str, Any] = field(default_factory=dict)  # That of the update transforms.
    local: dict[str, Any] = field(default_factory=dict)  # Its own part of the model, by name.
    on_cpu: list[int] = field(default_factory=list)  # On a GPU, which tensors of the first two were kept off it.

    @classmethod
    def from_bytes(cls, content: bytes | None) -> Self:
        return cls(**state_files.loads(content)) if content else cls()

    def to_bytes(self) -> bytes | None:
        """None if there is nothing to keep. Raises BadType, naming the place, for a value that cannot be kept."""
        parts = {name: part for name, part in vars(self).items() if part}
        return state_files.dumps(parts | {"state": self.state}) if parts else None


class ClientStateFiles:
    """A file counts only once a checkpoint names it, so a half-written one does no harm."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / names.CLIENT_STATES

    def path(self, task: int) -> Path:
        return self._folder / f"{task}.safetensors"

    def read(self, task: int, checksum: int) -> bytes:
        """Raises Damaged if the file is missing, or is not the one that was written."""
        content = self._content(task)
        check_checksum(self.path(task), found=zlib.crc32(content), expected=checksum)
        return content

    def checksum_of(self, task: int) -> int:
        """For a file of format 1, which has none on record. Raises Damaged if it is missing or cannot be parsed."""
        content = self._content(task)
        with parsing(self.path(task)):
            ClientState(**state_files.loads(content))
        return zlib.crc32(content)

    def _content(self, task: int) -> bytes:
        try:
            return self.path(task).read_bytes()
        except FileNotFoundError:
            raise Damaged(self.path(task), "it is missing") from None

    def write(self, task: int, content: bytes) -> int:
        """Returns its checksum."""
        with writing(self.path(task)):
            self._folder.mkdir(exist_ok=True)
            self.path(task).write_bytes(content)
        return zlib.crc32(content)

    def sync(self, tasks: Collection[int]) -> None:
        """Makes those files survive a loss of power."""
        for path in [*map(self.path, tasks), self._folder, self._folder.parent] if tasks else ():
            with writing(path):
                sync(path)

    def remove(self, tasks: Iterable[int]) -> None:
        for task in tasks:
            self.path(task).unlink(missing_ok=True)

    def stored_tasks(self) -> set[int]:
        return {int(path.stem) for path in self._folder.glob("*.safetensors") if path.stem.isdecimal()}
