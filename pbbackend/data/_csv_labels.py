"""A CSV column of labels or of clients' names, turned into numbers."""

import array
import unicodedata
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np

from pbbackend._util.wording import normalize_name, show
from pbbackend.data._arrays import Array
from pbbackend.data._csv_columns import Columns
from pbbackend.data._csv_numbers import Numbers, is_missing, is_number
from pbbackend.data._csv_rows import Row
from pbbackend.errors import DataError

_FEW_CLASSES = 20
_ROWS_A_CLASS = 10
_MOST_COMPARED = 200  # Classes, each with each.
_LARGEST_KEPT_LABEL = 999


@dataclass(frozen=True)
class Labels:
    """`values` is int64 class numbers, or float quantities. `names` is None where a label is its own number."""

    values: Array
    names: tuple[str, ...] | None = None


class TextColumn:
    """One column's cells. Each different text is held once, with the line where it first occurs."""

    def __init__(self, columns: Columns, at: int) -> None:
        self._columns = columns
        self._at = at
        self._codes: dict[str, int] = {}
        self._lines = array.array("q")
        self._rows = array.array("q")

    def add(self, row: Row) -> None:
        text = unicodedata.normalize("NFC", " ".join(row.cells[self._at].split()))
        if not text:
            raise self._columns.cell_error(row.line, self._at, text, "")
        code = self._codes.setdefault(text, len(self._codes))
        if code == len(self._lines):
            self._lines.append(row.line)
        self._rows.append(code)

    def as_names(self) -> Labels:
        """Numbered in sorted order, so that the order of the rows does not matter. Numerals sort by their value."""
        seen: dict[str, str] = {}
        for text in self._codes:
            # Single letters may well differ by case alone, as in a set of handwritten characters.
            plain = normalize_name(unicodedata.normalize("NFKC", text)).rstrip(".") if len(text) > 1 else text
            if (other := seen.setdefault(plain, text)) != text:
                raise self._error(text, f"nearly {show(other)} of line {self._line(other)}; spell them alike")
        names = sorted(
            self._codes, key=lambda text: (len(text) if text.isdecimal() else np.inf, normalize_name(text), text)
        )
        order = np.argsort([self._codes[name] for name in names])
        return Labels(order[np.asarray(self._rows)], tuple(names))

    def as_labels(self, numbers: Numbers, *, wants_quantity: bool) -> Labels:
        words = [text for text in self._codes if not is_number(text) or text.isalpha()]
        if words:
            self._check_words(words, wants_quantity=wants_quantity)
            return self.as_names()
        different = np.array([self._read(text, numbers) for text in self._codes])
        values = different[np.asarray(self._rows)]
        classes = np.unique(different)
        is_scattered = len(classes) > max(_FEW_CLASSES, len(values) / _ROWS_A_CLASS) or (
            2 * len(classes) > len(values) and classes[-1] - classes[0] > _FEW_CLASSES
        )
        if wants_quantity or is_scattered or (classes % 1).any():
            return Labels(values)
        if classes[0] >= 0 and classes[-1] <= max(_LARGEST_KEPT_LABEL, len(classes)):
            return Labels(values.astype(np.int64))
        return Labels(np.searchsorted(classes, values), tuple(str(int(value)) for value in classes))

    def _check_words(self, words: list[str], *, wants_quantity: bool) -> None:
        """Refuse text that would become a class by accident."""
        counts = np.bincount(np.asarray(self._rows))
        if len(words) < len(self._codes):
            is_rare = 4 * counts[[self._codes[word] for word in words]].sum() < len(self._rows)
            has_fractions = any(is_number(text) and ("." in text or "," in text) for text in self._codes)
            if missing := next(filter(is_missing, words), None):
                raise self._error(missing, "a missing value; fill it in, or remove the row")
            if is_rare or has_fractions:
                raise self._error(words[0], "not a number, as most labels are")
        if (wants_quantity or len(counts) > _FEW_CLASSES) and all(map(_is_amount, words)):
            raise self._error(words[0], "a number with a sign of its unit; save the column as plain numbers")
        if len(counts) > max(_FEW_CLASSES, len(self._rows) / 2):
            other = "" if self._columns.is_label_assumed else " to another column"
            raise self._error(
                words[0], f"one of {len(counts):,} different texts, hardly classes; set data.label{other}"
            )
        if len(self._rows) < _ROWS_A_CLASS * (len(counts) - 1):
            return
        first, last = next(iter(self._codes)), next(reversed(self._codes))
        if counts[0] == 1 and not self._columns.header:
            raise self._error(first, f"in no other row; if this is a header, set data.label = {show(first)}")
        if counts[-1] == 1 and normalize_name(last).rstrip(":") in (
            "total",
            "totals",
            "grand total",
            "sum",
            "mean",
            "average",
        ):
            raise self._error(last, "a summary and not a label; remove the row")
        if len(counts) <= _MOST_COMPARED:
            common = [text for text, count in zip(self._codes, counts, strict=True) if count >= _ROWS_A_CLASS]
            for text in (text for text, count in zip(self._codes, counts, strict=True) if count == 1):
                if meant := next((other for other in common if _is_typo_of(text, other)), None):
                    raise self._error(text, f"in no other row, and nearly {show(meant)}; correct it, or remove the row")

    def _read(self, text: str, numbers: Numbers) -> float:
        try:
            return numbers.read(text)
        except ValueError as error:
            raise self._error(text, str(error)) from None

    def _line(self, text: str) -> int:
        return self._lines[self._codes[text]]

    def _error(self, text: str, what: str) -> DataError:
        return self._columns.cell_error(self._line(text), self._at, text, what)


def _is_amount(text: str) -> bool:
    return is_number("".join(each for each in text if each != "%" and unicodedata.category(each) != "Sc"))


def _is_typo_of(text: str, other: str) -> bool:
    """Whether it is the other cut short or mistyped. "type 12" is not a typo of "type 1"."""
    if any(map(str.isdigit, text + other)):
        return False
    return other.startswith(text) or (len(text) > 3 and SequenceMatcher(None, text, other).ratio() >= 0.85)
