"""A column of labels or of clients' names, turned into numbers."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np
from numpy.typing import NDArray

from pbbackend._util.wording import normalize_name, shorten, show
from pbbackend.data._arrays import Array
from pbbackend.data._cells import is_number
from pbbackend.data._classes import number_classes
from pbbackend.data._settings import Settings
from pbbackend.data.columns import Names
from pbbackend.data.tables._numbers import FEW, are_amounts, read_numbers, word_error
from pbbackend.data.tables._table import Column

_ROWS_A_CLASS = 10
_MOST_COMPARED = 200  # Classes, each with each.


@dataclass(frozen=True)
class Labels:
    """`values` is int64 class numbers, or float quantities. `names` is None where a label is its own number."""

    values: Array
    names: tuple[str, ...] | None = None

    @property
    def are_quantities(self) -> bool:
        return self.values.dtype.kind == "f"


def gaps_in(column: Column, class_names: Sequence[str] = ()) -> NDArray[np.bool_]:
    """The rows that have no label. `class_names` are known to be labels."""
    if column.is_compound:
        raise column.error(0, "not one value, as a label must be; set data.label to another column")
    if column.is_typed_number:
        values = column.numbers()
        return ~(values >= 0) if column.class_names else np.isnan(values)  # Hugging Face writes -1 for none.
    gaps, texts = column.table.gaps, column.cells.texts
    if not column.words and not np.isnan(column.cell_values).all() and sum(map(is_number, texts[:FEW])) > 1:
        return column.rows_where(gaps.among_numbers)
    others = [text for text in texts if not gaps.among_names(text)]
    if others and all(len(text) == 2 and text.isupper() for text in others):
        class_names = (*class_names, "NA")  # North America, among such codes.
    return column.rows_where(lambda text: gaps.among_names(text) and text not in class_names)


def read_names(column: Column) -> Labels:
    """Numbered in sorted order, so that the order of the rows does not matter. Numerals sort by their value."""
    texts, seen = column.cells.texts, dict[str, str]()
    for text in (texts[at] for at in np.argsort(-column.cells.counts, kind="stable")):  # The rarer is the typo.
        if not text:
            raise column.error(column.first_row_of(text), "but needs a name; fill it in, or remove the row")
        if (other := seen.setdefault(_plain(text), text)) != text:
            place = column.table.locate(column.first_row_of(other))
            raise column.error(column.first_row_of(text), f"nearly {show(other)} of {place}; spell them alike")
    order = sorted(range(len(texts)), key=lambda at: sort_key(texts[at]))
    return Labels(np.argsort(order)[column.cells.codes], tuple(texts[at] for at in order))


def sort_key(text: str) -> tuple[float, str, str]:
    return len(text) if text.isdecimal() else np.inf, normalize_name(text), text


def read_labels(column: Column, settings: Settings, *, are_categories: bool, are_numbers: bool) -> Labels:
    if column.class_names:
        return Labels(read_numbers(column).astype(np.int64), tuple(column.class_names))
    if are_categories:
        return read_names(column)
    texts = [] if column.is_typed_number or are_numbers else column.cells.texts
    if words := [text for text in texts if not is_number(text) or text.isalpha()]:
        if not settings.is_first_release:  # Its run has begun, so they passed its checks.
            _check_words(column, words, wants_quantity=settings.target == "quantity")
        return read_names(column)
    values = read_numbers(column)
    if settings.target == "quantity" or are_numbers or (values != np.rint(values)).any():
        return Labels(values)
    classes = np.unique(values)
    is_scattered = len(classes) > max(FEW, len(values) / _ROWS_A_CLASS) or (
        2 * len(classes) > len(values) and classes[-1] - classes[0] > FEW
    )
    return Labels(values) if is_scattered else Labels(*number_classes(values, classes))


def read_labels_as(column: Column, names: Sequence[str] | None, *, are_quantities: bool) -> Array:
    """The labels of another file, numbered as the training rows' are."""
    if names is None:
        values = read_numbers(column)
        if not are_quantities and (is_odd := (values < 0) | (values != np.rint(values))).any():
            raise column.error(int(np.argmax(is_odd)), "no class: the training rows have whole numbers from 0")
        return values.astype(np.float32 if are_quantities else np.int64)
    texts = column.cells.texts
    if column.class_names:
        texts = [column.class_names[int(text)] for text in texts]
    exact, nearly = Names(names, column.table.decimal), {_plain(name): at for at, name in enumerate(names)}
    numbers = [at if (at := exact.number_of(text)) >= 0 else nearly.get(_plain(text), -1) for text in texts]
    values = np.array(numbers, np.int64)[column.cells.codes]
    if values.min() < 0:
        raise column.error(int(np.argmin(values)), f"none of the classes {shorten(', '.join(names))}")
    return values


def _plain(text: str) -> str:
    """Single letters may well differ by case alone, as in a set of handwritten characters."""
    return normalize_name(unicodedata.normalize("NFKC", text)).rstrip(".") if len(text) > 1 else text


def _check_words(column: Column, words: list[str], *, wants_quantity: bool) -> None:
    """Refuse text that would become a class by accident."""
    texts, counts, rows = column.cells.texts, column.cells.counts, len(column.values)
    if column.name in texts:
        row = column.first_row_of(column.name)
        if all(each.text_at(row) == each.name for each in column.table.columns if each.name):
            raise column.error(row, "the header again; remove the row")
    if len(words) < len(texts) and column.words:
        has_fractions = any(is_number(text) and ("." in text or "," in text) for text in texts)
        first = texts[column.cells.codes[0]]
        if not column.table.has_header and words == [first] and counts[column.words].sum() == 1 and first != "inf":
            raise column.error(0, f"not a number, unlike the cells below it; {column.table.header_advice()}")
        if has_fractions or 4 * counts[column.words].sum() < rows:
            raise word_error(column, may_be_categories=True)
    if (wants_quantity or len(texts) > FEW) and are_amounts(words):
        raise word_error(column)
    if len(texts) > max(FEW, rows / 2):
        what = f"one of {len(texts):,} different texts, hardly classes; set data.label to another column"
        raise column.error(column.first_row_of(words[0]), what)
    if rows < _ROWS_A_CLASS * (len(texts) - 1):
        return
    if counts[column.cells.codes[0]] == 1 and not column.table.has_header:
        raise column.error(0, f"in no other row; {column.table.header_advice()}")
    if len(texts) <= _MOST_COMPARED:
        common = [text for text, count in zip(texts, counts, strict=True) if count >= _ROWS_A_CLASS]
        for text in (text for text, count in zip(texts, counts, strict=True) if count == 1):
            if meant := next((other for other in common if _is_typo_of(text, other)), None):
                what = f"in no other row, and nearly {show(meant)}; correct it, or remove the row"
                raise column.error(column.first_row_of(text), what)


def _is_typo_of(text: str, other: str) -> bool:
    """Whether it is the other cut short or mistyped. "type 12" is not a typo of "type 1"."""
    if any(map(str.isdigit, text + other)):
        return False
    return other.startswith(text) or (len(text) > 3 and SequenceMatcher(None, text, other).ratio() >= 0.85)
