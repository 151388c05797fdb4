"""Fitting `Columns` and the scaling on the training rows, and applying them to a table."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pbbackend._util.wording import counted, show
from pbbackend.data import _limits
from pbbackend.data._arrays import Array
from pbbackend.data._dataset import Scaling
from pbbackend.data._errors import data_error
from pbbackend.data.columns import CategoryFeature, Columns, Floats, NumberFeature
from pbbackend.data.tables._labels import sort_key
from pbbackend.data.tables._numbers import read_numbers
from pbbackend.data.tables._table import Column
from pbbackend.data.tables._threads import in_threads

_BLOCK_CELLS = 1 << 18  # Of the input. So many stay in the processor's cache.
_BLOCK_ROWS = 1 << 15
_SMALLEST_IMAGE_SIDE = 8
_PIXEL_NAME = re.compile(r"((.*[ _.])?(pixels?|pix|px|p)[ _.-]?)?\d+([x_,]\d+)?|", re.IGNORECASE)


@dataclass(frozen=True)
class Cells:
    """The features of one table. `numbers` has a row for each number feature, with NaN for a gap."""

    numbers: Floats
    categories: Sequence[Column]

    @classmethod
    def read(cls, numbers: Sequence[Column], categories: Sequence[Column]) -> "Cells":
        matrix = np.empty((len(numbers), len([*numbers, *categories][0].values)), np.float32)
        in_threads(lambda at: read_numbers(numbers[at], matrix[at]), range(len(numbers)), rows=matrix.shape[1])
        return cls(matrix, categories)

    def image_side(self, columns: Sequence[Column], *, by_any_name: bool) -> int | None:
        """If the features are the pixels of a square image."""
        side = math.isqrt(len(columns))
        if self.categories or side < _SMALLEST_IMAGE_SIDE or side * side != len(columns):
            return None
        if not by_any_name and not are_named_like_pixels(columns):
            return None
        return side if all(map(are_bytes, self.numbers)) else None


def are_named_like_pixels(columns: Sequence[Column]) -> bool:
    side = math.isqrt(len(columns))
    is_square = side >= _SMALLEST_IMAGE_SIDE and side * side == len(columns)
    return is_square and all(_PIXEL_NAME.fullmatch(column.name) for column in columns)


def are_bytes(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 255) & (values == np.rint(values))).all())


def fit(cells: Cells, numbers: Sequence[Column], label: Column, rows: Array) -> tuple[Columns, Scaling]:
    """`rows` are the training rows. A gap is filled with the mean, and flags are not scaled."""
    table = label.table
    moments = in_threads(lambda values: _moments(values.take(rows)), list(cells.numbers), rows=len(rows))
    names = in_threads(lambda column: _names_in(column, rows), cells.categories, rows=len(rows))
    columns = Columns(
        header=[column.name for column in table.columns],
        label=label.place,
        numbers=[
            NumberFeature(place=column.place, fill=mean, has_gaps=has_gaps)
            for column, (mean, _, has_gaps) in zip(numbers, moments, strict=True)
        ],
        categories=[
            CategoryFeature(place=column.place, names=each)
            for column, each in zip(cells.categories, names, strict=True)
        ],
        decimal=table.decimal,
        missing=table.gaps.extra,
    )
    mean, deviation = np.zeros(columns.width, np.float32), np.ones(columns.width, np.float32)
    mean[: len(moments)], deviation[: len(moments)] = [each[0] for each in moments], [each[1] for each in moments]
    return columns, (mean, deviation)


def _moments(values: Floats) -> tuple[float, float, bool]:
    """The mean, the deviation, and whether there are gaps. It changes `values`."""
    total = values.sum(dtype=np.float64)
    if has_gaps := bool(np.isnan(total)):
        values = values[~np.isnan(values)]
        total = values.sum(dtype=np.float64)
    mean = np.float32(total / max(len(values), 1))
    values -= mean
    variance = np.einsum("i,i->", values, values, dtype=np.float64) / max(len(values), 1)
    return float(mean), math.sqrt(variance) if variance > 1e-60 else 1.0, has_gaps


def _texts_of(column: Column) -> list[str]:
    if names := column.class_names:
        return [names[int(text)] if text.isdecimal() and int(text) < len(names) else "" for text in column.cells.texts]
    return column.cells.texts


def _names_in(column: Column, rows: Array) -> list[str]:
    texts, is_gap = _texts_of(column), column.table.gaps.among_names
    is_present = np.zeros(len(texts), np.bool_)
    for start in range(0, len(rows), _BLOCK_ROWS):
        is_present[column.cells.codes.take(rows[start : start + _BLOCK_ROWS])] = True
        if is_present.all():
            break
    names = {"" if is_gap(texts[at]) else texts[at] for at in np.flatnonzero(is_present)}
    return sorted(names, key=lambda name: (not name, sort_key(name)))


class Encoder:
    def __init__(self, cells: Cells, columns: Columns, scaling: Scaling | None, where: object) -> None:
        _limits.check_array(where, "the encoded table", (cells.numbers.shape[1], columns.width), 4)
        self._cells = cells
        self._columns = columns
        self._scaling = scaling
        self._where = where
        self._lookups = [columns.codes_of(at, _texts_of(column)) for at, column in enumerate(cells.categories)]

    def floats(self, rows: Array) -> Floats:
        columns, count = self._columns, len(self._columns.numbers)
        x = np.zeros((len(rows), columns.width), np.float32)
        step = max(_BLOCK_CELLS // columns.width, 64)
        scaling = self._scaling and (self._scaling[0][:count, None], self._scaling[1][:count, None])

        def encode(start: int) -> None:
            block = rows[start : start + step]
            codes = [
                lookup.take(column.cells.codes.take(block))
                for lookup, column in zip(self._lookups, self._cells.categories, strict=True)
            ]
            columns.encode(self._cells.numbers.take(block, axis=1), codes, x[start : start + step], scaling)

        in_threads(encode, range(0, len(rows), step), rows=len(rows))
        return x

    def pixels(self, rows: Array, shape: Sequence[int]) -> Array:
        if not all(map(are_bytes, self._cells.numbers)):
            raise data_error(self._where, "its features must be pixels, which are whole numbers from 0 to 255")
        return np.ascontiguousarray(self._cells.numbers.astype(np.uint8).T[rows]).reshape(-1, *shape)

    def unseen(self) -> list[str]:
        """A line for each feature with values that no training row has."""
        lines = []
        for lookup, column in zip(self._lookups, self._cells.categories, strict=True):
            if (is_unseen := lookup < 0).any():
                rows, text = int(column.cells.counts[is_unseen].sum()), _texts_of(column)[int(np.argmax(is_unseen))]
                found = f"a value that no training row has, such as {show(text)}, in {counted(rows, 'row')}"
                lines.append(f"{column.title} has {found}: it counts as none of the categories")
        return lines
