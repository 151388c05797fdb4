"""NumPy's .npz archives. Each array's header is checked first, because numpy allocates whatever that claims."""

import io
import math
import re
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from pbbackend._util.wording import listed
from pbbackend.data._arrays import Array, Part, RawData, stored_dtype
from pbbackend.data._errors import data_error, format_shape
from pbbackend.data._limits import check_array
from pbbackend.data._streams import reading

# The names of a part's inputs and labels. The third are MedMNIST's.
_NAMES = (("{}_x", "{}_y"), ("x_{}", "y_{}"), ("{}_images", "{}_labels"))
_NAMES_OF_ALL = (("x", "y"), ("images", "labels"), ("data", "target"))
_IN_FIRST_RELEASE = re.compile(r"[xy]|(train|test)_[xy]|[xy]_(train|test)|clients")
_LONGEST_HEADER_BYTES = 1 << 14
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, SyntaxError, tokenize.TokenError)


def read_npz(path: Path, *, needs_training_part: bool = True, is_first_release: bool = False) -> RawData:
    """Without `needs_training_part`, a file with only a test part gives that as its samples."""
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            return _Archive(path, archive, is_first_release).read(needs_training_part)
    except _DAMAGE as error:
        raise data_error(path, f"not an .npz file, or a damaged one ({error})") from None


def _names_of(*words: str) -> list[tuple[str, str]]:
    return [(x.format(word), y.format(word)) for word in words for x, y in _NAMES]


class _Archive:
    def __init__(self, path: Path, archive: zipfile.ZipFile, is_first_release: bool) -> None:
        self._path = path
        self._archive = archive
        self._members = {info.filename.lower().removesuffix(".npy"): info for info in archive.infolist()}
        if is_first_release:
            self._members = {name: info for name, info in self._members.items() if _IN_FIRST_RELEASE.fullmatch(name)}
        self._used: list[str] = []

    def read(self, needs_training_part: bool) -> RawData:
        train, test = self._part([*_names_of("train"), *_NAMES_OF_ALL]), self._part(_names_of("test"))
        if train is None and not needs_training_part:
            train, test = test, None
        if train is None:
            wanted = "train_x and train_y, x_train and y_train, train_images and train_labels, or x and y"
            raise data_error(self._path, f"it holds {listed(list(self._members)) or 'nothing'}, but needs {wanted}")
        validation = self._part(_names_of("val", "valid", "validation"))
        owners = self._array("clients") if "clients" in self._members else None
        unused = [name for name in self._members if name not in self._used]
        notes = [f"read {self._path}: {', '.join(self._used)}, with samples of {format_shape(train[0].shape[1:])}"]
        notes += [
            f"label: {self._used[1]}",
            "clients: none are named" if owners is None else "clients: the array clients",
        ]
        notes += [f"left out: {listed(unused)} (not a known name)"] if unused else []
        return RawData(train, test, owners, validation=validation, notes=tuple(notes))

    def _part(self, pairs: list[tuple[str, str]]) -> Part | None:
        for x, y in pairs:
            if x in self._members and y in self._members:
                return self._array(x), self._array(y)
        for x, y in pairs:
            for present, absent in ((x, y), (y, x)):
                if present in self._members:
                    raise data_error(self._path, f"it holds {present}, but no {absent}")
        return None

    def _array(self, name: str) -> Array:
        npy, member = np.lib.format, self._members[name]
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile unpacks others unbounded.
            raise data_error(
                self._path, f"{name} is compressed as numpy never does; save it with numpy.savez_compressed"
            )
        with self._archive.open(member) as stream:
            start = io.BytesIO(stream.read(_LONGEST_HEADER_BYTES))  # numpy would read as long a header as is claimed.
            read_header = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(start)
            if dtype.hasobject:
                remedy = "save it with .astype(float) or .astype(str), or give the table itself"
                raise data_error(self._path, f"{name} holds pickled objects, which are never read; {remedy}")
            size, held = math.prod(shape) * dtype.itemsize, member.file_size - start.tell()
            if held != size:
                found = f"only {held:,}" if held < size else "more"
                raise data_error(
                    self._path, f"damaged: {name} declares {size:,} bytes ({format_shape(shape)}), but {found} follow"
                )
            check_array(self._path, name, shape, max(dtype.itemsize, stored_dtype(dtype).itemsize))
            stream.seek(0)
            self._used.append(name)
            return npy.read_array(stream, allow_pickle=False)
