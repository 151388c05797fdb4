"""A CSV file as rows of text: its encoding, its size and its separator."""

import codecs
import contextlib
import csv
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pbbackend.data import _limits
from pbbackend.data._csv_encodings import code_page, unicode_encoding
from pbbackend.data._csv_numbers import is_number
from pbbackend.data._errors import data_error
from pbbackend.data._streams import unpacked
from pbbackend.errors import DataError

_SEPARATORS = "\t;|,"  # The comma is last, because in a file with one of the others it is a decimal mark.
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_HEAD_ROWS = 200
_HEAD_CHARACTERS = 1 << 16
_CHUNK_BYTES = 4 << 20
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive; save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV",
    b"\x00\x00\x08": "an IDX file; name the folder that holds all four",
    b"\x93NUMPY": "a single array; save x and y together with numpy.savez",
}


class Row(NamedTuple):
    line: int
    cells: list[str]


class Rows:
    """The rows that are not empty. Each iteration reads the file anew, and holds one row at a time.

    `head` is the first of them, and `lines` about how many lines there are.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._encoding, self.lines = _scan(path)
        with self._open() as text:
            start = list(_first_lines(text))
        hint = _EXCEL_HINT.fullmatch(start[0]) if start else None
        self.separator = hint[1] if hint else max(_SEPARATORS, key=lambda separator: _fit(start, separator))
        self._first_line = 2 if hint else 1
        self.head: list[Row] = []
        for row in itertools.islice(self, _HEAD_ROWS):
            self.head.append(row)
            if len(self.head) > 20 and len(self.head) * len(row.cells) > _HEAD_CHARACTERS:
                break

    def __iter__(self) -> Iterator[Row]:
        with self._open() as text:
            yield from _parse(self.path, text, self.separator, self._first_line)

    @contextlib.contextmanager
    def _open(self) -> Iterator[io.TextIOWrapper]:
        with unpacked(self.path) as stream, io.TextIOWrapper(stream, self._encoding) as text:
            try:
                yield text
            except UnicodeError:
                raise data_error(self.path, f"it is not all {self._encoding} text; save it as CSV in UTF-8") from None


def _parse(path: Path, text: io.TextIOWrapper, separator: str, first_line: int) -> Iterator[Row]:
    line, room = 1, _limits.CSV_ROW_CHARACTERS

    def lines() -> Iterator[str]:
        nonlocal room
        while content := text.readline(room + 1):
            room -= len(content)
            if room < 0:
                raise _too_long(path, line)
            yield content.lstrip("\ufeff").rstrip("\x1a")  # Marks of a file's start and end, from Windows and DOS.

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if len(cells) > _limits.CSV_COLUMNS:
                raise data_error(
                    path, f"line {line} has {len(cells):,} cells, but the limit is {_limits.CSV_COLUMNS:,}"
                )
            if line >= first_line and any(map(str.strip, cells)):
                yield Row(line, cells)
            line, room = reader.line_num + 1, _limits.CSV_ROW_CHARACTERS
    except csv.Error as error:
        raise data_error(
            path, f'line {line} is not valid CSV ({error}); look for a quote (") that is not closed'
        ) from None


def _too_long(path: Path, line: int) -> DataError:
    return data_error(path, f"line {line} is longer than the limit of {_limits.CSV_ROW_CHARACTERS:,} characters a row")


def _first_lines(text: io.TextIOWrapper) -> Iterator[str]:
    read = count = 0
    while count < _HEAD_ROWS and (count < 10 or read < _HEAD_CHARACTERS):
        if not (line := text.readline(_HEAD_CHARACTERS)):
            return
        if line.strip():
            read, count = read + len(line), count + 1
            yield line.lstrip("\ufeff")


def _fit(lines: Iterable[str], separator: str) -> tuple[int, int]:
    """How many cells are numbers with this separator, and how many lines it splits."""
    rows = [cells for line in lines if len(cells := next(csv.reader([line], delimiter=separator), [])) > 1]
    return sum(is_number(cell) for cells in rows for cell in cells), len(rows)


def _scan(path: Path) -> tuple[str, int]:
    """Find the encoding and count the lines, so that a file past the limits is refused before any of it is kept."""
    if not path.is_file():
        raise data_error(path, "it is a pipe or a device, but a CSV must be a plain file")
    file_bytes = path.stat().st_size
    _check_bytes(path, file_bytes, file_bytes)
    with unpacked(path) as stream:
        chunk = stream.read(_CHUNK_BYTES)
        for magic, what in _OTHER_FORMATS.items():
            if chunk.startswith(magic):
                raise data_error(path, f"it is {what}")
        encoding = unicode_encoding(chunk)
        is_narrow = encoding.startswith("utf-8")
        if is_narrow and b"\0" in chunk[:_HEAD_CHARACTERS]:
            raise data_error(path, "it is not text; a data file is a CSV or an .npz")
        utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        size = lines = 0
        foreign, has_utf8 = None, encoding == "utf-8-sig"
        while chunk:
            breaks = chunk.count(b"\n") or chunk.count(b"\r")
            if not breaks and is_narrow and len(chunk) == _CHUNK_BYTES:
                raise _too_long(path, lines + 1)
            if is_narrow and foreign is None and not (text := utf8.decode(chunk, len(chunk) < _CHUNK_BYTES)).isascii():
                invalid = re.search("[\udc80-\udcff]", text)
                # In a code page the first accent is invalid UTF-8. Valid accents on earlier lines mean two encodings.
                good = text[: text.rfind("\n", 0, invalid.start()) + 1] if invalid else text
                has_utf8 = has_utf8 or not good.isascii()
                if invalid and has_utf8:
                    line = lines + good.count("\n") + 1
                    raise data_error(
                        path, f"line {line} is not UTF-8, as the lines before it are; save the file as UTF-8"
                    )
                foreign = chunk if invalid else None
            size, lines = size + len(chunk), lines + breaks
            _check_bytes(path, size, os.lseek(stream.fileno(), 0, os.SEEK_CUR))
            if lines > _limits.ROWS:
                raise data_error(path, f"it has more than the limit of {_limits.ROWS:,} lines")
            chunk = stream.read(_CHUNK_BYTES)
    return (foreign and code_page(foreign)) or encoding, lines


def _check_bytes(path: Path, size: int, file_bytes: int) -> None:
    """`size` bytes of text have come from `file_bytes` of the file."""
    if size > _limits.CSV_BYTES:
        raise data_error(path, f"it holds more than the limit of {_limits.CSV_BYTES:,} bytes of text")
    if size > max(_limits.CSV_GZIP_FREE_BYTES, _limits.CSV_GZIP_RATIO * file_bytes):
        raise data_error(
            path, f"it unpacks to more than the limit of {_limits.CSV_GZIP_RATIO} times its size; gunzip it"
        )
