"""What the server keeps of each client between its tasks: a few numbers in memory, and its own state in a file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbbackend._runfolder.checkpoints import ClientsState
from pbbackend._runfolder.client_states import ClientState, ClientStateFiles
from pbbackend.training.task import FIRST_LOSS, Trained

_NO_STATE = 0  # Tasks are numbered from 1.


def tasks_named_by(state: ClientsState) -> set[int]:
    """The tasks whose state files a checkpoint needs."""
    tasks = np.concatenate([state["state_tasks"], state.get("best_tasks", state["state_tasks"][:0])])
    return set(tasks[tasks != _NO_STATE].tolist())


class ClientStore:
    def __init__(self, clients: int, folder: Path) -> None:
        self.total = clients
        self.losses = np.full(clients, FIRST_LOSS)
        self.global_steps = np.zeros(clients, np.int64)
        self.files = ClientStateFiles(folder)
        self._state_tasks = np.full(clients, _NO_STATE, np.int64)  # The task that wrote each client's state.
        self._checksums = np.zeros(clients, np.int64)
        self._best: tuple[NDArray[np.int64], NDArray[np.int64]] | None = None  # Those two, in the best round.
        self._written: set[int] = set()  # Files that no checkpoint names yet.
        self._replaced: list[int] = []  # Files that the last checkpoint names, and the next will not.

    def state_of(self, client: int) -> bytes | None:
        """Raises Damaged, which is a RunError, if its file has changed."""
        task = int(self._state_tasks[client])
        return None if task == _NO_STATE else self.files.read(task, int(self._checksums[client]))

    def states_of(self, clients: list[int]) -> list[bytes | None]:
        return list(map(self.state_of, clients)) if self._state_tasks[clients].any() else [None] * len(clients)

    def with_state(self) -> list[int]:
        return np.flatnonzero(self._state_tasks != _NO_STATE).tolist()

    def local_values(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each client that had trained by the best round, or else by now, with its own part of the model."""
        tasks, checksums = self._best or (self._state_tasks, self._checksums)
        for client in np.flatnonzero(tasks != _NO_STATE).tolist():
            yield client, ClientState.from_bytes(self.files.read(int(tasks[client]), int(checksums[client]))).local

    def keep_as_best(self) -> None:
        """Keeps each client's present file until the next call, whatever the client does meanwhile."""
        if self._best is not None:
            for task in self._best[0][self._best[0] != self._state_tasks].tolist():
                self._release(task)
        self._best = self._state_tasks.copy(), self._checksums.copy()

    def commit(self, client: int, task: int, result: Trained) -> None:
        self.losses[client] = result.loss if result.selection_loss is None else result.selection_loss
        self.global_steps[client] = result.global_step
        self.keep_state(client, task, result.state)

    def keep_state(self, client: int, task: int, state: bytes | None) -> None:
        previous = int(self._state_tasks[client])
        if state is not None:
            self._checksums[client] = self.files.write(task, state)
            self._written.add(task)
        self._state_tasks[client] = _NO_STATE if state is None else task
        if self._best is None or self._best[0][client] != previous:
            self._release(previous)

    def _release(self, task: int) -> None:
        if task in self._written:
            self._written.remove(task)
            self.files.remove([task])
        elif task != _NO_STATE:
            self._replaced.append(task)

    def prepare_checkpoint(self) -> list[int]:
        """Puts the new files on the disk. Returns the tasks whose files only earlier checkpoints will need."""
        self.files.sync(self._written)
        replaced, self._written, self._replaced = self._replaced, set(), []
        return replaced

    def state_dict(self) -> ClientsState:
        state = ClientsState(
            losses=self.losses,
            global_steps=self.global_steps,
            state_tasks=self._state_tasks,
            state_checksums=self._checksums,
        )
        if self._best is not None:
            state["best_tasks"], state["best_checksums"] = self._best
        return state

    def load_state_dict(self, state: ClientsState) -> None:
        """Checks every file that `state` names. Raises Damaged for a bad one, and then changes nothing."""
        tasks, checksums = state["state_tasks"], state.get("state_checksums", np.zeros_like(self._checksums))
        for client in np.flatnonzero(tasks != _NO_STATE).tolist():
            if "state_checksums" in state:
                self.files.read(int(tasks[client]), int(checksums[client]))
            else:
                checksums[client] = self.files.checksum_of(int(tasks[client]))
        best = (state["best_tasks"], state["best_checksums"]) if "best_tasks" in state else None
        for task, checksum in zip(*best, strict=True) if best else ():
            if task != _NO_STATE:
                self.files.read(int(task), int(checksum))
        self._best = best
        self.losses, self.global_steps = state["losses"], state["global_steps"]
        self._state_tasks, self._checksums = tasks, checksums
