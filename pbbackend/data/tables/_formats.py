"""Reading a table from a file of any format, or from Python. Sizes are checked from what a file says of itself."""

import contextlib
import io
import json
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from pbbackend._util.lazy_types import is_instance
from pbbackend._util.wording import match_name, show, suggestion
from pbbackend.data import _limits
from pbbackend.data._cells import as_text
from pbbackend.data._errors import data_error
from pbbackend.data._kinds import format_of
from pbbackend.data._settings import Settings
from pbbackend.data._streams import reading, unpacked
from pbbackend.data.tables._grid import Grid, read_grid, text_grid
from pbbackend.data.tables._layout import Row
from pbbackend.data.tables._table import Table
from pbbackend.data.tables._text import check_unpacked_bytes, count_lines
from pbbackend.errors import DataError

_PARQUET_BUFFER_BYTES = 1 << 18  # Without a buffer, pyarrow holds the whole file in memory beside the table.


def read_table(source: Sequence[Path] | Any, where: object, settings: Settings, known_names: Collection[str]) -> Table:
    """`source` is a list of files, of which several must be Parquet or Arrow, or else a table from Python."""
    if not isinstance(source, list):
        with _as_damage(where, "a table"):
            return _typed(where, *_columns_of(source), settings, form="from Python")
    kinds = {format_of(path) for path in source}
    if kinds <= {"parquet", "arrow"}:
        return _read_typed_files(source, where, settings)
    if len(source) > 1:
        raise data_error(where, f"{source[0].name} and {source[1].name} are of the same part; join them, or name one")
    with reading(source[0]):
        if kinds == {"json lines"}:
            return _read_json_lines(source[0], settings)
        if kinds == {"workbook"}:
            with _sheet_grid(source[0], settings) as grid:
                return read_grid(grid, settings, known_names)
        return read_grid(text_grid(source[0], settings), settings, known_names)


@contextlib.contextmanager
def _as_damage(where: object, what: str) -> Iterator[None]:
    """The libraries raise errors of many kinds for a damaged file."""
    try:
        yield
    except DataError:
        raise
    except MemoryError:
        raise data_error(where, "its content does not fit in memory") from None
    except Exception as error:
        raise data_error(where, f"it cannot be read as {what}: {' '.join(str(error).split())}") from None


@contextlib.contextmanager
def _sheet_grid(path: Path, settings: Settings) -> Iterator[Grid]:
    import openpyxl

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of styles and charts that it leaves out.
        with _as_damage(path, "an .xlsx workbook"):
            with zipfile.ZipFile(path) as archive:
                if "[Content_Types].xml" not in archive.namelist():
                    raise data_error(path, "it is a zip archive, but no .xlsx workbook; unpack it, or save it as .xlsx")
                check_unpacked_bytes(path, sum(member.file_size for member in archive.infolist()))
            # From memory, so that a row's line can be looked up later with no file left open.
            book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
            sheet = _choose_sheet(path, book, settings.sheet)

        def rows() -> Iterator[Row]:
            cells = 0
            with _as_damage(path, "an .xlsx workbook"):
                for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
                    if line > _limits.ROWS or 4 * (cells := cells + len(values)) > _limits.ARRAY_BYTES:
                        raise data_error(path, f"line {line:,} is past the limits on a table's size")
                    if (row := Row(line, [_cell_text(value, settings.decimal) for value in values])).extent:
                        yield Row(line, row.cells[: row.extent])

        yield Grid(path, rows, f"in the sheet {show(sheet.title)}")


def _cell_text(value: object, mark: str | None) -> str:
    """A number gets a last 0, lest 1.234 be taken for one in thousands."""
    text = as_text(value)
    if isinstance(value, float) and "." in text:
        return (text + "0" * (text[-4:-3] == "." and "e" not in text)).replace(".", mark or ".")
    return text


def _choose_sheet(path: Path, book: Any, name: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # Some programs write wrong ones.
    if name is not None:
        if (title := match_name(name, sheets)) not in sheets:
            hint = suggestion(name, sheets) or f"; it has {', '.join(map(show, sheets))}"
            raise data_error(path, f"data.sheet is {show(name)}, but there is no such sheet{hint}")
        return sheets[title]
    cells = {title: _filled_cells(sheet) for title, sheet in sheets.items() if sheet.sheet_state == "visible"}
    tables = sorted((title for title in cells if cells[title]), key=cells.__getitem__, reverse=True)
    if len(tables) > 1:
        others = " or ".join(map(show, tables[1:6]))
        raise data_error(path, f"it has several sheets with tables; set data.sheet = {show(tables[0])}, or {others}")
    return sheets[tables[0]] if tables else book.worksheets[0]


def _filled_cells(sheet: Any) -> int:
    """In those of its first rows that have two or more."""
    counts = (sum(value is not None for value in row) for row in sheet.iter_rows(max_row=200, values_only=True))
    return sum(count for count in counts if count > 1)


def _read_typed_files(paths: Sequence[Path], where: object, settings: Settings) -> Table:
    import pyarrow.parquet as pq

    is_parquet = format_of(paths[0]) == "parquet"
    with _as_damage(where, "Parquet" if is_parquet else "Arrow"):
        if is_parquet:
            facts = [pq.read_metadata(path) for path in paths]
            groups = [each.row_group(at) for each in facts for at in range(each.num_row_groups)]
            values = sum(group.column(at).num_values for group in groups for at in range(group.num_columns))
            size = max(4 * values, sum(group.total_byte_size for group in groups))
            _check_size(where, sum(each.num_rows for each in facts), size)
            # As dictionaries, texts that repeat take no more memory than they do in the file.
            texts = [field.name for field in facts[0].schema.to_arrow_schema() if _is_text(field.type)]
            options = {"read_dictionary": texts, "pre_buffer": False, "buffer_size": _PARQUET_BUFFER_BYTES}
            parts = [pq.ParquetFile(path, **options).read() for path in paths]
        else:
            parts = list(_arrow_tables(paths, where))
        table = pa.concat_tables(parts)
        metadata = table.schema.metadata or {}
        # pandas stores its index last, where the label is looked for. In a CSV it comes first.
        index = [
            name for name in json.loads(metadata.get(b"pandas", "{}")).get("index_columns", ()) if type(name) is str
        ]
        order = sorted(range(table.num_columns), key=lambda at: table.column_names[at] not in index)
        names = [table.column_names[at] for at in order]
        features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features") or {}
        class_names = [_class_names(features.get(name)) for name in names]
        names = ["" if name.startswith("__index_level_") else name for name in names]
        form = "in Parquet" if is_parquet else "in Arrow's format"
        return _typed(where, names, [table.column(at) for at in order], settings, form=form, class_names=class_names)


def _read_json_lines(path: Path, settings: Settings) -> Table:
    import pyarrow.json

    _check_size(path, count_lines(path), 0)
    with unpacked(path) as stream, _as_damage(path, "JSON lines"):
        table = pyarrow.json.read_json(stream, pyarrow.json.ReadOptions(block_size=_limits.CSV_ROW_CHARACTERS))
    return _typed(path, table.column_names, table.columns, settings, form="in JSON lines")


def _class_names(feature: object) -> list[str]:
    is_label = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    return list(map(str, feature.get("names") or ())) if isinstance(feature, dict) and is_label else []


def _arrow_tables(paths: Sequence[Path], where: object) -> Iterator[Any]:
    """The files are mapped and not read, unless they are compressed. Then the limits hold for each next batch."""
    rows = size = 0
    for path in paths:
        mapped = pa.memory_map(str(path))
        if mapped.read_at(6, 0) == b"ARROW1":
            file = pa.ipc.open_file(mapped)
            schema, batches = file.schema, map(file.get_batch, range(file.num_record_batches))
        else:
            mapped.seek(0)
            batches = stream = pa.ipc.open_stream(mapped)
            schema = stream.schema
        kept = []
        for batch in batches:
            _check_size(where, rows := rows + batch.num_rows, size := size + batch.nbytes)
            batch.validate(full=True)
            kept.append(batch)
        yield pa.Table.from_batches(kept, schema)


def _check_size(where: object, rows: int, size: int) -> None:
    _limits.check_array(where, "the table", (rows,), 1)
    if size > _limits.ARRAY_BYTES:
        raise data_error(where, f"the table would take {size:,} bytes, but the limit is {_limits.ARRAY_BYTES:,}")


def _columns_of(frame: Any) -> tuple[list[str], list[Any]]:
    if not is_instance(frame, "pandas", "DataFrame"):
        table = pa.table(frame)
        return table.column_names, table.columns
    named = [(name, frame.index.get_level_values(at)) for at, name in enumerate(frame.index.names) if name is not None]
    named += frame.items()
    return [str(name) for name, _ in named], [_from_pandas(series) for _, series in named]


def _from_pandas(series: Any) -> Any:
    try:
        values = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Numbers and words in one column.
        values = None
    if values is None or isinstance(getattr(values.type, "value_type", values.type), pa.ExtensionType):  # Or intervals.
        values = pa.array(series.astype("string"), from_pandas=True)
    return values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])


def _is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _typed(where: object, names: list[str], columns: list[Any], settings: Settings, **options: Any) -> Table:
    if not columns or not len(columns[0]):
        raise data_error(where, "it has no rows")
    return Table(where, names, list(map(_plainly_typed, columns)), settings=settings, **options)


def _plainly_typed(values: Any) -> Any:
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        return _plainly_typed(pa.chunked_array([chunk.storage for chunk in values.chunks]))
    if pa.types.is_decimal(kind) or pa.types.is_float16(kind):
        return values.cast(pa.float64())
    return values.cast(pa.string()) if pa.types.is_null(kind) or pa.types.is_string_view(kind) else values
