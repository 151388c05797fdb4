"""The version of a run folder, and what its JSON files have in common."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from pbbackend._util.whole_files import write_whole
from pbbackend.errors import RunError

FORMAT = 1
METADATA_KEY = "pbbackend"  # In a safetensors file. There is only one, since several would be stored in any order.


class Damaged(RunError):
    """A file does not hold what it should."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged: {cause}")
        self.path = path
        self.cause = cause


def check_format(path: Path, found: object) -> None:
    if found != FORMAT:
        raise RunError(f"{path} has format {found!r}, but this pbbackend reads format {FORMAT}: upgrade it")


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turns what goes wrong in making sense of the file into `Damaged`."""
    try:
        yield
    except (SafetensorError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise Damaged(path, f"it has no {error}" if isinstance(error, KeyError) else error) from None


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_whole(path, json.dumps(values, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Checks its `format`, if it has one, and leaves that key out."""
    with parsing(path):
        values = json.loads(path.read_bytes())
    if not isinstance(values, dict):
        raise Damaged(path, "it is not a JSON object")
    check_format(path, values.pop("format", FORMAT))
    return values
