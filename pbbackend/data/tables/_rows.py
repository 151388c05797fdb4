"""Rows that are no samples: totals, notes below the table, and those with no label. Each is left out by name."""

import re

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from pbbackend._util.wording import counted, listed, show
from pbbackend.data._cells import as_text, is_number, read_number
from pbbackend.data._errors import data_error
from pbbackend.data.tables._table import Column, Table

_SUM_WORDS = "(sub|grand |genel |ara )?(totals?|toplam)|sum|(gesamt|zwischen)?summe|(ins)?gesamt|totaal|totale|somme"
_SUM_WORDS += "|razem|suma|celkem|итого|всего|合计|总计|合計"
_SUMMARY = re.compile(rf"({_SUM_WORDS}|mean|average|avg|median|mittelwert|durchschnitt|ortalama|moyenne)[:.]?", re.I)
_NAMES_A_SUM = re.compile(rf"\b({_SUM_WORDS})\b", re.I)
_STATISTIC = re.compile(r"(std|sd|stdev|std\.? dev|standard deviation|min(imum)?|max(imum)?|count|n)[:.]?", re.I)
_LAST_ROWS = 8
_MOST_SUBTOTALS = 10_000
_TOLERANCE = 1e-3  # Totals are rounded, or are of numbers that were.


def leave_out(table: Table, is_dropped: NDArray[np.bool_], why: str) -> None:
    if count := int(np.count_nonzero(is_dropped)):
        first = table.locate(int(np.argmax(is_dropped)))
        table.warnings.append(f"left out {first}{f' and {count - 1:,} more' * (count > 1)}: {why}")
        table.drop(is_dropped)


def leave_out_summaries(table: Table, used: list[Column]) -> None:
    """`used` are the label and the columns that may be features."""
    for _ in range(2):
        if units := _units_in_first_row(table, used):
            leave_out(table, np.arange(len(table)) == 0, f"a row of units or a second header: {listed(units)}")
    for _ in range(_LAST_ROWS):
        if len(table) < 3 or not (why := _why_last_is_no_sample(table)):
            break
        leave_out(table, np.arange(len(table)) == len(table) - 1, why)
    numeric = [column for column in used if column.is_typed_number or (column.is_short_text and len(column.words) < 3)]
    leave_out(table, _subtotals(table, numeric), "the totals of the rows above")
    for row in len(table) - 1, 0:
        if _is_sum_of_the_others(numeric, row):
            leave_out(table, np.arange(len(table)) == row, "the totals of the other rows")
            break


def leave_out_unlabelled(table: Table, label: Column, is_gap: NDArray[np.bool_]) -> None:
    if is_gap.all():
        raise data_error(table.where, f"the label, {label}, is empty in every row")
    rows = counted(int(np.count_nonzero(is_gap)), "row")
    leave_out(table, is_gap, f"no value for the label, in {rows} of {len(table):,}")


def _units_in_first_row(table: Table, used: list[Column]) -> list[str]:
    """Its words above columns of numbers, if it has several of those and no number."""
    if len(table) < 5 or any(is_number(column.text_at(0)) for column in used):
        return []
    texts = [column for column in used if column.is_short_text and column.cells.codes[0] in column.words]
    numeric = [column for column in texts if not np.isnan(column.cell_values).all()]
    units = [column.text_at(0) for column in numeric if column.cells.counts[column.words].sum() < 3]
    return units if len(units) > 1 else []


def _why_last_is_no_sample(table: Table) -> str | None:
    row = len(table) - 1
    texts = {column: column.text_at(row) for column in table.columns if not column.is_typed_number}
    for column, text in texts.items():
        # "Max" and "SD" may be names, unless they follow a "Mean" or a "Total".
        above = map(column.text_at, range(max(row - _LAST_ROWS, 0), row))
        is_summary = _SUMMARY.fullmatch(text) or (_STATISTIC.fullmatch(text) and any(map(_SUMMARY.fullmatch, above)))
        if is_summary and _is_alone(column, text):
            return f"a summary, since it says {show(text)}"
    filled = [column for column, text in texts.items() if text]
    if len(filled) == 1 and len(table.columns) > 2 and _is_alone(filled[0], texts[filled[0]]):
        numbers = (column.values[row].as_py() for column in table.columns if column.is_typed_number)
        if all(value is None for value in numbers) and read_number(texts[filled[0]], table.decimal) is None:
            return f"a note below the table: {show(texts[filled[0]])}"
    return None


def _is_alone(column: Column, text: str) -> bool:
    return column.is_varied_text or (column.is_short_text and column.cells.counts[column.cells.texts.index(text)] == 1)


def _is_near(value: float, total: float) -> bool:
    return total != 0 and abs(value - total) <= _TOLERANCE * abs(total)


def _names_a_sum(text: str) -> bool:
    return len(text) < 40 and _NAMES_A_SUM.search(text) is not None


def _subtotals(table: Table, numeric: list[Column]) -> NDArray[np.bool_]:
    """Rows that say "total", and have the sums of those since the last such row."""
    says_so = np.zeros(len(table), np.bool_)
    for column in table.columns:
        if column.is_short_text and any(map(_names_a_sum, column.cells.texts)):
            says_so |= column.rows_where(_names_a_sum)
    rows = np.flatnonzero(says_so)
    if not 0 < len(rows) <= _MOST_SUBTOTALS:
        return np.zeros(len(table), np.bool_)
    matches, filled = np.zeros(len(rows)), np.zeros(len(rows))
    for values in (column.numbers() for column in numeric):
        sums = np.diff(np.cumsum(np.where(says_so, 0, np.nan_to_num(values, posinf=0, neginf=0)))[rows], prepend=0)
        matches += list(map(_is_near, values[rows], sums))
        filled += ~np.isnan(values[rows])
    is_total = (matches > 0) & (2 * matches >= filled)
    # Where most that say so have no sums, "total" is a category, and the rest agree by chance.
    says_so[rows] = is_total & (2 * is_total.sum() > len(rows))
    return says_so


def _is_sum_of_the_others(numeric: list[Column], row: int) -> bool:
    """Whether half of the row's numbers are, and one of them stands out from its column as a sum would."""
    cells = {column: _number_at(column, row) for column in numeric}
    filled = {column: value for column, value in cells.items() if value is not None and np.isfinite(value)}

    def is_sum(column: Column) -> bool:
        return _is_near(filled[column], _sum(column) - filled[column])

    def stands_out_as_sum(column: Column) -> bool:
        some = column.some_numbers(1)[:-1]  # Neither the first row nor the last. They spare most columns a sum.
        if (np.abs(some) >= abs(filled[column])).any() or not is_sum(column):
            return False
        others = np.abs(np.nan_to_num(np.delete(column.numbers(), row)))
        return bool(np.count_nonzero(others) > 3 and abs(filled[column]) > others.max())

    return any(map(stands_out_as_sum, filled)) and 2 * sum(map(is_sum, filled)) >= len(filled)


def _number_at(column: Column, row: int) -> float | None:
    value = column.values[row].as_py()
    return value if column.is_typed_number else read_number(as_text(value), column.table.decimal)


def _sum(column: Column) -> float:
    if not column.is_typed_number:
        return float(np.nansum(column.numbers()))
    return float(pc.sum(column.values).as_py() or 0)
