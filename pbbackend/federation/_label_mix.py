"""Counts how many training samples of each label a client holds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbbackend._runfolder.labels import LabelCounts, LabelInfo
from pbbackend.config import Config
from pbbackend.federation._data_info import DataInfo

_RANGES = 10
_DRAWN_CLIENTS = 200  # Clients that get no samples at the start draw theirs one by one, which is too slow for all.


def label_mix(config: Config, data: DataInfo, targets: NDArray[Any]) -> tuple[LabelCounts, LabelInfo]:
    """`targets` are those of the training set."""
    info = LabelInfo(clients=config.clients.total, dynamic=config.data.loading == "dynamic", kind="none", labels=1)
    labels = _label_of_each_row(targets, data, info)
    if data.client_names:
        info["client_names"] = data.client_names
    owners, rows = data.split.assigned_rows()
    counts = [_count(owners, labels[rows])]
    first_drawn = int(owners.max(initial=-1)) + 1
    for client in range(first_drawn, min(first_drawn + _DRAWN_CLIENTS, config.clients.total)):
        rows = data.split.indices(client, 1)
        counts.append(_count(np.full(len(rows), client), labels[rows]))
    return LabelCounts._make(map(np.concatenate, zip(*counts, strict=True))), info


def _label_of_each_row(targets: NDArray[Any], data: DataInfo, info: LabelInfo) -> NDArray[np.int64]:
    """Also writes into `info` what the labels mean."""
    if targets.size != len(targets) or (targets.dtype.kind != "f" and targets.min() < 0):
        return np.zeros(len(targets), np.int64)
    targets, model = targets.ravel(), data.model_info
    if targets.dtype.kind != "f":
        info.update({"kind": "classes", "labels": model.outputs, "names": model.class_names})
        return targets
    ordered = np.sort(targets)
    starts = np.unique(ordered[np.arange(_RANGES) * len(ordered) // _RANGES])
    mean, deviation = np.ravel(model.y_scaling or (0, 1))
    info.update({"kind": "ranges", "labels": len(starts), "starts": (starts * deviation + mean).tolist()})
    return np.searchsorted(starts, targets, side="right") - 1


def _count(clients: NDArray[np.int64], labels: NDArray[np.int64]) -> LabelCounts:
    span = int(labels.max(initial=0)) + 1
    pairs, samples = np.unique(clients * span + labels, return_counts=True)
    return LabelCounts(pairs // span, pairs % span, samples)
