"""What the text of a table's cell stands for: a number, a name, or no value."""

import re
import unicodedata
from collections.abc import Iterable

LARGEST = 1e30  # Differences of two still fit a float32.
_GAP_WORDS = ("", "NA", "N/A", "NaN", "null", "?", "<NA>", "#N/A", "#VALUE!", "#DIV/0!", "#REF!", "#NUM!", "#NAME?")
_GAP_WORDS_AMONG_NUMBERS = ("None", "-", "--", ".", "\u2013", "\u2014")  # Among names, these are names.
_TRUTHS = {"true": 1.0, "false": 0.0}
_PLAIN_SIGNS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})
_FORMS = {
    mark: re.compile(
        rf"""[-+]?
        (?: (?: \d+ | [1-9]\d{{0,2}} (?P<group>[{other} ']) \d{{3}} (?:(?P=group)\d{{3}})* ) (?:[{mark}]\d*)?
          | [{mark}]\d+ )
        (?:[eE][-+]?\d+)?""",
        re.VERBOSE,
    )
    for mark, other in (".,", ",.")
}


def clean(cell: str) -> str:
    """Without the differences that do not show: in spacing, and in how an accent is stored."""
    return unicodedata.normalize("NFC", " ".join(cell.split()))


def read_number(cell: str, mark: str | None) -> float | None:
    """With a decimal point or comma, and perhaps in groups of three. With no `mark`, it must have one reading only."""
    if mark is None:
        readings = {read_number(cell, each) for each in ".,"} - {None}
        return readings.pop() if len(readings) == 1 else None
    text = (cell if cell.isascii() else cell.translate(_PLAIN_SIGNS)).strip()
    if not (match := _FORMS[mark].fullmatch(text)):
        return _TRUTHS.get(text.lower())
    return float((text.replace(match["group"], "") if match["group"] else text).replace(",", "."))


def is_number(cell: str) -> bool:
    """Whether it is one with either decimal mark."""
    if _FORMS["."].fullmatch(cell):  # As most cells are.
        return True
    return read_number(cell, ".") is not None or read_number(cell, ",") is not None


def mark_shown_by(cell: str) -> str | None:
    """The decimal mark, if the cell is a number with only one of the two."""
    if "." not in cell and "," not in cell:
        return None
    marks = [mark for mark in ".," if read_number(cell, mark) is not None]
    return marks[0] if len(marks) == 1 else None


def as_text(value: object) -> str:
    """A value of a typed column, as a text file would have it."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return "" if value is None else str(value)


class Gaps:
    """The texts that stand for no value: those that programs write, and the `extra` ones of `data.missing`."""

    def __init__(self, extra: Iterable[str] = ()) -> None:
        self.extra = tuple(map(clean, extra))
        self.spellings = (*_GAP_WORDS, *_GAP_WORDS_AMONG_NUMBERS, *self.extra)
        self.values = [value for text in self.extra if (value := read_number(text, ".")) is not None]
        self._among_names = {text.casefold() for text in (*_GAP_WORDS, *self.extra)}
        self._among_numbers = {text.casefold() for text in self.spellings}

    def among_names(self, cell: str) -> bool:
        return cell.strip().casefold() in self._among_names

    def among_numbers(self, cell: str) -> bool:
        return cell.strip().casefold() in self._among_numbers
