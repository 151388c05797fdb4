"""The JSON files of LEAF (Caldas et al., 2018), which have each user's samples."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pbbackend._util.wording import counted, listed, show
from pbbackend.data import _limits
from pbbackend.data._arrays import Array, Part, RawData
from pbbackend.data._errors import data_error, format_shape
from pbbackend.data._streams import read_up_to, unpacked

_CHARACTERS = 128  # A character is its ASCII code, and any other is 0.
_FORM = 'LEAF\'s has "users", "num_samples" and "user_data"'


def read_leaf(where: Path, files: Mapping[str, Sequence[Path]]) -> RawData:
    """`files` are by part. Users are numbered in sorted order."""
    users = {part: _read_users(paths) for part, paths in files.items()}
    names = sorted(users["train"])
    if not names:
        raise data_error(where, "it has no samples")
    first = users["train"][names[0]]
    parts, owners = dict[str, Part](), dict[str, Array]()
    for part, found in users.items():
        order = sorted(found)
        for user in order:
            if (shape := found[user][0].shape[1:]) != first[0].shape[1:]:
                shapes = f"{format_shape(shape)}, but those of {show(names[0])} are {format_shape(first[0].shape[1:])}"
                raise data_error(where, f"the samples of user {show(user)} are {shapes}")
        if order:
            parts[part] = _joined([found[user][0] for user in order]), _joined([found[user][1] for user in order])
        if order == names:
            owners[part] = np.repeat(np.arange(len(order)), [len(found[user][1]) for user in order])
    is_text = first[0].dtype == np.int32
    kind = "characters, by their ASCII codes" if is_text else "numbers"
    samples = counted(sum(len(y) for _, y in parts.values()), "sample")
    return RawData(
        parts["train"],
        parts.get("test"),
        owners["train"],
        owners.get("test"),
        validation=parts.get("validation"),
        val_owners=owners.get("validation"),
        classes=_CHARACTERS if first[1].dtype == np.int32 else 0,
        owner_names=tuple(names),
        notes=(
            f"read {where}: {samples} in LEAF's layout, each of {format_shape(first[0].shape[1:])} {kind}",
            f"clients: its {counted(len(names), 'user')}: {listed(names)}",
        ),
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
            part = _inputs(path, user, x), _labels(path, user, y, is_text=isinstance(x[0], str))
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


def _codes(texts: list[str]) -> Array:
    codes = np.array(texts).view(np.int32).reshape(len(texts), -1)
    return np.where(codes < _CHARACTERS, codes, 0).astype(np.int32)


def _inputs(path: Path, user: str, x: list[Any]) -> Array:
    if all(isinstance(each, str) for each in x):
        if len(set(map(len, x))) == 1 and x[0] and not x[0].lower().endswith((".jpg", ".jpeg", ".png")):
            return _codes(x)
    elif (array := _numbers(x)) is not None:
        return array.astype(np.float32) if array.dtype.kind == "f" else array
    what = "lists of numbers, or texts, all of one length; read other samples in your own code"
    raise data_error(path, f'the "x" of user {show(user)} starts with {show(x[0])}, but must be {what}')


def _labels(path: Path, user: str, y: list[Any], *, is_text: bool) -> Array:
    if all(isinstance(each, str) for each in y):
        return _codes(y)[:, 0] if is_text and set(map(len, y)) == {1} else np.array(y)
    if (array := _numbers(y)) is None or array.ndim > 1:
        raise data_error(path, f'the "y" of user {show(user)} must have a number or a text for each sample')
    return array


def _numbers(values: list[Any]) -> Array | None:
    try:
        array = np.array(values)
    except ValueError:  # Lists of different lengths.
        return None
    return array if array.dtype.kind in "biuf" else None
