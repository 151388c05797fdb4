"""The IDX files of MNIST and its look-alikes.

A file is two zero bytes, an element type, the number of dimensions, a big-endian uint32 for each, and the elements.
"""

import gzip
import io
import math
import os
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pbbackend._util.wording import nearest, normalize_name
from pbbackend.data._dataset import Dataset
from pbbackend.data._errors import data_error, format_shape
from pbbackend.data._limits import check_array
from pbbackend.data._streams import read_up_to, unpacked
from pbbackend.errors import DataError

_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_GZIP_BEST_RATIO = 1032  # Deflate spends at least two bits on a match of at most 258 bytes.
_UINT8 = 0x08
_ELEMENT_TYPES = {_UINT8: "uint8", 0x09: "int8", 0x0B: "int16", 0x0C: "int32", 0x0D: "float32", 0x0E: "float64"}


def read_idx_folder(folder: Path) -> Dataset:
    train_images, train_labels, test_images, test_labels = _find_files(folder)
    train_x, train_y = _read_part(train_images, train_labels)
    test_x, test_y = _read_part(test_images, test_labels)
    if test_x.shape[2:] != train_x.shape[2:]:
        raise data_error(
            test_images,
            f"its images are {format_shape(test_x.shape[2:])}, "
            f"but those of {train_images.name} are {format_shape(train_x.shape[2:])}",
        )
    classes = int(max(train_y.max(), test_y.max())) + 1
    sizes = f"{len(train_y):,} training and {len(test_y):,} test images of {format_shape(train_x.shape[2:])}"
    note = f"read {train_images.parent}: {sizes} in {classes} classes, which are divided by 255"
    return Dataset(train_x, train_y, test_x, test_y, scale=255.0, classes=classes, notes=(note,))


def has_idx_files(folder: Path) -> bool:
    return bool(_match(_likeliest_files(folder)))


def _likeliest_files(folder: Path) -> list[Path]:
    """Those of one place, so that two data sets are never mixed."""
    try:
        places = [folder, *(path for path in folder.iterdir() if normalize_name(path.name) == "raw" and path.is_dir())]
        return max(([path for path in sorted(place.iterdir()) if path.is_file()] for place in places), key=_count)
    except OSError as error:
        raise data_error(folder, f"cannot read the folder: {error.strerror}") from None


def _find_files(folder: Path) -> list[Path]:
    files = _likeliest_files(folder)
    found = _match(files)
    if missing := [name for name in _FILES if name not in found]:
        others = [path.name for path in files if path not in found.values()]
        table = next(
            (name for name in others if name.lower().endswith((".csv", ".tsv", ".csv.gz", ".xlsx", ".npz"))), None
        )
        hint = "" if found else "; nor has it images by class, LEAF's JSON, or a Hugging Face data set"
        hint = f"{hint}; to read {table}, name that file" if table else hint
        if near := nearest(missing[0], others):
            hint = f"; the nearest is {near}"
        raise data_error(folder, f"cannot find {', '.join(missing)} (plain or .gz), here or in raw/{hint}")
    return [found[name] for name in _FILES]


def _count(files: list[Path]) -> int:
    return len(_match(files))


def _match(files: list[Path]) -> dict[str, Path]:
    by_name = {normalize_name(path.name).replace(".idx", "-idx"): path for path in files}
    return {name: path for name in _FILES if (path := by_name.get(name) or by_name.get(f"{name}.gz"))}


def _read_part(images: Path, labels: Path) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    y = _read_array(labels, dimensions=1)
    x = _read_array(images, dimensions=3)
    if len(x) != len(y):
        raise data_error(images, f"it holds {len(x):,} images, but {labels.name} holds {len(y):,} labels")
    return x.reshape(len(x), 1, *x.shape[1:]), y.astype(np.int64)


def _read_array(path: Path, *, dimensions: int) -> NDArray[np.uint8]:
    with unpacked(path) as stream:
        shape = _read_header(path, stream, dimensions)
        size, file_bytes = math.prod(shape), os.fstat(stream.fileno()).st_size
        if size > (file_bytes * _GZIP_BEST_RATIO if isinstance(stream, gzip.GzipFile) else file_bytes - stream.tell()):
            raise _too_short(path, shape, f"the whole file is only {file_bytes:,} bytes")
        check_array(path, "its array", shape, 1)
        elements = read_up_to(stream, size + 1)  # Reaching the end is also what makes gzip verify its checksum.
    if len(elements) < size:
        raise _too_short(path, shape, f"only {len(elements):,} follow")
    if len(elements) > size:
        raise data_error(path, f"damaged: it goes on after the {size:,} bytes that its header declares")
    return np.frombuffer(elements, dtype=np.uint8).reshape(shape)


def _read_header(path: Path, stream: io.BufferedIOBase, dimensions: int) -> tuple[int, ...]:
    layout = struct.Struct(f">4x{dimensions}I")
    header = stream.read(layout.size)
    if len(header) >= 4:
        if header[:2] != b"\0\0" or header[2] not in _ELEMENT_TYPES:
            raise data_error(path, f"not an IDX file: it starts with {header!r}")
        if header[2] != _UINT8:
            raise data_error(path, f"its elements are {_ELEMENT_TYPES[header[2]]}, but only uint8 is supported")
        if header[3] != dimensions:
            content = "labels" if dimensions == 1 else "images"
            raise data_error(path, f"its array is {header[3]}-dimensional, but {content} are {dimensions}-dimensional")
    if len(header) < layout.size:
        raise data_error(path, f"truncated: it ends after {len(header)} of the {layout.size} bytes of its header")
    shape: tuple[int, ...] = layout.unpack(header)
    if 0 in shape:
        raise data_error(path, f"it holds no data: its shape is {format_shape(shape)}")
    return shape


def _too_short(path: Path, shape: tuple[int, ...], found: str) -> DataError:
    declared = f"{math.prod(shape):,} bytes (shape {format_shape(shape)})"
    return data_error(path, f"truncated or damaged: its header declares {declared}, but {found}")
