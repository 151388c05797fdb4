"""The version of a run folder, and what its JSON files have in common."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from pbbackend._util.whole_files import write_whole
from pbbackend.errors import RunError

FORMAT = 2  # Format 1 had no checksums, and is read as it is.
METADATA_KEY = "pbbackend"  # In a safetensors file. There is only one, since several would be stored in any order.


class Damaged(RunError):
    """A file does not hold what it should."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged: {cause}")
        self.path = path
        self.cause = cause


def check_format(path: Path, found: object) -> None:
    if found not in range(1, FORMAT + 1):
        raise RunError(f"{path} has format {found!r}, but this pbbackend reads formats 1 to {FORMAT}: upgrade it")


def check_checksum(path: Path, *, found: int, expected: object) -> None:
    if found != expected:
        raise Damaged(path, "it does not match its checksum")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file in an error, since a failed `write` does not."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        is_full = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
        cause = getattr(error, "strerror", None) or error
        advice = ". The disk is full: free some space, and resume the run" if is_full else ""
        raise RunError(f"cannot write {path}: {cause}{advice}") from error


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turns an error in parsing the file into `Damaged`."""
    try:
        yield
    except (
        SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise Damaged(path, f"it has no {error}" if isinstance(error, KeyError) else error) from None


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    with writing(path):
        write_whole(path, json.dumps(values, indent=2).encode() + b"\n", durable=True)


def read_json(path: Path) -> dict[str, Any]:
    """Checks its `format`, if it has one."""
    with parsing(path):
        values = json.loads(path.read_bytes())
    if not isinstance(values, dict):
        raise Damaged(path, "it is not a JSON object")
    check_format(path, values.get("format", FORMAT))
    return values
