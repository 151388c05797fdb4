"""The JSON files of LEAF (Caldas et al., 2018), which have each user's samples."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pbbackend._util.wording import counted, listed, show
from pbbackend.data import _limits
from pbbackend.data._arrays import Array, Part, RawData
from pbbackend.data._errors import data_error, format_shape
from pbbackend.data._images import ImageFile, read_images
from pbbackend.data._leaf_samples import CHARACTERS, read_samples
from pbbackend.data._settings import Settings
from pbbackend.data._streams import read_up_to, unpacked

_FORM = 'LEAF\'s has "users", "num_samples" and "user_data"'
_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"((users|num_samples|hierarchies)"\s*:\s*\[\s*["\d]|user_data")')
_PROBED_FILES = 100


def has_leaf_files(paths: Sequence[Path]) -> bool:
    """By their first bytes, since a folder of images may have other JSON files."""
    for path in paths[:_PROBED_FILES]:
        with unpacked(path) as stream:
            if _START.match(stream.read(256)):
                return True
    return False


def read_leaf(where: Path, files: Mapping[str, Sequence[Path]], settings: Settings) -> RawData:
    """`files` are by part. Users are numbered in sorted order. Only images have a scale."""
    users = {part: _read_users(paths) for part, paths in files.items()}
    names = sorted(users["train"])
    if not names:
        raise data_error(where, "it has no samples")
    first = users["train"][names[0]]
    is_text, are_images = first[0].dtype == np.int32, first[0].dtype == object
    parts, owners = dict[str, Part](), dict[str, Array]()
    for part, found in users.items():
        order = sorted(found)
        for user in order:
            if (other := found[user][0].shape[1:]) != first[0].shape[1:]:
                shapes = f"{format_shape(other)}, but those of {show(names[0])} are {format_shape(first[0].shape[1:])}"
                raise data_error(where, f"the samples of user {show(user)} are {shapes}")
            if (found[user][0].dtype == object) != are_images:
                raise data_error(where, f"only one of the users {show(user)} and {show(names[0])} has images")
        if order:
            parts[part] = _joined([found[user][0] for user in order]), _joined([found[user][1] for user in order])
        if order == names:
            owners[part] = np.repeat(np.arange(len(order)), [len(found[user][1]) for user in order])
    kind, warnings = "characters, by their ASCII codes" if is_text else "numbers", []
    if are_images:
        x = read_images([ImageFile(path, path) for paths, _ in parts.values() for path in paths], settings)
        xs = np.split(x, np.cumsum([len(y) for _, y in parts.values()])[:-1])
        parts = {part: (x, y) for x, (part, (_, y)) in zip(xs, parts.items(), strict=True)}
        kind = f"pixels from {first[0][0].parent}, which are divided by 255"
    if is_text and settings.builtin_model:
        warnings.append("a built-in model takes characters' codes for amounts; give your own, with an embedding")
    samples = counted(sum(len(y) for _, y in parts.values()), "sample")
    shape = format_shape(parts["train"][0].shape[1:])
    return RawData(
        parts["train"],
        parts.get("test"),
        owners["train"],
        owners.get("test"),
        validation=parts.get("validation"),
        val_owners=owners.get("validation"),
        scale=255.0 if are_images else None,
        classes=CHARACTERS if first[1].dtype == np.int32 else 0,
        owner_names=tuple(names),
        notes=(
            f"read {where}: {samples} in LEAF's layout, each of {shape} {kind}",
            f"clients: its {counted(len(names), 'user')}: {listed(names)}",
        ),
        warnings=tuple(warnings),
    )


def _joined(arrays: list[Array]) -> Array:
    is_float = any(each.dtype.kind == "f" for each in arrays) and all(each.dtype.kind != "U" for each in arrays)
    return np.concatenate(arrays, dtype=np.float32 if is_float else None)


def _read_users(paths: Sequence[Path]) -> dict[str, Part]:
    """Those that have samples."""
    users: dict[str, Part] = {}
    rows = size = 0
    for path in paths:
        content = _read_json(path)
        if not isinstance(content, dict) or not isinstance(by_user := content.get("user_data"), dict):
            raise data_error(path, f"it is JSON, but {_FORM}; save a table as CSV, Parquet or JSON lines")
        declared = _declared_sizes(path, content)
        for user, samples in by_user.items():
            x, y = (samples.get(key) if isinstance(samples, dict) else None for key in "xy")
            if not isinstance(x, list) or not isinstance(y, list):
                raise data_error(path, f'user {show(user)} needs the lists "x" and "y"')
            if len({len(x), len(y), declared.get(user, len(x))}) > 1:
                sizes = f"{len(x):,} of x and {len(y):,} of y, and num_samples says {declared.get(user, 'nothing')}"
                raise data_error(path, f"user {show(user)} has {sizes}")
            if not x:
                continue
            part = read_samples(path, user, x, y)
            rows, size = rows + len(x), size + part[0].size * (4 if part[0].dtype.kind == "f" else 8)
            _limits.check_array(path, "with the files before it, its data", (rows, size // rows), 1)
            if user in users:
                raise data_error(path, f"user {show(user)} is also in another file of this part")
            users[user] = part
    return users


def _declared_sizes(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    users, sizes = content.get("users", list(content["user_data"])), content.get("num_samples")
    if not isinstance(users, list) or (odd := set(map(str, users)) ^ content["user_data"].keys()):
        found = f"only one has {show(min(odd))}" if isinstance(users, list) else "the first is no list"
        raise data_error(path, f'"users" and "user_data" must name the same users, but {found}')
    is_usable = isinstance(sizes, list) and all(isinstance(size, int) for size in sizes)
    return dict(zip(map(str, users), sizes or (), strict=False)) if is_usable else {}


def _read_json(path: Path) -> object:
    too_large = data_error(path, f"it holds more than the limit of {_limits.JSON_BYTES:,} bytes; split it by users")
    if path.stat().st_size > _limits.JSON_BYTES:
        raise too_large
    with unpacked(path) as stream:
        size = 0
        while chunk := stream.read(1 << 22):  # A gzipped file is measured before any of it is kept.
            if (size := size + len(chunk)) > _limits.JSON_BYTES:
                raise too_large
        stream.seek(0)
        try:
            return json.loads(read_up_to(stream, size).decode("utf-8-sig"))
        except UnicodeError:
            raise data_error(path, "its encoding is not UTF-8, as that of JSON must be") from None
        except (ValueError, RecursionError) as error:
            raise data_error(path, f"it is not valid JSON: {error}") from None
