"""summary.json: the results of a run that has ended or was stopped."""

from dataclasses import dataclass, fields
from pathlib import Path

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


_KEYS = [field.name for field in fields(Summary)]


def write_summary(folder: Path, summary: Summary) -> None:
    write_json(folder / names.SUMMARY, {"format": FORMAT} | {key: getattr(summary, key) for key in _KEYS})


def read_summary(folder: Path) -> Summary:
    values = read_json(folder / names.SUMMARY)
    with parsing(folder / names.SUMMARY):
        return Summary(**{key: values[key] for key in _KEYS})
