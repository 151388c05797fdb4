"""checkpoints/round-NNNNNN.safetensors: the server's state after a round. Each appears whole or not at all."""

from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pbbackend._runfolder import names, state_files
from pbbackend._runfolder.formats import FORMAT, check_format, parsing


class TableSizes(TypedDict):
    """The lengths in bytes to which a resume cuts the tables."""

    history: int
    clients: int


class ModelState(TypedDict):
    parameters: Tensor
    buffers: Tensor
    strategy: dict[str, Any]
    version: int
    pending: int  # Updates added since that version. The next two are their sums.
    buffers_sum: Tensor
    total_weight: float
    readers: dict[int, int]  # By version, how many tasks in flight have downloaded it.
    held: dict[int, Any]  # Those versions, as they were published.


class RoundsState(TypedDict):
    clock_s: float
    tasks: int  # How many have been handed out.
    in_flight: list[dict[str, Any]]  # Each with IN_FLIGHT_KEYS.


IN_FLIGHT_KEYS = ("finish_s", "client", "number", "round", "draw", "version", "start_s", "delay_s", "fate")


class ClientsState(TypedDict):
    """Each is by client."""

    losses: NDArray[np.float64]
    global_steps: NDArray[np.int64]
    state_tasks: NDArray[np.int64]  # The task that wrote its file under clients/, or 0.


class Checkpoint(TypedDict):
    round: int
    wall_s: float
    metrics: dict[str, float]
    end_reason: str | None
    tables: TableSizes
    model: ModelState
    rounds: RoundsState
    callbacks: dict[str, Any]
    ledger: ClientsState


def checkpoint_paths(folder: Path) -> list[Path]:
    """Oldest first."""
    rounds = {
        path: path.stem.removeprefix("round-") for path in (folder / names.CHECKPOINTS).glob("round-*.safetensors")
    }
    return sorted((path for path, round in rounds.items() if round.isdecimal()), key=lambda path: int(rounds[path]))


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> Path:
    path = folder / names.CHECKPOINTS / f"round-{checkpoint['round']:06d}.safetensors"
    state_files.save(path, {"format": FORMAT, **checkpoint})
    return path


def read_checkpoint(path: Path) -> Checkpoint:
    with parsing(path):
        stored = state_files.load(path)
        check_format(path, stored["format"])
        checkpoint: Any = {key: stored[key] for key in Checkpoint.__annotations__}
        checkpoint["ledger"] = {key: stored["ledger"][key] for key in ClientsState.__annotations__}
    return checkpoint  # type: ignore[no-any-return]


def set_aside(path: Path) -> None:
    """Renames a damaged checkpoint, so that it is kept but not tried again."""
    path.replace(path.with_suffix(".damaged"))
