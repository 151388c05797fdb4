"""Reading the cells of a text file or a sheet with pyarrow.

pyarrow reads a regular text file itself. It takes neither rows of different lengths nor runs of spaces, and does not
say where a fault is. So other files, and sheets, are checked a row at a time and handed to it as regular CSV.
"""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pbbackend._util.wording import normalize_name, show
from pbbackend.data import _limits
from pbbackend.data._cells import Gaps, is_number, mark_shown_by
from pbbackend.data._errors import data_error
from pbbackend.data._settings import Settings
from pbbackend.data._streams import unpacked
from pbbackend.data.tables._layout import Layout, Row, find_layout, head_of
from pbbackend.data.tables._roles import CLIENT_NAMES
from pbbackend.data.tables._table import Table
from pbbackend.data.tables._text import SEPARATORS, TextFile

_NAMES = pa.dictionary(pa.int32(), pa.string())
_NO_MARK = "\x01"  # As the decimal mark, it lets only whole numbers through.
_PLAIN = {
    mark: re.compile(rf" *[-+]?(\d{{1,15}}(\{mark}\d*)?|\{mark}\d+)([eE][-+]?\d+)? *", re.ASCII)
    for mark in (".", ",", _NO_MARK)
}
# In a cell, these may be signs of a quote that pyarrow took otherwise than it was meant, or of joined files.
_SUSPECT = (b"\n", b"\r", b' "', b"\x1a", "\ufeff".encode())
_BLOCK_BYTES = 2 << 20
_LARGEST_BLOCK_BYTES = 32 << 20


@dataclass(frozen=True)
class Grid:
    """`rows` gives those that are not empty, anew each time. `file` is None for a sheet."""

    where: object
    rows: Callable[[], Iterator[Row]]
    form: str
    file: TextFile | None = None


def text_grid(path: Path, settings: Settings) -> Grid:
    file = TextFile(path, settings)
    separator = "spaces" if file.separator == " " else SEPARATORS.get(file.separator, show(file.separator))
    return Grid(path, file.rows, f"between {separator}", file)


def read_grid(grid: Grid, settings: Settings, known_names: Collection[str]) -> Table:
    return _Reader(grid, settings, known_names).read()


class _Reader:
    def __init__(self, grid: Grid, settings: Settings, known_names: Collection[str]) -> None:
        self._grid = grid
        self._settings = settings
        self._gaps = Gaps(settings.missing)
        self._has_commas = grid.file is not None and grid.file.separator == ","
        head = head_of(row for row in grid.rows() if row.line >= (settings.header or 0) and self._has_values(row))
        if grid.file is None:
            length = max((len(row.cells) for row in head), default=0)
            head = [Row(row.line, row.cells + [""] * (length - len(row.cells))) for row in head]
        self._layout: Layout = find_layout(grid.where, head, known_names, header_line=settings.header)
        for row in self._layout.body:
            self._layout.check_width(row)
        self._width = len(self._layout.names)
        self._samples = [{row.cells[at] for row in self._layout.body} for at in range(self._width)]
        self._numeric = [at for at in range(self._width) if self._is_numeric(at)]

    def read(self) -> Table:
        layout, file = self._layout, self._grid.file
        if file is not None:
            file.check_size(self._width)
        mark, source = self._decimal_mark()
        columns, tidy = None if file is None else self._read_directly(file, mark), None
        if columns is None:
            tidy = pa.py_buffer(self._tidy())
            columns = self._read_tidy(tidy, mark)
        form = self._grid.form + (f", with a header on line {layout.header_line}" if layout.header_line else "")
        table = Table(layout.where, layout.names, columns, settings=self._settings, form=form, place_of=self._line_of)
        if tidy is None:
            _drop_empty_rows(table)
        is_refuted = source is None and not all(table.columns[at].is_typed_number for at in self._numeric)
        if mark != _NO_MARK and not is_refuted:
            table.decimal, table.decimal_source = mark, source or "commas part its cells"
        table.warnings += layout.warnings
        table.has_commas = self._has_commas
        return table

    def _has_values(self, row: Row) -> bool:
        return not all(map(self._gaps.among_numbers, row.cells))

    def _body(self) -> Iterator[Row]:
        first_line = self._layout.body[0].line
        return (row for row in self._grid.rows() if row.line >= first_line and self._has_values(row))

    def _line_of(self, row: int) -> str:
        found = next(itertools.islice(self._body(), row, None), None)
        return f"row {row + 1}" if found is None else f"line {found.line}"

    def _is_numeric(self, at: int) -> bool:
        """Whether the column starts as numbers, and is not wanted as text."""
        settings, name = self._settings, normalize_name(self._layout.names[at])
        wanted = {*map(normalize_name, (*settings.ignore, *settings.categories)), normalize_name(settings.client or "")}
        if (name and name in (*wanted, *CLIENT_NAMES)) or str(at + 1) in wanted:
            return False
        cells = [cell for cell in self._samples[at] if not self._gaps.among_numbers(cell)]
        return all(is_number(cell) and not cell.strip().isalpha() for cell in cells)

    def _decimal_mark(self) -> tuple[str, str | None]:
        """With what shows it, or None if it is only the likely one."""
        if self._settings.decimal is not None:
            return self._settings.decimal, "data.decimal says so"
        for row, at in itertools.product(self._layout.body, self._numeric):
            if mark := mark_shown_by(row.cells[at]):
                return mark, f"line {row.line} has {show(row.cells[at].strip())}"
        # Between commas, 1.234 is what every program writes for a little over one.
        return "." if self._has_commas and len(self._plain(".")) == len(self._numeric) else _NO_MARK, None

    def _plain(self, mark: str) -> set[int]:
        """The columns that start with only such numbers as pyarrow reads."""
        is_plain, is_gap = _PLAIN[mark].fullmatch, self._gaps.among_numbers
        return {at for at in self._numeric if all(is_plain(cell) or is_gap(cell) for cell in self._samples[at])}

    def _parse(self, source: Any, mark: str, numbers: Collection[int], *, length: int, **reading: Any) -> list[Any]:
        """Raises ArrowInvalid for a row of another length, and for a word in one of the columns of `numbers`."""
        names, body = list(map(str, range(length))), self._layout.body
        is_varied = [2 * len(cells) > len(body) for cells in self._samples] + [False] * (length - self._width)
        types = [pa.float64() if at in numbers else pa.string() if is_varied[at] else _NAMES for at in range(length)]
        gaps = [form for text in self._gaps.spellings for form in (text, text.lower(), text.upper(), f" {text}")]
        row_bytes = sum(len(cell) + 1 for cell in body[-1].cells)
        delimiter = reading.pop("delimiter")
        reading.setdefault("block_size", max(_BLOCK_BYTES, min(4000 * row_bytes, _LARGEST_BLOCK_BYTES)))
        table = pyarrow.csv.read_csv(
            source,
            pyarrow.csv.ReadOptions(column_names=names, **reading),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(
                column_types=dict(zip(names, types, strict=True)), null_values=sorted(set(gaps)), decimal_point=mark
            ),
        )
        return list(table.columns)

    def _read_directly(self, file: TextFile, mark: str) -> list[Any] | None:
        """None if the file is not regular."""
        first = self._layout.body[0]
        options = {"skip_rows": first.line - 1, "encoding": file.encoding, "delimiter": file.separator}
        try:
            # Given a path, pyarrow would unpack the file by its name and not by its content.
            with unpacked(file.path) if file.is_packed else pa.OSFile(str(file.path)) as stream:
                columns = self._parse(stream, mark, self._plain(mark), length=len(first.cells), **options)
        except (pa.ArrowInvalid, UnicodeError):
            return None
        for at, column in enumerate(columns):
            if column.type == pa.float64():
                is_regular = file.separator != " " or not column.null_count
            elif at >= self._width:
                is_regular = not any(text.strip() for text in _texts_of(column))
            else:
                suspect = (*_SUSPECT, b"\t") if file.separator == " " else _SUSPECT
                is_regular = not any(sign in text for text in _texts_of(column) for sign in suspect)
            if not is_regular:
                return None
        return columns[: self._width]

    def _tidy(self) -> bytes:
        content, size = io.BytesIO(), 0
        with io.TextIOWrapper(content, "utf-8", newline="") as text:
            writer = csv.writer(text, lineterminator="\n")
            for row in self._body():
                if self._grid.file is None:
                    row.cells.extend([""] * (self._width - len(row.cells)))
                if len(row.cells) != self._width:
                    self._layout.check_width(row)
                cells = row.cells[: self._width]
                joined = "".join(cells)
                if (size := size + len(joined)) > _limits.CSV_BYTES:  # A workbook holds a repeated text only once.
                    raise data_error(self._grid.where, f"it holds more than the limit of {_limits.CSV_BYTES:,} bytes")
                writer.writerow([" ".join(cell.split()) for cell in cells] if not joined.isprintable() else cells)
            text.flush()
            return content.getvalue()

    def _read_tidy(self, tidy: Any, mark: str) -> list[Any]:
        options: dict[str, Any] = {"length": self._width, "delimiter": ",", "block_size": _LARGEST_BLOCK_BYTES}
        try:
            return self._parse(tidy, mark, self._plain(mark), **options)
        except pa.ArrowInvalid:  # A later cell is not a plain number. Its column is looked at as text.
            pass
        try:
            columns = self._parse(tidy, mark, (), **options)
        except pa.ArrowInvalid as error:
            raise data_error(self._layout.where, f"it cannot be read as a table: {error}") from None
        if self._decimal_mark()[1] is not None:
            for at in self._plain(mark):
                columns[at] = _as_numbers_if_plain(columns[at], mark)
        return columns


def _as_numbers_if_plain(column: Any, mark: str) -> Any:
    """Spares the other columns a look at each cell, if one column has a word."""
    text = column.cast(pa.string())
    if not pc.all(pc.match_substring_regex(text, f"^{_PLAIN[mark].pattern}$")).as_py():
        return column
    return pc.replace_substring(pc.utf8_trim(text, " "), mark, ".").cast(pa.float64())


def _texts_of(column: Any) -> Iterator[bytes]:
    """The texts of each of the column's chunks, joined."""
    for chunk in column.chunks:
        if content := (chunk.dictionary if chunk.type == _NAMES else chunk).buffers()[2]:
            yield content.to_pybytes()


def _drop_empty_rows(table: Table) -> None:
    """Such as ";;;", which are rows to pyarrow."""
    if any(column.is_typed_number and not column.values.null_count for column in table.columns):
        return
    is_empty = np.ones(len(table), np.bool_)
    for column in sorted(table.columns, key=lambda column: column.values.type == pa.string()):
        is_empty &= (
            np.isnan(column.numbers()) if column.is_typed_number else column.rows_where(table.gaps.among_numbers)
        )
        if not is_empty.any():
            return
    table.drop(is_empty)
    table.renumber()
