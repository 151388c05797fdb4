"""labels.safetensors: how many training samples of each label a client holds. docs/run-folder.md has the format."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from pbbackend._util.whole_files import write_whole
from pbbackend.config import Config
from pbbackend.data._pools import Ints
from pbbackend.federation._facts import DataFacts
from pbbackend.federation._folder import FORMAT, LABELS

_RANGES = 10
_DRAWN_CLIENTS = 200  # Those that were not dealt their samples draw them one by one, which is too slow for all.


def write_label_mix(folder: Path, config: Config, data: DataFacts, targets: NDArray[Any]) -> None:
    """`targets` are those of the training set."""
    labels, facts = _labelled(targets, data)
    split, dealt = data.split, len(data.split._dealt_ends)
    cells = [_count(np.repeat(np.arange(dealt), np.diff(split._dealt_ends, prepend=0)), labels[split._dealt])]
    for client in range(dealt, min(dealt + _DRAWN_CLIENTS, config.clients.total)):
        held, samples = np.unique(labels[split.indices(client, 1)], return_counts=True)
        cells.append((np.full(len(held), client), held, samples))
    columns = zip(("client", "label", "samples"), map(np.concatenate, zip(*cells, strict=True)), strict=True)
    tensors = {name: column.astype(np.min_scalar_type(column.max())) for name, column in columns}
    facts = {"format": FORMAT, "clients": config.clients.total, "dynamic": config.data.loading == "dynamic", **facts}
    facts |= {"client_names": data.client_names} if data.client_names else {}
    write_whole(folder / LABELS, safetensors.numpy.save(tensors, {"pbbackend": json.dumps(facts)}))


def _labelled(targets: NDArray[Any], data: DataFacts) -> tuple[Ints, dict[str, Any]]:
    """A label for each row, and what the labels mean."""
    if targets.size != len(targets):
        return np.zeros(len(targets), np.int64), {"kind": "none", "labels": 1}
    targets = targets.ravel()
    if targets.dtype.kind != "f":
        return targets, {"kind": "classes", "labels": data.outputs, "names": data.class_names}
    ordered = np.sort(targets)
    starts = np.unique(ordered[np.arange(_RANGES) * len(ordered) // _RANGES])
    ranges = np.searchsorted(starts, targets, side="right") - 1
    mean, deviation = np.ravel(data.scalings.get("y_scaling", (0, 1)))
    return ranges, {"kind": "ranges", "labels": len(starts), "starts": (starts * deviation + mean).tolist()}


def _count(clients: Ints, labels: Ints) -> tuple[Ints, Ints, Ints]:
    """The pairs that occur, in order, and how often."""
    span = int(labels.max(initial=0)) + 1
    pairs, samples = np.unique(clients * span + labels, return_counts=True)
    return pairs // span, pairs % span, samples
