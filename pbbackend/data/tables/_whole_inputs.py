"""A column whose cells are whole inputs: images, or lists of numbers, as Hugging Face data sets have them."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from pbbackend.data._arrays import Array
from pbbackend.data._errors import data_error
from pbbackend.data._images import ImageFile, read_images
from pbbackend.data._settings import Settings
from pbbackend.data.tables._roles import Roles
from pbbackend.data.tables._table import Column, setting


def input_column(roles: Roles, settings: Settings) -> Column | None:
    found = [column for column in roles.features if holds_images(column) or _holds_arrays(column)]
    if len(found) > 1:
        others = setting("ignore", settings.ignore, *(column.in_config for column in found[1:]))
        raise data_error(found[0].table.where, f"{found[0]} and {found[1]} could each be the input; set {others}")
    return found[0] if found else None


def holds_images(column: Column) -> bool:
    kind = column.values.type
    return bool(pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"})


def read_inputs(columns: Sequence[Column], settings: Settings) -> list[Array]:
    """The same column of each part."""
    if not holds_images(columns[0]):
        return list(map(_read_arrays, columns))
    images = read_images([each for column in columns for each in _image_files(column)], settings)
    return np.split(images, np.cumsum([len(column.values) for column in columns[:-1]], dtype=np.int64))


def _image_files(column: Column) -> list[ImageFile]:
    files = []
    where = Path(str(column.table.where))
    for row, cell in enumerate(column.values.to_pylist()):
        name = f"{where}, row {row + 1}"
        if cell and cell["bytes"]:
            files.append(ImageFile(name, io.BytesIO(cell["bytes"])))
        elif cell and cell["path"]:
            files.append(ImageFile(name, (where if where.is_dir() else where.parent) / cell["path"]))
        else:
            raise data_error(name, f"{column} has no image")
    return files


def _is_list(kind: object) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _holds_arrays(column: Column) -> bool:
    kind = column.values.type
    while _is_list(kind):
        kind = kind.value_type
    return column.is_compound and bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _read_arrays(column: Column) -> Array:
    values, shape = column.values.combine_chunks(), [len(column.values)]
    while _is_list(values.type):
        lengths = values.value_lengths().unique().to_pylist()
        if len(lengths) > 1 or values.null_count:
            remedy = "pad them, or load the data in your own code with a collate function"
            raise data_error(column.table.where, f"the lists of {column} differ in length; {remedy}")
        shape.append(lengths[0])
        values = values.flatten()
    if not _holds_arrays(column) or values.null_count:
        raise data_error(column.table.where, f"{column} must hold lists of numbers, with no gaps")
    return np.array(values.to_numpy()).reshape(shape)
