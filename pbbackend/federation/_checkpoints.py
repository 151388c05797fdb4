"""When to take a checkpoint, which ones to keep, and which one a resume starts from."""

import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pbbackend._runfolder.checkpoints import Checkpoint, checkpoint_paths, read_checkpoint, set_aside, write_checkpoint
from pbbackend._runfolder.formats import Damaged
from pbbackend.config import Config
from pbbackend.federation._client_store import ClientStore
from pbbackend.log import Logger

_SHARE_OF_TIME = 0.02
# A guess at the first one's cost. Later ones go by what the last took.
_FIXED_COST_S = 0.005
_BYTES_A_SECOND = 200e6


class Checkpoints:
    def __init__(self, folder: Path, config: Config, *, model_bytes: int, log: Logger) -> None:
        self._folder = folder
        self._settings = config.checkpoint
        self._log = log
        self._cost_s = _FIXED_COST_S + model_bytes / _BYTES_A_SECOND
        self._last_at = time.monotonic()
        self._state_tasks: dict[Path, NDArray[np.int64]] = {}  # The client states that each one needs.
        self.last_round = 0

    def is_due(self, round: int) -> bool:
        if self._settings.every is not None:
            return round % self._settings.every == 0
        return (time.monotonic() - self._last_at) * _SHARE_OF_TIME >= self._cost_s

    def save(self, checkpoint: Checkpoint, clients: ClientStore, *, began_at: float) -> None:
        clients.sync()
        path = write_checkpoint(self._folder, checkpoint)
        self._state_tasks[path] = checkpoint["ledger"]["state_tasks"].copy()
        for old in checkpoint_paths(self._folder)[: -self._settings.keep]:
            old.unlink()
            self._state_tasks.pop(old, None)
        clients.remove_states_but(self._state_tasks.values())
        self.last_round, self._last_at = checkpoint["round"], time.monotonic()
        self._cost_s = self._last_at - began_at

    def load_newest(self) -> Checkpoint | None:
        """A damaged one is set aside: the run can always be repeated from an earlier one, or from its start."""
        newest = None
        for path in checkpoint_paths(self._folder):
            try:
                newest = read_checkpoint(path)
            except Damaged as error:
                set_aside(path)
                self._log.warning("%s is damaged, and is set aside: %s", str(path), str(error.cause))
            else:
                self._state_tasks[path], self.last_round = newest["ledger"]["state_tasks"].copy(), newest["round"]
        return newest
