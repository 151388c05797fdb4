"""When to take a checkpoint, which ones to keep, and which one a resume starts from."""

import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from pbbackend._runfolder import state_files
from pbbackend._runfolder.checkpoints import (
    Checkpoint,
    ModelState,
    checkpoint_paths,
    read_checkpoint,
    read_frozen,
    set_aside,
    write_checkpoint,
    write_frozen,
)
from pbbackend._runfolder.formats import Damaged
from pbbackend.config import Config
from pbbackend.errors import ConfigError, RunError
from pbbackend.federation._client_store import ClientStore, tasks_named_by
from pbbackend.federation._global_model import GlobalModel
from pbbackend.log import Logger

_MAX_SHARE_OF_TIME = 0.02  # That checkpoints may take, unless checkpoint.every is set.
# An estimate of the first checkpoint's time. For later ones, the last one's measured time is used.
_FIXED_COST_S = 0.005
_BYTES_PER_SECOND = 200e6


class _Kept(NamedTuple):
    path: Path
    expiring_tasks: list[int]  # The tasks whose state files this checkpoint names, and no later one.


class Checkpoints:
    def __init__(self, folder: Path, config: Config, clients: ClientStore, model: GlobalModel, *, log: Logger) -> None:
        self._folder = folder
        self._settings = config.checkpoint
        self._clients = clients
        self._model = model
        self._frozen_crc32: int | None = None  # Set once their file is there.
        self._log = log
        self._cost_s = _FIXED_COST_S + model.exchange.model_bytes / _BYTES_PER_SECOND
        self._last_at = time.monotonic()
        self._kept: deque[_Kept] = deque()  # Oldest first.
        self.last_round = 0

    def is_due(self, round: int) -> bool:
        if self._settings.every is not None:
            return round % self._settings.every == 0
        return (time.monotonic() - self._last_at) * _MAX_SHARE_OF_TIME >= self._cost_s

    def save(self, checkpoint: Checkpoint, *, began_at: float) -> None:
        """Also removes old checkpoints. It touches only the files of clients that have trained since the last."""
        if self._model.fixed:
            if self._frozen_crc32 is None:
                writing_began_at = time.monotonic()
                write_frozen(self._folder, self._model.fixed)
                self._frozen_crc32 = state_files.checksum(self._model.fixed)
                began_at += time.monotonic() - writing_began_at  # The next checkpoint will not have this cost.
            checkpoint["model"]["frozen_crc32"] = self._frozen_crc32
        replaced = self._clients.prepare_checkpoint()
        path = write_checkpoint(self._folder, checkpoint)
        if self._kept:
            self._kept[-1].expiring_tasks.extend(replaced)
        self._kept.append(_Kept(path, []))
        while len(self._kept) > self._settings.keep:
            oldest = self._kept.popleft()
            oldest.path.unlink(missing_ok=True)
            self._clients.files.remove(oldest.expiring_tasks)
        self.last_round, self._last_at = checkpoint["round"], time.monotonic()
        self._cost_s = self._last_at - began_at

    def load_newest(self) -> Checkpoint | None:
        """The newest checkpoint that is undamaged and has all its clients' states. Loads it into the client store.

        Later ones are set aside: a run can always be repeated from an earlier checkpoint, or from its start.
        """
        newest = None
        needed: set[int] = set()
        for path in reversed(checkpoint_paths(self._folder)):
            try:
                checkpoint = read_checkpoint(path)
                if newest is None:
                    self._check_sizes(checkpoint["model"])
                    self._clients.load_state_dict(checkpoint["ledger"])
                    newest, self.last_round = checkpoint, checkpoint["round"]
            except Damaged as error:
                self._set_aside(path, error)
                continue
            named = tasks_named_by(checkpoint["ledger"])
            self._kept.appendleft(_Kept(path, list(named - needed) if self._kept else []))
            needed |= named
        if newest is not None and "frozen_crc32" in newest["model"]:
            self._load_frozen(newest["model"]["frozen_crc32"])
        self._clients.files.remove(self._clients.files.stored_tasks() - needed)
        return newest

    def _check_sizes(self, saved: ModelState) -> None:
        """For a run of format 1, whose identity does not describe its model."""
        old, new = len(saved["parameters"]) + len(saved["buffers"]), sum(map(len, self._model.weights))
        if old != new or len(saved["buffers"]) != len(self._model.weights.buffers):
            raise ConfigError(
                f"cannot resume {self._folder}: the model has changed. It held {old:,} numbers, and now {new:,}"
            )

    def _load_frozen(self, checksum: int) -> None:
        """The stored values count, as they do for the trained tensors, whatever the model's code builds today."""
        try:
            for name, values in read_frozen(self._folder, checksum).items():
                self._model.fixed[name].copy_(values)
        except Damaged as error:
            if state_files.checksum(self._model.fixed) != checksum:
                raise RunError(f"cannot resume: {error}, and the model is now built with other frozen values") from None
            self._log.warning("%s, and is written again from the model", str(error))
            write_frozen(self._folder, self._model.fixed)
        self._frozen_crc32 = checksum

    def _set_aside(self, path: Path, error: Damaged) -> None:
        set_aside(path)
        if error.path == path:
            self._log.warning("%s is damaged, and is set aside: %s", str(path), str(error.cause))
        else:
            self._log.warning("%s is set aside, because %s", str(path), str(error))
