"""labels.safetensors: how many training samples of each label a client holds."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, NotRequired, TypedDict

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import FORMAT, METADATA_KEY, check_format, parsing, writing
from pbbackend._util.whole_files import write_whole


class LabelInfo(TypedDict):
    clients: int  # Of the run, recorded or not.
    dynamic: bool  # Clients draw new samples at each selection, and the counts are of one draw.
    kind: Literal["classes", "ranges", "none"]
    labels: int
    names: NotRequired[Sequence[str] | None]  # With "classes".
    starts: NotRequired[list[float]]  # With "ranges": the least target of each.
    client_names: NotRequired[Sequence[str]]


class LabelCounts(NamedTuple):
    """The columns of a table with a row for each label that a client has, by client and then label."""

    client: NDArray[np.int64]
    label: NDArray[np.int64]
    samples: NDArray[np.int64]


def write_labels(folder: Path, counts: LabelCounts, info: LabelInfo) -> None:
    tensors = {name: column.astype(np.min_scalar_type(column.max())) for name, column in counts._asdict().items()}
    metadata = {METADATA_KEY: json.dumps({"format": FORMAT, **info})}
    with writing(folder / names.LABELS):
        write_whole(folder / names.LABELS, safetensors.numpy.save(tensors, metadata))


def read_labels(folder: Path) -> tuple[LabelCounts, LabelInfo]:
    path = folder / names.LABELS
    with parsing(path), safetensors.safe_open(path, "numpy") as file:
        info = json.loads(file.metadata()[METADATA_KEY])
        check_format(path, info["format"])
        return LabelCounts._make(file.get_tensor(name).astype(np.int64) for name in LabelCounts._fields), info
