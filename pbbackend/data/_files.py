"""Choosing the reader for a file or a folder."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from pbbackend.config.paths import locate, nearest_file
from pbbackend.data._adapt import adapt_labels
from pbbackend.data._arrays import RawData
from pbbackend.data._classes import renumber
from pbbackend.data._errors import data_error
from pbbackend.data._idx import has_idx_files, read_idx_folder
from pbbackend.data._images import read_image_folder
from pbbackend.data._kinds import Tables, TableSource, by_part, files_in, format_of, is_image, part_named
from pbbackend.data._leaf import has_leaf_files, read_leaf
from pbbackend.data._npz import read_npz
from pbbackend.data._objects import read_ours
from pbbackend.data._settings import Settings

_HUGGING_FACE_JSON = ("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_TEXT_TABLES = (".csv", ".tsv", ".jsonl", ".csv.gz", ".tsv.gz", ".jsonl.gz")


@dataclasses.dataclass(frozen=True)
class Read:
    """A source that is not a table, as it is. `kind` is as `Settings.refuse_unused` names it."""

    raw: RawData
    where: object
    kind: str = "other"


def read_path(source: str | os.PathLike[str], settings: Settings, *, is_for_testing: bool) -> Read | Tables:
    path = locate(Path(os.path.expanduser(source)))
    if not os.path.exists(path):
        raise data_error(path, f"no such folder or file{nearest_file(path)}")
    if path.is_dir():
        return _read_folder(path, settings)
    kind = format_of(path)
    if kind == "npz":
        raw = read_npz(path, needs_training_part=not is_for_testing, is_first_release=settings.is_first_release)
        return Read(raw, path, "arrays")
    if kind == "json":
        return _read_leaf(path, {"train": [path]}, (), settings)
    return Tables({"train": TableSource([path], path)})


def _read_folder(folder: Path, settings: Settings) -> Read | Tables:
    if has_idx_files(folder):
        return Read(read_ours(read_idx_folder(folder)), folder)
    files = files_in(folder)

    def ending(*endings: str) -> list[Path]:
        return [path for path in files if path.name.lower().endswith(endings)]

    # Hugging Face's `map` leaves its results beside the data.
    tables = [path for path in ending(".arrow", ".parquet") if not path.name.startswith("cache-")]
    leaf = [path for path in ending(".json", ".json.gz") if path.name not in _HUGGING_FACE_JSON]
    if not tables and has_leaf_files(leaf):  # LEAF's scripts leave the images and tables that they read beside it.
        return _read_leaf(folder, *by_part(folder, leaf), settings)
    if not tables and any(is_image(path) and path.parent != folder for path in files):
        return Read(read_image_folder(folder, settings), folder, "images")
    if tables := tables or [path for path in ending(*_TEXT_TABLES) if part_named(path.name)]:
        parts, warnings = by_part(folder, tables)
        sources = {part: TableSource(paths, paths[0] if len(paths) == 1 else folder) for part, paths in parts.items()}
        return Tables(sources, is_folder=True, warnings=warnings)
    if leaf and not ending(*_TEXT_TABLES, ".npz"):
        return _read_leaf(folder, *by_part(folder, leaf), settings)
    if any(map(is_image, files)):
        return Read(read_image_folder(folder, settings), folder, "images")
    return Read(read_ours(read_idx_folder(folder)), folder)


def _read_leaf(where: Path, files: Mapping[str, Sequence[Path]], warnings: tuple[str, ...], settings: Settings) -> Read:
    raw = read_leaf(where, files, settings)
    raw = dataclasses.replace(raw, warnings=(*warnings, *raw.warnings))
    return (
        Read(raw, where, "arrays") if raw.scale is None else Read(adapt_labels(raw, where, settings), where, "images")
    )


def tables_with_test(source: Tables, test: Read | Tables) -> Tables:
    _check_test(source.parts["train"].where, has_test="test" in source.parts, is_same_kind=isinstance(test, Tables))
    assert isinstance(test, Tables)
    parts = source.parts | {"test": test.parts.get("test") or test.parts["train"]}
    return Tables(parts, warnings=source.warnings)


def arrays_with_test(source: Read, test: Read | Tables) -> RawData:
    _check_test(source.where, has_test=source.raw.test is not None, is_same_kind=isinstance(test, Read))
    assert isinstance(test, Read)
    raw, other = source.raw, test.raw
    x, y = other.test or other.train
    has_same_clients = raw.owner_names is not None and raw.owner_names == other.owner_names
    return dataclasses.replace(
        raw,
        test=(x, renumber(y, other.class_names, raw.class_names, test.where)),
        test_owners=(other.test_owners if other.test else other.owners) if has_same_clients else None,
        notes=(*raw.notes, *other.notes[:1]),
        warnings=(*raw.warnings, *other.warnings),
    )


def _check_test(where: object, *, has_test: bool, is_same_kind: bool) -> None:
    if has_test:
        raise data_error(where, "data.test is set, but the source has a test part of its own; unset it")
    if not is_same_kind:
        raise data_error(where, "data.test is of another kind: both must be tables, or neither")
