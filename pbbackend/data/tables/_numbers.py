"""Columns of numbers: their decimal mark, and the error for a cell that is not one."""

import re
from collections.abc import Iterable

import numpy as np

from pbbackend._util.wording import counted, show
from pbbackend.data._arrays import Array
from pbbackend.data._cells import LARGEST, is_number, mark_shown_by
from pbbackend.data.tables._table import Column, Table, setting
from pbbackend.errors import DataError

FEW = 20  # So many different values may be categories or classes, however few rows have each.
_MOST_SUGGESTED = 5
_AMOUNT = re.compile(r"[-+(]?(?P<before>[A-Z]{0,3} ?[$€£¥₺₹]?) ?-?\d[\d.,' ]*(?P<after>[^\d\s]{0,6})")


def settle_decimal_mark(table: Table, columns: Iterable[Column], *, default: str | None = None) -> None:
    """A file has one mark: that of the first number that can be read only one way. Call it before any is read."""
    if table.decimal is not None:
        return
    has_points = False
    for column in columns:
        if not column.is_short_text:
            continue
        texts = [text for text in column.cells.texts if not table.gaps.among_numbers(text)]
        if 2 * sum(map(is_number, texts[:200])) <= len(texts[:200]):
            continue
        for text in texts:
            if mark := mark_shown_by(text):
                table.decimal, table.decimal_source = mark, f"{column} has {show(text)}"
                return
        has_points = has_points or any("." in text for text in texts)
    if table.has_commas and has_points:
        table.decimal, table.decimal_source = ".", "commas part its cells"
    elif default is not None:
        table.decimal, table.decimal_source = default, "the training rows have that"


def read_numbers(column: Column, out: Array | None = None, *, may_be_categories: bool = False) -> Array:
    """With NaN for a gap. Any other cell that is not a number is an error."""
    if column.is_compound or column.is_dates:
        raise column.error(0, "not a number")
    if column.words:
        raise word_error(column, may_be_categories=may_be_categories)
    values = column.numbers(out)
    if np.fmax.reduce(values) > LARGEST or np.fmin.reduce(values) < -LARGEST:
        row = int(np.argmax(np.abs(values) > LARGEST))
        remedy = f"; if it stands for no value, set {_as_missing(column, [column.text_at(row)])}"
        raise column.error(row, f"beyond the limit of {LARGEST:g}{remedy}")
    return values


def are_amounts(texts: list[str]) -> bool:
    """Whether they are numbers with a unit, such as "15 €" or "2.5kg"."""
    matches = [_AMOUNT.fullmatch(text) for text in texts[:200]]
    units = {(match["before"], match["after"]) for match in matches if match}
    has_unit = all(after.strip(")") or re.search(r"[^A-Z ]|[A-Z]{3} ", before) for before, after in units)
    return all(matches) and has_unit and len(units) <= 3


def word_error(column: Column, *, may_be_categories: bool = False) -> DataError:
    """For the first cell of the column that is neither a number nor a gap."""
    cells, table = column.cells, column.table
    is_word = np.zeros(len(cells.texts), np.bool_)
    is_word[column.words] = True
    row = int(np.argmax(is_word[cells.codes]))
    text, words = cells.texts[cells.codes[row]], [cells.texts[at] for at in column.words]
    if is_number(text):
        return column.error(row, _wrong_mark(column, text))
    if text == column.name:
        return column.error(row, "the header again; remove the row")
    if are_amounts(words) and 2 * cells.counts[column.words].sum() > len(table):
        return column.error(row, "a number with its unit; save the column as plain numbers")
    what = f"not a number, unlike {counted(int(cells.counts[~np.isnan(column.cell_values)].sum()), 'other cell')}"
    remedies = []
    if len(words) <= _MOST_SUGGESTED:
        remedies.append(f"if it stands for no value, set {_as_missing(column, words)}")
    if may_be_categories and len(cells.texts) <= FEW:
        as_categories = setting("categories", table.settings.categories, column.in_config)
        # A word such as "3+" is a value, and not the lack of one.
        remedies.insert(0 if re.search(r"\d", text) else 1, f"if the values are categories, set {as_categories}")
    return column.error(row, f"{what}; {'; '.join(['correct it', *remedies])}")


def _as_missing(column: Column, words: list[str]) -> str:
    return setting("missing", column.table.gaps.extra, *map(show, words))


def _wrong_mark(column: Column, text: str) -> str:
    table = column.table
    if table.decimal is not None:
        name = "point" if table.decimal == "." else "comma"
        return f"not a number with a decimal {name}, though {table.decimal_source}; use one decimal mark throughout"
    mark, other = ".," if "." in text else ",."
    readings = [f'data.decimal = "{mark}" for a fraction', f'data.decimal = "{other}" for thousands']
    # Fractions of three places are written alike, whereas a number under a thousand has no mark.
    if any(cell.isdecimal() for cell in column.cells.texts):
        readings.reverse()
    return f"a fraction or a number in thousands, and no other cell shows which; set {', or '.join(readings)}"
