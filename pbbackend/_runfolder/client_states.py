"""checkpoints/clients/TASK.safetensors: a client's state as that task left it.

The server handles them as bytes. Only the stub that trains the client looks inside.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pbbackend._runfolder import names, state_files
from pbbackend._util.whole_files import sync


@dataclass
class ClientState:
    """What follows a client from task to task."""

    state: dict[str, Any] | None = None  # `Client.state`. None before its first task.
    callbacks: dict[str, Any] = field(default_factory=dict)  # By the callback's name.
    correction: dict[str, Any] = field(default_factory=dict)  # That of the strategy's client half.
    transforms: dict[str, Any] = field(default_factory=dict)  # That of the update transforms.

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

    def read(self, task: int) -> bytes:
        return self.path(task).read_bytes()

    def write(self, task: int, content: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self.path(task).write_bytes(content)

    def sync(self, task: int) -> None:
        sync(self.path(task))

    def remove(self, task: int) -> None:
        self.path(task).unlink()

    def remove_all_but(self, tasks: Iterable[int]) -> None:
        """`tasks` is not looked at if no client has kept a state."""
        if self._folder.is_dir():
            needed = {self.path(task).name for task in tasks}
            for path in self._folder.glob("*.safetensors"):
                if path.name not in needed:
                    path.unlink()
