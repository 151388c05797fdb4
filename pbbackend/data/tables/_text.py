"""A text file as rows of cells, for what pyarrow does not tell: its separator, its first rows, and where a fault is."""

import codecs
import contextlib
import csv
import io
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pbbackend._util.wording import show
from pbbackend.data import _limits
from pbbackend.data._cells import is_number
from pbbackend.data._errors import data_error
from pbbackend.data._settings import Settings
from pbbackend.data._streams import unpacked
from pbbackend.data.tables._layout import Row
from pbbackend.errors import DataError

# The comma is last, because in a file with one of the others it is a decimal mark.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_UNDECODED_WORD = re.compile("[\\w\udc80-\udcff]{0,12}[\udc80-\udcff][\\w\udc80-\udcff]{0,12}")
_USUAL_ENCODINGS = ("cp1252", "cp1250", "cp1254", "cp1251", "cp932", "gb18030", "mac_roman")
_MARKED_ENCODINGS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8",
}
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "a workbook in an old format, or with a password; save it as .xlsx or CSV",
    b"\x00\x00\x08": "an IDX file; name the folder that holds all four",
    b"\x93NUMPY": "a single array; save x and y together with numpy.savez",
}
_START_CHARACTERS = 1 << 16
_CHUNK_BYTES = 4 << 20


class TextFile:
    def __init__(self, path: Path, settings: Settings) -> None:
        self.path = path
        self.encoding = codecs.lookup(settings.encoding or "utf-8").name.removesuffix("-sig")
        self._bytes = path.stat().st_size
        _check_bytes(path, self._bytes, self._bytes)
        with unpacked(path) as stream:
            self._check_start(stream.read(_START_CHARACTERS))
            self.is_packed = not isinstance(stream, io.BufferedReader)
        self._lines = count_lines(self.path) if self.is_packed else None
        with self._open() as text:
            start = list(_first_lines(text))
        hint = _EXCEL_HINT.fullmatch(start[0]) if start else None
        self._has_hint = hint is not None
        self.separator = settings.separator or (hint[1] if hint else _choose_separator(start, settings))

    def check_size(self, width: int) -> None:
        """Refuses a table past the limits, before any of it is kept. Most files are too small to need counting."""
        most_rows = self._bytes // width  # A cell takes a byte at least.
        if self._lines is None and (most_rows > _limits.ROWS or 4 * self._bytes > _limits.ARRAY_BYTES):
            self._lines = count_lines(self.path)
        _limits.check_array(self.path, "the table", (self._lines or 0, width), 4)

    def rows(self) -> Iterator[Row]:
        """Those that are not empty. It holds one at a time."""
        line, room = 1, _limits.CSV_ROW_CHARACTERS

        def lines(text: io.TextIOWrapper) -> Iterator[str]:
            nonlocal room
            while content := text.readline(room + 1):
                room -= len(content)
                if room < 0:
                    raise _too_long(self.path, line)
                if not content.isascii() and (word := _UNDECODED_WORD.search(content)):
                    raise self._undecoded(reader.line_num + 1, word[0])
                content = content.lstrip("\ufeff").rstrip("\x1a")  # Marks of a file's start and end, from Windows.
                yield _spaced(content) if self.separator == " " else content

        with self._open() as text:
            reader = csv.reader(lines(text), delimiter=self.separator, skipinitialspace=True, strict=True)
            has_hint = self._has_hint
            try:
                for cells in reader:
                    if len(cells) > _limits.CSV_COLUMNS:
                        limit = f"the limit is {_limits.CSV_COLUMNS:,}"
                        raise data_error(self.path, f"line {line} has {len(cells):,} cells, but {limit}")
                    if any(map(str.strip, cells)):
                        if not has_hint:
                            yield Row(line, cells)
                        has_hint = False
                    line, room = reader.line_num + 1, _limits.CSV_ROW_CHARACTERS
            except csv.Error as error:
                advice = 'look for a quote (") that is not closed'
                raise data_error(self.path, f"line {line} is not valid CSV ({error}); {advice}") from None

    @contextlib.contextmanager
    def _open(self) -> Iterator[io.TextIOWrapper]:
        with unpacked(self.path) as stream, io.TextIOWrapper(stream, self.encoding, "surrogateescape") as text:
            try:
                yield text
            except UnicodeError:
                raise data_error(self.path, f"it is not all {self.encoding} text; check data.encoding") from None

    def _check_start(self, start: bytes) -> None:
        for magic, what in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise data_error(self.path, f"it is {what}")
        if re.match(rb"[-+\d.]+( +\d+:[-+\d.eE]+)+ *\r?\n", start):
            raise data_error(self.path, "it is in LIBSVM's format; save it as a table, with a cell for each value")
        marked = next((name for mark, name in _MARKED_ENCODINGS.items() if start.startswith(mark)), None)
        if marked and not self.encoding.startswith(marked):
            found = f"its encoding is {marked.upper()}, not {self.encoding.upper()}"
            raise data_error(self.path, f'{found}; set data.encoding = "{marked}"')
        if b"\0" in start and not self.encoding.startswith(("utf-16", "utf-32")):
            raise data_error(self.path, "it is not text in UTF-8, nor a known format; if it is text, set data.encoding")

    def _undecoded(self, line: int, word: str) -> DataError:
        """Shows a word that differs among the usual encodings, since only its reader can tell which is right."""
        with self._open() as text:
            words = dict.fromkeys([word, *_UNDECODED_WORD.findall(text.read(_START_CHARACTERS))])
        raw = (each.encode(self.encoding, "surrogateescape") for each in words)
        readings = max(map(_readings, raw), key=lambda found: [name in found.values() for name in _USUAL_ENCODINGS])
        choices = ", ".join(f'"{encoding}" if it has {show(text)}' for text, encoding in readings.items())
        found = f"line {line} is not in the encoding {self.encoding.upper()}"
        return data_error(self.path, f"{found}; save the file as UTF-8, or set data.encoding = {choices}, or another")


def _readings(raw: bytes) -> dict[str, str]:
    """Each text that the bytes may be, with the first encoding that gives it."""
    found: dict[str, str] = {}
    for encoding in _USUAL_ENCODINGS:
        with contextlib.suppress(UnicodeError):
            found.setdefault(raw.decode(encoding), encoding)
    return found


def count_lines(path: Path) -> int:
    """Raises as soon as the file is past a limit. It keeps none of it."""
    size = lines = 0
    with unpacked(path) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            breaks = int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n"))) or chunk.count(b"\r")
            if not breaks and len(chunk) == _CHUNK_BYTES:
                raise _too_long(path, lines + 1)
            size, lines = size + len(chunk), lines + breaks
            _check_bytes(path, size, os.lseek(stream.fileno(), 0, os.SEEK_CUR))
            if lines > _limits.ROWS:
                raise data_error(path, f"it has more than the limit of {_limits.ROWS:,} lines")
    return lines


def _too_long(path: Path, line: int) -> DataError:
    return data_error(path, f"line {line} is longer than the limit of {_limits.CSV_ROW_CHARACTERS:,} characters a row")


def check_unpacked_bytes(path: Path, size: int) -> None:
    _check_bytes(path, size, path.stat().st_size)


def _check_bytes(path: Path, size: int, file_bytes: int) -> None:
    """`size` bytes of text have come from `file_bytes` of the file."""
    if size > _limits.CSV_BYTES:
        raise data_error(path, f"it holds more than the limit of {_limits.CSV_BYTES:,} bytes of text")
    if size > max(_limits.CSV_GZIP_FREE_BYTES, _limits.CSV_GZIP_RATIO * file_bytes):
        limit = f"the limit of {_limits.CSV_GZIP_RATIO} times its size"
        raise data_error(path, f"it unpacks to more than {limit}; give it as a plain CSV")


def _spaced(line: str) -> str:
    """Between cells that spaces part, a tab is a space too. numpy.savetxt puts "# " before its header."""
    return line.replace("\t", " ").strip().removeprefix("# ")


def _first_lines(text: io.TextIOWrapper) -> Iterator[str]:
    read = count = 0
    for line in itertools.islice(iter(lambda: text.readline(_START_CHARACTERS), ""), _START_CHARACTERS):
        if line.strip():
            read, count = read + len(line), count + 1
            yield line.lstrip("\ufeff")
        if count >= 200 or (count >= 10 and read >= _START_CHARACTERS):
            return


class _Fit(NamedTuple):
    numbers: int
    split_lines: int
    words: int
    is_even: bool


def _choose_separator(lines: list[str], settings: Settings) -> str:
    """The one that gives the most numbers. Names and numbers may hold spaces, so those need to fit better still."""
    is_numeral = cache(is_number)

    def fit(texts: Iterable[str], separator: str) -> _Fit:
        reader = (next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in texts)
        rows = [cells for cells in reader if len(cells) > 1]
        cells = [cell for row in rows for cell in row if cell.strip()]
        numbers = sum(is_numeral(cell) and not cell.endswith(",") for cell in cells)
        lengths = Counter(map(len, rows[len(rows) // 10 :]))  # Without a title.
        return _Fit(numbers, len(rows), len(cells) - numbers, len(lengths) == 1)

    fits = {separator: fit(lines, separator) for separator in SEPARATORS if any(separator in line for line in lines)}
    separator = max(fits, key=lambda each: fits[each][:2], default=",")
    if settings.is_first_release:
        return separator
    best, spaces = fits.get(separator, _Fit(0, 0, 0, False)), fit(map(_spaced, lines), " ")
    has_more_numbers = spaces.numbers > best.numbers and spaces.words < best.words
    has_doubled_tabs = separator == "\t" and not best.is_even and any("\t\t" in line.strip() for line in lines)
    has_doubled_tabs = has_doubled_tabs and (spaces.numbers, spaces.words) == (best.numbers, best.words)
    is_spaces = 2 * best.split_lines < spaces.split_lines or (spaces.is_even and (has_more_numbers or has_doubled_tabs))
    return " " if is_spaces else separator
