"""environment.json: what the same bits depend on beside the config, for each start of the run."""

from pathlib import Path
from typing import Any, TypedDict

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import FORMAT, parsing, read_json, write_json


class Start(TypedDict):
    after_round: int
    platform: dict[str, str]  # Versions, and the kind of CPU.
    strategy: dict[str, Any]  # Its `class`, and its attributes that are numbers or text.


def write_starts(folder: Path, starts: list[Start]) -> None:
    write_json(folder / names.ENVIRONMENT, {"format": FORMAT, "starts": starts})


def read_starts(folder: Path) -> list[Start]:
    """Oldest first. A folder of format 1 has no such file."""
    with parsing(folder / names.ENVIRONMENT):
        return [
            Start(after_round=int(each["after_round"]), platform=dict(each["platform"]), strategy=each["strategy"])
            for each in read_json(folder / names.ENVIRONMENT)["starts"]
        ]
