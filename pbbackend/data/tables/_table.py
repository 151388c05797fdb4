"""A table in memory, whichever format it came from."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pbbackend._util.wording import normalize_name, shorten, show, suggestion
from pbbackend.data._arrays import Array
from pbbackend.data._cells import Gaps, as_text, clean, is_number, read_number
from pbbackend.data._errors import data_error
from pbbackend.data._settings import Settings
from pbbackend.errors import DataError

MOST_CATEGORIES = 1000
SOME_ROWS = 200
_SAMPLE_ROWS = 2000
_BLOCK_ROWS = 1 << 16


class Cells(NamedTuple):
    """A column's different texts, cleaned; which of them each row has; and how many rows have each."""

    texts: list[str]
    codes: NDArray[np.int32]
    counts: NDArray[np.intp]


def copy_numbers(values: Any, out: Array, *, gap: float = np.nan) -> None:
    """From a pyarrow array, chunked or not. Its own `to_numpy` would import pandas, which takes longer than reading."""
    dtype, start = np.dtype(values.type.to_pandas_dtype()), 0
    for chunk in filter(len, getattr(values, "chunks", [values])):
        (validity, content), part = chunk.buffers(), out[start : (start := start + len(chunk))]
        part[:] = np.frombuffer(content, dtype, len(chunk), chunk.offset * dtype.itemsize)
        if chunk.null_count:
            is_valid = np.unpackbits(
                np.frombuffer(validity, np.uint8), count=chunk.offset + len(chunk), bitorder="little"
            )
            part[is_valid[chunk.offset :] == 0] = gap


class Column:
    """`values` is a pyarrow ChunkedArray. `class_names` are those of a Hugging Face ClassLabel."""

    def __init__(self, table: "Table", place: int, name: str, values: Any, class_names: Sequence[str] = ()) -> None:
        self.table = table
        self.place = place
        self.name = name
        self.values = values
        self.class_names = class_names
        kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
        self.is_typed_number = pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
        # Text is stored so to save space, but numbers only if they were declared to be categories.
        is_coded = pa.types.is_dictionary(values.type) and pa.types.is_integer(kind)
        self.is_typed_category = is_coded or bool(class_names)
        self.is_dates = pa.types.is_temporal(kind)
        self.is_compound = pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    def __str__(self) -> str:
        return f"column {self.place + 1} ({show(self.name)})" if self.name else f"column {self.place + 1}"

    @property
    def title(self) -> str:
        return shorten(self.name) or f"column {self.place + 1}"

    @property
    def in_config(self) -> str:
        """The column as a config names it."""
        is_usable = self.name.isprintable() and shorten(self.name) == self.name
        return show(self.name) if is_usable and self.table.named(self.name) == [self] else str(self.place + 1)

    @property
    def is_empty(self) -> bool:
        if self.is_typed_number or self.is_compound or self.is_dates:
            return bool(self.values.null_count == len(self.values))
        is_gap = self.table.gaps.among_names
        return is_gap(self.text_at(0)) and not self.is_varied_text and all(map(is_gap, self.cells.texts))

    @property
    def is_short_text(self) -> bool:
        """Whether it is text that `cells` is worth making for."""
        return not (self.is_typed_number or self.is_compound or self.is_dates or self.is_varied_text)

    def text_at(self, row: int) -> str:
        return "..." if self.is_compound else clean(as_text(self.values[row].as_py()))

    @cached_property
    def sample(self) -> list[str]:
        """The texts of runs of rows from all over the column, or of all rows if they are few."""
        rows, run = len(self.values), _SAMPLE_ROWS // 10
        starts = range(0, rows, max(run, rows // 10))
        runs = (self.values.slice(start, run) for start in starts)
        if pa.types.is_dictionary(self.values.type):  # pyarrow is slow to look each row up in Python.
            runs = (each.cast(each.type.value_type) for each in runs)
        return [clean(as_text(value)) for each in runs for value in each.to_pylist()]

    @cached_property
    def is_varied_text(self) -> bool:
        """Whether a sample has more words than there may be categories. `cells` would take long, and tell no more."""
        if self.is_typed_number or self.is_compound or len(self.values) <= _SAMPLE_ROWS:
            return False
        if pa.types.is_dictionary(self.values.type) and len(self._encoded[0].dictionary) <= MOST_CATEGORIES:
            return False
        return sum(not is_number(text) for text in set(self.sample)) > MOST_CATEGORIES

    @cached_property
    def _encoded(self) -> list[Any]:
        """The chunks, as indices into the same dictionary."""
        if self.is_compound:
            raise data_error(self.table.where, f"the cells of {self} are not single values, so cannot be names")
        return list(self.values.dictionary_encode().unify_dictionaries().chunks)

    @cached_property
    def cells(self) -> Cells:
        raw = [*self._encoded[0].dictionary.to_pylist(), None]
        codes = np.empty(len(self.values), np.int32)
        copy_numbers(pa.chunked_array([chunk.indices for chunk in self._encoded]), codes, gap=len(raw) - 1)
        blocks = np.array_split(codes, len(codes) // max(_BLOCK_ROWS, len(raw)) + 1)  # bincount widens what it gets.
        raw_counts = np.sum([np.bincount(block, minlength=len(raw)) for block in blocks], axis=0)
        numbered: dict[str, int] = {}
        renumbered = np.zeros(len(raw), np.int32)
        used = np.flatnonzero(raw_counts)
        renumbered[used] = [numbered.setdefault(clean(as_text(raw[at])), len(numbered)) for at in used.tolist()]
        if not np.array_equal(renumbered[used], used):
            codes = renumbered[codes]
        return Cells(list(numbered), codes, np.bincount(renumbered, raw_counts).astype(np.intp))

    @cached_property
    def cell_values(self) -> NDArray[np.float64]:
        """The number that each of `cells.texts` is, or NaN."""
        return np.array([read_number(text, self.table.decimal) for text in self.cells.texts], np.float64)

    @cached_property
    def words(self) -> list[int]:
        """Which of `cells.texts` are neither gaps nor numbers with the table's decimal mark."""
        if self.is_typed_number:
            return []
        texts, gaps = self.cells.texts, self.table.gaps
        return [at for at in np.flatnonzero(np.isnan(self.cell_values)).tolist() if not gaps.among_numbers(texts[at])]

    def numbers(self, out: Array | None = None) -> Array:
        """Each row's, with NaN for a gap or a word."""
        out = np.empty(len(self.values)) if out is None else out
        with np.errstate(over="ignore", invalid="ignore"):
            if self.is_typed_number:
                copy_numbers(self.values, out)
            else:
                out[:] = self.cell_values[self.cells.codes]
        for value in self.table.gaps.values:
            out[out == value] = np.nan
        return out

    def some_numbers(self, start: int = 0) -> NDArray[np.float64]:
        """As `numbers`, for a few rows."""
        if self.is_typed_number:
            values = self.values.slice(start, SOME_ROWS)
            copy_numbers(values, some := np.empty(len(values)))
        else:
            some = self.cell_values[self.cells.codes[start : start + SOME_ROWS]]
        for value in self.table.gaps.values:
            some[some == value] = np.nan
        return some

    def rows_where(self, test: Callable[[str], object]) -> NDArray[np.bool_]:
        matches = np.array([bool(test(text)) for text in self.cells.texts])
        return matches[self.cells.codes] if matches.any() else np.zeros(len(self.values), np.bool_)

    def first_row_of(self, text: str) -> int:
        return int(np.argmax(self.cells.codes == self.cells.texts.index(text)))

    def error(self, row: int, what: str) -> DataError:
        """`what` follows "which is"."""
        found = f"is {show(text)}, which is {what}" if (text := self.text_at(row)) else f"is empty, {what}"
        return data_error(self.table.where, f"{self.table.locate(row)}, {self} {found}")


class Table:
    """`form` says how the file was read. `decimal` is its mark, if that is known, and `decimal_source` what shows it.

    `place_of` gives a row's place in the file, from its number among the rows that were read. It may be slow.
    """

    def __init__(
        self,
        where: object,
        names: Sequence[str],
        columns: Sequence[Any],
        *,
        settings: Settings,
        form: str,
        place_of: Callable[[int], str] = lambda row: f"row {row + 1}",
        class_names: Sequence[Sequence[str]] = (),
    ) -> None:
        self.where = where
        self.settings = settings
        self.gaps = Gaps(settings.missing)
        self.form = form
        self.decimal = settings.decimal
        self.decimal_source = "data.decimal says so"
        self.has_commas = False  # Between its cells.
        self.warnings: list[str] = []
        self.columns = [
            Column(self, place, clean(name), values, class_names[place] if class_names else ())
            for place, (name, values) in enumerate(zip(names, columns, strict=True))
        ]
        self._place_of = place_of
        self._kept: NDArray[np.intp] | None = None

    def __len__(self) -> int:
        return len(self.columns[0].values)

    @cached_property
    def has_header(self) -> bool:
        return any(column.name for column in self.columns)

    def locate(self, row: int) -> str:
        return self._place_of(row if self._kept is None else int(self._kept[row]))

    def header_advice(self) -> str:
        """For a first row that may be a header, though it was not taken for one."""
        return f"if this is a header, set data.header = {self.locate(0).removeprefix('line ')}"

    def drop(self, is_dropped: NDArray[np.bool_]) -> None:
        """The columns stay the same objects."""
        kept = np.flatnonzero(~is_dropped)
        if len(kept) == len(self):
            return
        if not len(kept):
            raise data_error(self.where, "it has no rows of samples")
        is_start = kept[-1] + 1 == len(kept)
        for column in self.columns:
            column.values = column.values.slice(0, len(kept)) if is_start else column.values.take(kept)
            for cached in "sample", "_encoded", "cells", "cell_values", "words":
                vars(column).pop(cached, None)
        self._kept = kept if self._kept is None else self._kept[kept]

    def renumber(self) -> None:
        """For when `place_of` does not count the rows that were dropped so far."""
        self._kept = None

    def named(self, name: str) -> list[Column]:
        found = self._by_name.get(normalize_name(name), [])
        found = found or self._by_name.get(normalize_name(f"# {name}"), [])  # As numpy.savetxt starts a header.
        return [column for column in found if column.name == name] or found

    def find(self, key: str, name: str) -> Column:
        """The column that the setting `key` names, by its name or else by its number."""
        found = self.named(name)
        if len(found) == 1:
            return found[0]
        names = [column.name for column in self.columns if column.name]
        if found:
            why = f"which is the name of both column {found[0].place + 1} and column {found[1].place + 1}"
            why += "; give its number"
        elif name.isdecimal() and len(name) < 10:
            if 1 <= int(name) <= len(self.columns):
                return self.columns[int(name) - 1]
            why = f"but the columns are numbered 1 to {len(self.columns)}"
        elif names:
            hint = suggestion(name, names) or f"; it has {shorten(', '.join(names))}"
            why = f"but the header has no such column{hint}"
        else:
            why = "but the file has no header; give the column's number, from 1"
        raise data_error(self.where, f"{key} names {show(name)}, {why}")

    @cached_property
    def _by_name(self) -> dict[str, list[Column]]:
        by_name: dict[str, list[Column]] = {}
        for column in self.columns:
            if column.name:
                by_name.setdefault(normalize_name(column.name), []).append(column)
        return by_name


def setting(key: str, old: Iterable[str], *new: str) -> str:
    """A list to paste into a config: what it holds already, and `new`, which are in a config's form."""
    return f"data.{key} = [{', '.join([*map(show, old), *new])}]"
