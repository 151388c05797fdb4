"""CSV files. The rows are read a block at a time, so that memory follows the numbers and not their text."""

import math
import operator
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pbbackend.data._arrays import Array, RawData
from pbbackend.data._csv_columns import Columns, ColumnSettings
from pbbackend.data._csv_labels import TextColumn
from pbbackend.data._csv_numbers import Numbers
from pbbackend.data._csv_rows import Row, Rows
from pbbackend.data._errors import data_error
from pbbackend.data._limits import check_array
from pbbackend.data._streams import reading

_BLOCK_CELLS = 1 << 16
_SMALLEST_IMAGE_SIDE = 8


def read_csv(path: Path, choices: ColumnSettings) -> RawData:
    with reading(path):
        return _Table(Rows(path), choices).read()


class _Table:
    def __init__(self, rows: Rows, choices: ColumnSettings) -> None:
        self._rows = rows
        self._choices = choices
        self._columns = Columns(rows, choices)
        self._numbers = Numbers(self._numeric_cells, rows.separator)

    def read(self) -> RawData:
        columns, path = self._columns, self._rows.path
        check_array(path, "the table", (self._rows.lines, len(columns.features)), np.float32().itemsize)
        labels = TextColumn(columns, columns.label)
        clients = None if columns.client is None else TextColumn(columns, columns.client)
        x = np.concatenate([self._convert(block) for block in self._blocks(labels, clients)])
        y = labels.as_labels(self._numbers, wants_quantity=self._choices.wants_quantity)
        side = math.isqrt(x.shape[1])
        is_images = x.dtype == np.uint8 and side >= _SMALLEST_IMAGE_SIDE and side * side == x.shape[1]
        if columns.is_label_assumed:
            self._check_last_is_label(x, y.values, is_images=is_images)
        owners = None if clients is None else clients.as_names()
        return RawData(
            (x.reshape(-1, 1, side, side) if is_images else x.astype(np.float32, copy=False), y.values),
            owners=None if owners is None else owners.values,
            scale=max(float(x.max()), 1.0),
            class_names=y.names,
            feature_names=None if is_images else columns.feature_names(),
            owner_names=None if owners is None else owners.names,
            standardize=True,
        )

    def _samples(self) -> Iterator[Row]:
        columns = self._columns
        for row in self._rows:
            if row.line >= columns.first_line:
                columns.check_width(row)
                for at in columns.blank:
                    if row.cells[at].strip():
                        raise columns.cell_error(row.line, at, row.cells[at], "in a column that starts empty")
                yield row

    def _numeric_cells(self) -> Iterator[tuple[int, str]]:
        places = [*self._columns.features, self._columns.label]
        return ((row.line, row.cells[at]) for row in self._samples() for at in places)

    def _blocks(self, *texts: TextColumn | None) -> Iterator[list[Row]]:
        block: list[Row] = []
        cells = 0
        for row in self._samples():
            for column in filter(None, texts):
                column.add(row)
            block.append(row)
            if (cells := cells + len(row.cells)) >= _BLOCK_CELLS:
                yield block
                block, cells = [], 0
        if block:
            yield block

    def _convert(self, block: list[Row]) -> Array:
        """The block's features, as bytes if they all are: pixels then take a quarter of the memory."""
        first, *others = places = self._columns.features
        pick = operator.itemgetter(*places) if others else operator.itemgetter(slice(first, first + 1))
        values = self._numbers.read_plain([pick(row.cells) for row in block])
        if values is None:
            values = np.array([[self._number(row, at) for at in places] for row in block])
        as_bytes = values.clip(0, 255).astype(np.uint8)
        return as_bytes if np.array_equal(as_bytes, values) else values.astype(np.float32)

    def _number(self, row: Row, at: int) -> float:
        try:
            return self._numbers.read(row.cells[at])
        except ValueError as error:
            raise self._columns.cell_error(row.line, at, row.cells[at], str(error)) from None

    def _check_last_is_label(self, x: Array, y: Array, *, is_images: bool) -> None:
        """MNIST's files have the label first, often with no header. Their last column is a corner, mostly blank."""
        columns = self._columns
        if is_images and 2 * np.count_nonzero(y) < len(y) <= 2 * np.count_nonzero(x[:, 0]):
            what = f"looks like a pixel; set data.label to {columns.config_name(columns.features[0])}, or to"
            what += f" {columns.config_name(columns.label)} if it is the label"
        elif len(y) > 1 and (y == y[0]).all():
            what = "is the same in every row; set data.label"
        else:
            return
        raise data_error(
            self._rows.path, f"the label would be the last, {columns.describe(columns.label)}, which {what}"
        )
