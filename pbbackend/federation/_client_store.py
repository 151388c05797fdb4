"""What the server keeps of each client between its tasks: a few numbers in memory, and its own state in a file."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pbbackend._runfolder.checkpoints import ClientsState
from pbbackend._runfolder.client_states import ClientStateFiles
from pbbackend.errors import RunError
from pbbackend.training.task import FIRST_LOSS, Trained

_NO_STATE = 0  # Tasks are numbered from 1.


class ClientStore:
    def __init__(self, clients: int, folder: Path) -> None:
        self.losses = np.full(clients, FIRST_LOSS)
        self.global_steps = np.zeros(clients, np.int64)
        self._state_tasks = np.full(clients, _NO_STATE, np.int64)  # The task that wrote each client's state.
        self._files = ClientStateFiles(folder)
        self._since_checkpoint: set[int] = set()

    def state_of(self, client: int) -> bytes | None:
        task = int(self._state_tasks[client])
        try:
            return None if task == _NO_STATE else self._files.read(task)
        except FileNotFoundError:
            raise RunError(f"the state of client {client} is missing: there is no {self._files.path(task)}") from None

    def commit(self, client: int, task: int, result: Trained) -> None:
        previous = int(self._state_tasks[client])
        if result.state is not None:
            self._files.write(task, result.state)
            self._since_checkpoint.add(task)
        self._state_tasks[client] = _NO_STATE if result.state is None else task
        self.losses[client], self.global_steps[client] = result.loss, result.global_step
        if previous in self._since_checkpoint:
            self._since_checkpoint.remove(previous)
            self._files.remove(previous)

    def sync(self) -> None:
        """Call it before a checkpoint names the files."""
        while self._since_checkpoint:
            self._files.sync(self._since_checkpoint.pop())

    def remove_states_but(self, needed: Iterable[NDArray[np.int64]]) -> None:
        """`needed` has the `state_tasks` of each checkpoint that is kept."""

        def tasks() -> Iterator[int]:
            yield from np.unique(np.concatenate(list(needed))).tolist()

        self._files.remove_all_but(tasks())

    def state_dict(self) -> ClientsState:
        return {"losses": self.losses, "global_steps": self.global_steps, "state_tasks": self._state_tasks}

    def load_state_dict(self, state: ClientsState) -> None:
        self.losses, self.global_steps, self._state_tasks = state["losses"], state["global_steps"], state["state_tasks"]
