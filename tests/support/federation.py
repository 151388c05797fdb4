"""Running federations, and reading what they leave."""

import csv
import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pbbackend.federation import Config, Federation, Result
from support.logs import records

PARTS = "support.federation_parts"
_IMPORT_PATH = str(Path(__file__).parents[1]), str(Path(__file__).with_name("startup")), os.getenv("PYTHONPATH")
FINDS_PARTS = {"PYTHONPATH": os.pathsep.join(filter(None, _IMPORT_PATH))}
REFERENCE = {"runtime.engine": "reference"}
ON_STUBS = {"runtime.executor": "stubs", "runtime.stubs": 2}

_SMALL = {
    "clients.total": 6,
    "clients.per_round": 3,
    "data.size": 20,
    "train.rounds": 3,
    "train.batch_size": 10,
    "runtime.executor": "inline",
}

# All that could make two runs differ: dropout layers, buffers, drop-outs, fresh data, and state on every side.
_ALL_FEATURES = {
    "model.name": f"{PARTS}:BatchNormNet",
    "clients.class": f"{PARTS}:RandomStatefulClient",
    "clients.callbacks": [f"{PARTS}:count_batches"],
    "clients.per_round": 4,
    "clients.dropout": 0.15,
    "clients.selection": "high_loss_first",
    "data.loading": "dynamic",
    "train.rounds": 7,
    "train.callbacks": [f"{PARTS}:count_rounds"],
    "checkpoint.every": 2,
}
ALL_FEATURES = {
    "scaffold": _ALL_FEATURES | {"strategy.name": "scaffold"},
    "fedadam": _ALL_FEATURES | {"strategy.name": "fedadam", "train.momentum": 0.5},
    "fedasync": _ALL_FEATURES | {"strategy.name": "fedasync", "clients.selection": "random"},
    "fedbuff": _ALL_FEATURES | {"strategy.name": "fedbuff", "strategy.buffer": 3},
}

# For the fused engine: several stacks of unequal clients, with buffers and dropout.
PLAIN_COHORTS = {
    "model.name": f"{PARTS}:BatchNormNet",
    "model.args": {"width": 600},
    "clients.total": 80,
    "clients.per_round": 60,
    "data.size": None,
    "data.size_range": [4, 25],
}


def small_config(settings: Mapping[str, Any] | None = None) -> Config:
    """A small inline run on the digits, but for `settings`, which are by dotted key."""
    values: dict[str, Any] = {}
    for key, value in (_SMALL | dict(settings or {})).items():
        section, _, name = key.rpartition(".")
        (values.setdefault(section, {}) if section else values)[name] = value
    return Config.from_dict(values)


def write_config(path: Path, settings: Mapping[str, Any] | None = None) -> Path:
    path.write_text(json.dumps(small_config(settings).to_dict()))
    return path


class Runs:
    """Call it to run a federation, by default in a new folder."""

    def __init__(self, folder: Path) -> None:
        self._folders = (folder / f"run-{number}" for number in itertools.count())

    def __call__(self, settings: Mapping[str, Any] | None = None, *, out: Path | None = None, **given: Any) -> Result:
        return Federation(small_config(settings), out=out or next(self._folders), **given).run()


def table(out: Path, name: str) -> list[dict[str, Any]]:
    def value(cell: str) -> Any:
        return None if not cell else cell if cell.isalpha() else json.loads(cell)

    with (out / f"{name}.csv").open() as file:
        return [{column: value(cell) for column, cell in row.items()} for row in csv.DictReader(file)]


def column(out: Path, name: str, heading: str) -> list[Any]:
    return [row[heading] for row in table(out, name)]


def by_round(out: Path) -> list[list[dict[str, Any]]]:
    return [list(rows) for _, rows in itertools.groupby(table(out, "clients"), lambda row: row["round"])]


def logged(out: Path, level: str) -> list[dict[str, Any]]:
    return [record for record in records(out / "log.jsonl") if record["level"] == level]


def said(out: Path, level: str) -> list[str]:
    return [record["message"] for record in logged(out, level)]


def outcome(out: Path) -> dict[str, Any]:
    """All that must be equal between runs of one config."""
    return {
        "summary": json.loads((out / "summary.json").read_text()) | {"wall_s": None, "format": None},
        "history": [row | {"wall_s": None} for row in table(out, "history")],
        "clients": table(out, "clients"),
    }


def curves(out: Path) -> dict[tuple[str, str], list[tuple[int, float]]]:
    """By site and tag, as TensorBoard reads them. Told not to hide a curve that folds back."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = {}
    for site in (out / "tensorboard").glob("[!.]*"):
        events = EventAccumulator(str(site), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
        for tag in events.Tags()["scalars"]:
            found[site.name, tag] = [(event.step, event.value) for event in events.Scalars(tag)]
    return found


def line_with(file: str | Path, text: str) -> int:
    (number,) = (number for number, line in enumerate(Path(file).read_text().splitlines(), 1) if text in line)
    return number


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
