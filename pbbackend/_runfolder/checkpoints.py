"""checkpoints/round-NNNNNN.safetensors: the server's state after a round. Each appears whole or not at all."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pbbackend._runfolder import names, state_files
from pbbackend._runfolder.formats import FORMAT, Damaged, check_checksum, check_format, parsing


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
    buffer_changes: NotRequired[list[Tensor] | None]  # Of those updates, where their median is taken.
    readers: dict[int, int]  # By version, how many tasks in flight have downloaded it.
    held: dict[int, Any]  # Those versions, each a Download as a message.
    frozen_crc32: NotRequired[int]  # Of the tensors in frozen.safetensors, if there are any.


class RoundsState(TypedDict):
    clock_s: float
    tasks: int  # How many have been handed out.
    in_flight: list[dict[str, Any]]  # Each with IN_FLIGHT_KEYS, and after format 1 with IN_FLIGHT_EXTRAS.
    selection: NotRequired[dict[str, Any]]


IN_FLIGHT_KEYS = ("finish_s", "client", "number", "round", "draw", "version", "start_s", "delay_s", "fate")
IN_FLIGHT_EXTRAS = ("download_bytes", "proximal", "instructions")


class ClientsState(TypedDict):
    """Each array has an element for each client."""

    losses: NDArray[np.float64]
    global_steps: NDArray[np.int64]
    state_tasks: NDArray[np.int64]  # The task that wrote its file under clients/, or 0.
    state_checksums: NotRequired[NDArray[np.int64]]  # The CRC-32 of that file. Format 1 has none.
    best_tasks: NotRequired[NDArray[np.int64]]  # The same two in the best round, if there are local tensors.
    best_checksums: NotRequired[NDArray[np.int64]]


class BestState(TypedDict):
    """The model with the best validation score so far."""

    round: int
    metrics: dict[str, float]
    parameters: Tensor
    buffers: Tensor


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
    best: NotRequired[BestState | None]
    waited: NotRequired[int]  # Evaluations since then.


_PARTS: dict[str, Any] = {"tables": TableSizes, "model": ModelState, "rounds": RoundsState, "ledger": ClientsState}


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
        stored, has_checksum = state_files.load(path)
        # Without a checksum, only format 1 is accepted: any other number may be a damaged 1.
        if not has_checksum and stored["format"] != 1:
            raise Damaged(path, "it has no checksum")
        check_format(path, stored["format"])
        checkpoint: Any = {key: stored[key] for key in Checkpoint.__required_keys__}
        checkpoint |= {key: stored[key] for key in Checkpoint.__optional_keys__ & stored.keys()}
        for part, schema in _PARTS.items():
            if missing := schema.__required_keys__ - checkpoint[part].keys():
                raise KeyError(min(missing))
    return checkpoint  # type: ignore[no-any-return]


def write_frozen(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """The tensors that all checkpoints have in common."""
    state_files.save_weights(folder / names.FROZEN, tensors, durable=True)


def read_frozen(folder: Path, checksum: int) -> dict[str, Tensor]:
    """Views of the file. Raises Damaged if it is missing, or holds other tensors."""
    path = folder / names.FROZEN
    if not path.exists():
        raise Damaged(path, "it is missing")
    tensors = state_files.load_weights(path)
    check_checksum(path, found=state_files.checksum(tensors), expected=checksum)
    return tensors


def set_aside(path: Path) -> None:
    """Renames a damaged checkpoint, so that it is kept but not tried again."""
    path.replace(path.with_suffix(".damaged"))
