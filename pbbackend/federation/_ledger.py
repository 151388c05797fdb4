"""What the server remembers of each client between its tasks. A client's own state is on disk, a file a task."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbbackend._util.whole_files import sync
from pbbackend.errors import RunError
from pbbackend.training._client import FIRST_LOSS

_NO_STATE = 0  # Tasks are numbered from 1.


class Ledger:
    def __init__(self, clients: int, folder: Path) -> None:
        self.losses = np.full(clients, FIRST_LOSS)
        self.global_steps = np.zeros(clients, np.int64)
        self.state_tasks = np.full(clients, _NO_STATE, np.int64)  # The task that wrote each client's state.
        self._folder = folder
        self._since_checkpoint: set[int] = set()

    def _path(self, task: int) -> Path:
        return self._folder / f"{task}.safetensors"

    def state_of(self, client: int) -> bytes | None:
        task = int(self.state_tasks[client])
        try:
            return None if task == _NO_STATE else self._path(task).read_bytes()
        except FileNotFoundError:
            raise RunError(f"the state of client {client} is missing: there is no {self._path(task)}") from None

    def commit(self, client: int, task: int, reply: Mapping[str, Any]) -> None:
        """A file counts only once a checkpoint names it, so a half-written one does no harm."""
        previous = int(self.state_tasks[client])
        if reply["state"] is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._path(task).write_bytes(reply["state"])
            self._since_checkpoint.add(task)
        self.state_tasks[client] = _NO_STATE if reply["state"] is None else task
        self.losses[client], self.global_steps[client] = reply["loss"], reply["global_step"]
        if previous in self._since_checkpoint:
            self._since_checkpoint.remove(previous)
            self._path(previous).unlink()

    def sync(self) -> None:
        """Before a checkpoint names the files."""
        while self._since_checkpoint:
            sync(self._path(self._since_checkpoint.pop()))

    def remove_all_but(self, needed: Iterable[NDArray[np.int64]]) -> None:
        if self._folder.is_dir():
            names = {self._path(task).name for task in np.unique(np.concatenate(list(needed))).tolist()}
            for path in self._folder.glob("*.safetensors"):
                if path.name not in names:
                    path.unlink()

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses, "global_steps": self.global_steps, "state_tasks": self.state_tasks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.losses, self.global_steps, self.state_tasks = state["losses"], state["global_steps"], state["state_tasks"]
