"""One user's "x" and "y" in LEAF's files, as arrays. Only characters are int32, and only images' paths are objects."""

import html
import os
from pathlib import Path
from typing import Any

import numpy as np

from pbbackend._util.wording import show
from pbbackend.data._arrays import Array, Part
from pbbackend.data._errors import data_error
from pbbackend.data._kinds import is_image

CHARACTERS = 128  # A character is its ASCII code, and any other is 0.
_TWEET_CHARACTERS = 140
_TWEET_FIELD = 4  # After the id, the date, the query and the user.
_IMAGE_FOLDERS = ("raw/img_align_celeba", "raw/img_align_celeba/img_align_celeba", "images", ".")
_OWN_CODE = 'read them in your own code, as docs/data.md shows for LEAF, and set data.source = "own.py:make"'


def read_samples(path: Path, user: str, x: list[Any], y: list[Any]) -> Part:
    are_texts = all(isinstance(each, str) for each in x)
    if are_texts and is_image(Path(x[0])):
        folder = _folder_of(x[0], path)
        return np.array([folder / name for name in x], object), _labels(path, user, y)
    if are_texts and len(set(map(len, x))) == 1 and x[0]:
        return _codes(x), _labels(path, user, y, may_be_characters=True)
    if all(map(_is_tweet, x)):
        tweets = [html.unescape(each[_TWEET_FIELD])[:_TWEET_CHARACTERS].ljust(_TWEET_CHARACTERS, "\0") for each in x]
        return _codes(tweets), _labels(path, user, y)
    if (array := _numbers(x)) is not None:
        return array.astype(np.float32) if array.dtype.kind == "f" else array, _labels(path, user, y)
    first = x[0]
    while isinstance(first, list) and first:
        first = first[0]
    if are_texts or (isinstance(x[0], list) and isinstance(first, str)):
        what = f"which is text that needs a vocabulary; to number the words, {_OWN_CODE}"
    else:
        what = f"but must be lists of numbers, all of one length; if they are not, {_OWN_CODE}"
    raise data_error(path, f'the "x" of user {show(user)} starts with {show(x[0])}, {what}')


def _folder_of(image: str, path: Path) -> Path:
    places = [base / name for base in path.absolute().parents[:2] for name in _IMAGE_FOLDERS]
    if (found := next((place for place in places if os.path.isfile(place / image)), None)) is None:
        where = f"{_IMAGE_FOLDERS[0]} or images, beside this file or beside its folder"
        raise data_error(path, f"it names images such as {show(image)}, which is not found; put them in {where}")
    return found


def _is_tweet(sample: object) -> bool:
    if not isinstance(sample, list) or len(sample) not in (5, 6) or not all(isinstance(each, str) for each in sample):
        return False
    return bool(sample[0].isdecimal() and ":" in sample[1])


def _codes(texts: list[str]) -> Array:
    codes = np.array(texts).view(np.int32).reshape(len(texts), -1)
    return np.where(codes < CHARACTERS, codes, 0).astype(np.int32)


def _labels(path: Path, user: str, y: list[Any], *, may_be_characters: bool = False) -> Array:
    if all(isinstance(each, str) for each in y):
        return _codes(y)[:, 0] if may_be_characters and set(map(len, y)) == {1} else np.array(y)
    if (array := _numbers(y)) is None or array.ndim > 1:
        what = f"must have a number or a text for each sample; if it has not, {_OWN_CODE}"
        raise data_error(path, f'the "y" of user {show(user)} {what}')
    return array


def _numbers(values: list[Any]) -> Array | None:
    try:
        array = np.array(values)
    except ValueError:  # Lists of different lengths.
        return None
    return array if array.dtype.kind in "biuf" else None
