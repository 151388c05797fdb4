"""Telling what kind of data a file, a folder or an object holds. It imports no table library."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pbbackend._util.lazy_types import is_instance
from pbbackend._util.wording import listed
from pbbackend.data._errors import data_error
from pbbackend.data._streams import reading, unpacked

Format = Literal["npz", "json", "parquet", "arrow", "json lines", "workbook", "text"]

_MAGIC: dict[bytes, Format] = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"PK\3\4": "workbook",
}
_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
}
_IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_MOST_FILES = 5_000_000


class TableSource(NamedTuple):
    content: list[Path] | Any  # Files, or a table from Python.
    where: object


@dataclass(frozen=True)
class Tables:
    """`parts` has "train", and may have "test" and "validation"."""

    parts: dict[str, TableSource]
    is_folder: bool = False
    warnings: tuple[str, ...] = ()

    def kinds(self) -> set[str]:
        """As `Settings.refuse_unused` names them."""
        contents = [source.content for source in self.parts.values()]
        formats = {format_of(content[0]) if isinstance(content, list) else "typed" for content in contents}
        return {each if each in ("text", "workbook") else "typed table" for each in formats}


def format_of(path: Path) -> Format:
    """By its first bytes, where they tell. Any other file is a table in text."""
    if path.suffix.lower() == ".npz":
        return "npz"
    if not path.is_file():
        raise data_error(path, "it is a pipe or a device, but a data file must be a plain file")
    with reading(path), path.open("rb") as file:
        start = file.read(8)
    if found := next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), None):
        return found
    with unpacked(path) as stream:
        text = stream.read(4096).removeprefix(b"\xef\xbb\xbf").lstrip()
    if re.match(rb'\{\s*"[^\n]*\}\s*\n\s*\{', text) or ".jsonl" in map(str.lower, path.suffixes[-2:]):
        return "json lines"
    is_json = re.match(rb'\{\s*"|\[\s*[\[{]', text) or path.name.lower().endswith((".json", ".json.gz"))
    return "json" if is_json else "text"


def is_table(value: object) -> bool:
    has_stream = hasattr(value, "__arrow_c_stream__") and not is_instance(value, "pandas", "Series")
    return has_stream or is_instance(value, "pandas", "DataFrame")


def tables_of(value: object, where: str) -> Tables | None:
    """For a DataFrame or an Arrow table, or a tuple (train, test) of them."""
    values = value if isinstance(value, tuple) and len(value) == 2 else (value,)
    if not all(map(is_table, values)):
        return None
    names = [where] if len(values) == 1 else [f"the {part} table of {where}" for part in ("training", "test")]
    return Tables(dict(zip(("train", "test"), map(TableSource, values, names), strict=False)))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_ENDINGS


def part_named(name: str) -> str | None:
    """The part that a file or a folder is for, as "train-00000-of-00001.parquet" is for "train"."""
    parts = {_PARTS[word] for word in re.findall("[a-z]+", name.lower()) if word in _PARTS}
    return parts.pop() if len(parts) == 1 else None


def files_in(folder: Path) -> list[Path]:
    """At any depth, sorted, and without hidden ones. A folder that links lead to twice is read once."""
    found, seen = list[Path](), set[str]()

    def refuse(error: OSError) -> None:
        raise data_error(error.filename, f"cannot read the folder: {error.strerror}")

    for place, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        found += [Path(place, name) for name in sorted(names) if not name.startswith(".") and name != "Thumbs.db"]
        if len(found) > _MOST_FILES:
            raise data_error(folder, f"it has more than the limit of {_MOST_FILES:,} files")
    return found


def by_part(folder: Path, files: Iterable[Path]) -> tuple[dict[str, list[Path]], tuple[str, ...]]:
    """Sorts files by the part that their folder or their name says, with a warning for those that are of none."""
    found: dict[str | None, list[Path]] = {}
    for path in files:
        words = path.relative_to(folder).parts
        found.setdefault(next(filter(None, map(part_named, words)), None), []).append(path)
    if len(found) == 1:
        found = {"train": found.popitem()[1]}
    others = _names(folder, found.pop(None, []))
    parts = {part: paths for part, paths in found.items() if part is not None}
    if "train" not in parts:
        raise data_error(folder, "no file or folder in it is named for training, as train/ is; name one of them")
    for paths in parts.values():
        if len(places := list(dict.fromkeys(path.parent for path in paths))) > 1:
            raise data_error(folder, f"it holds several data sets, in {_names(folder, places)}; name one of them")
    return parts, (f"left out {others}: not named for training, validation or testing",) if others else ()


def _names(folder: Path, paths: Sequence[Path]) -> str:
    return listed([str(path.relative_to(folder)) for path in paths])
