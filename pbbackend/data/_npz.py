"""NumPy's .npz archives. They are read here because `np.load` allocates whatever a header claims."""

import io
import math
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from pbbackend.data._arrays import Array, Part, RawData, stored_dtype
from pbbackend.data._errors import data_error, format_shape
from pbbackend.data._limits import check_array
from pbbackend.data._streams import read_up_to, reading

_LAYOUTS = (
    (("train_x", "train_y"), ("test_x", "test_y")),
    (("x_train", "y_train"), ("x_test", "y_test")),
    (("x", "y"), ("test_x", "test_y")),
)
_LONGEST_HEADER_BYTES = 1 << 14
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, SyntaxError, tokenize.TokenError)


def read_npz(path: Path) -> RawData:
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            return _Archive(path, archive).read()
    except _DAMAGE as error:
        raise data_error(path, f"not an .npz file, or a damaged one ({error})") from None


class _Archive:
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self._path = path
        self._archive = archive
        self._members = {info.filename.lower().removesuffix(".npy"): info for info in archive.infolist()}

    def read(self) -> RawData:
        names = self._members.keys()
        for train, test in _LAYOUTS:
            if names & train:
                # A test part under another layout's names would otherwise go unnoticed.
                test = next((pair for pair in (test, *(other for _, other in _LAYOUTS)) if names & pair), test)
                return RawData(
                    self._part(*train),
                    self._part(*test) if names & test else None,
                    self._array("clients") if "clients" in names else None,
                )
        raise data_error(
            self._path,
            f"it holds {', '.join(list(names)[:8]) or 'nothing'}, "
            "but needs train_x and train_y, x_train and y_train, or x and y",
        )

    def _part(self, x: str, y: str) -> Part:
        for present, absent in ((x, y), (y, x)):
            if absent not in self._members:
                raise data_error(self._path, f"it holds {present}, but no {absent}")
        return self._array(x), self._array(y)

    def _array(self, name: str) -> Array:
        npy, member = np.lib.format, self._members[name]
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile unpacks others unbounded.
            raise data_error(
                self._path, f"{name} is compressed as numpy never does; save it with numpy.savez_compressed"
            )
        with self._archive.open(member) as stream:
            start = io.BytesIO(stream.read(_LONGEST_HEADER_BYTES))  # numpy would read as long a header as is claimed.
            read_header = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
            shape, is_fortran, dtype = read_header(start)
            if dtype.hasobject:
                raise data_error(self._path, f"{name} holds pickled objects, which are never read; save a plain array")
            size, held = math.prod(shape) * dtype.itemsize, member.file_size - start.tell()
            if held != size:
                found = f"only {held:,}" if held < size else "more"
                raise data_error(
                    self._path, f"damaged: {name} declares {size:,} bytes ({format_shape(shape)}), but {found} follow"
                )
            check_array(self._path, name, shape, max(dtype.itemsize, stored_dtype(dtype).itemsize))
            content = read_up_to(stream, size, start.read())
        return np.frombuffer(content, dtype=dtype).reshape(shape, order="F" if is_fortran else "C")
