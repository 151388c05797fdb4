"""summary.json: the results of a run that has ended or was stopped."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import FORMAT, parsing, read_json, write_json


@dataclass(frozen=True, kw_only=True)
class Summary:
    rounds: int
    accuracy: float | None
    loss: float | None
    weights_sha256: str
    virtual_s: float
    wall_s: float
    finished: bool
    reason: str
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)  # The saved model's added columns.
    best_round: int | None = None  # That of the saved model, if a validation part chose it.
    epsilon: float | None = None  # With [privacy]. Without noise it is infinite, and stored as null.


_KEYS = [each.name for each in fields(Summary) if each.name not in ("metrics", "best_round", "epsilon")]


def write_summary(folder: Path, summary: Summary) -> None:
    values = {"format": FORMAT} | {key: getattr(summary, key) for key in _KEYS}
    if summary.best_round is not None:
        values["best_round"] = summary.best_round
    if summary.epsilon is not None:
        values["epsilon"] = summary.epsilon if math.isfinite(summary.epsilon) else None
    if summary.metrics:
        values["metrics"] = {name: value if math.isfinite(value) else None for name, value in summary.metrics.items()}
    write_json(folder / names.SUMMARY, values)


def read_summary(folder: Path) -> Summary:
    values = read_json(folder / names.SUMMARY)
    with parsing(folder / names.SUMMARY):
        stored = values.get("metrics", {})
        metrics = {name: math.nan if value is None else float(value) for name, value in stored.items()}
        epsilon = math.inf if values.get("epsilon", 0) is None else values.get("epsilon")
        optional: dict[str, Any] = {"best_round": values.get("best_round"), "epsilon": epsilon}
        return Summary(**{key: values[key] for key in _KEYS}, metrics=metrics, **optional)
