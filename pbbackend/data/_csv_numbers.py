"""Numbers as spreadsheets write them, with a decimal point or a decimal comma, and perhaps in groups of three."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LARGEST = 1e30  # Differences of two still fit a float32.
_MISSING = {"na", "n/a", "nan", "null", "none", "?", "-", "#n/a", "#value!", "#div/0!", "#ref!", "#num!", "#name?"}
_TRUTHS = {"true": 1.0, "false": 0.0}
_PLAIN_SIGNS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})
_ZEROS = str.maketrans("123456789", "0" * 9)
_LONG_NUMERAL = "0" * 19  # It may not fit an int64.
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


def _read(cell: str, mark: str) -> float | None:
    text = cell.translate(_PLAIN_SIGNS).strip()
    if not (match := _FORMS[mark].fullmatch(text)):
        return _TRUTHS.get(text.lower())
    return float((text.replace(match["group"], "") if match["group"] else text).replace(",", "."))


@functools.lru_cache(maxsize=4096)
def is_number(cell: str) -> bool:
    """Whether it is one with either decimal mark."""
    return _read(cell, ".") is not None or _read(cell, ",") is not None


def is_missing(cell: str) -> bool:
    """Whether it is one of the words that programs write for no value."""
    return cell.strip().lower() in _MISSING


class Numbers:
    """The numbers of one file, which has one decimal mark: that of its first number that can be read only one way.

    `cells` gives every numeric cell with its line, from the start. It is called once, and only if a mark turns up.
    """

    def __init__(self, cells: Callable[[], Iterable[tuple[int, str]]], separator: str) -> None:
        self._cells = cells
        self._separator = separator

    @functools.cached_property
    def _evidence(self) -> tuple[str | None, str]:
        """The decimal mark, if the file shows it, and what shows it."""
        for line, cell in self._cells():
            if "." in cell or "," in cell:
                marks = [mark for mark in ".," if _read(cell, mark) is not None]
                # Between commas, 1.234 is what every program writes for a little over one.
                if len(marks) == 1 or (marks and self._separator == "," and "," not in cell):
                    return marks[0], f'line {line} has "{cell.strip()}"'
        return None, ""

    def read(self, cell: str) -> float:
        """Raises ValueError with the words that follow the cell's place."""
        mark, evidence = self._evidence if "." in cell or "," in cell else (".", "")
        value = _read(cell, mark) if mark else None
        if value is not None:
            if abs(value) > _LARGEST:
                raise ValueError(f"beyond the limit of {_LARGEST:g}")
            return value
        if not is_number(cell):
            raise ValueError("a missing value; fill it in, or remove the row" if is_missing(cell) else "not a number")
        if mark:
            name = "point" if mark == "." else "comma"
            raise ValueError(f"not a number with a decimal {name}, though {evidence}; use one decimal mark throughout")
        text = cell.strip()
        raise ValueError(
            f"a fraction or a number in thousands, and no other cell shows which; "
            f'write "{text}0" for the one, or "{text}{"," if "." in text else "."}0" for the other'
        )

    def read_plain(self, rows: Sequence[Sequence[str]]) -> NDArray[Any] | None:
        """All of `rows` at numpy's speed, or None if any cell needs a closer look from `read`."""
        text = "\n".join(map(";".join, rows))
        if marks := [mark for mark in ".," if mark in text]:
            if marks != [self._evidence[0]]:
                return None
            text = text.replace(",", ".")
        if not text.strip():
            return None
        # Whole numbers parse five times as fast. The letters are those of exponents, NaN and infinity.
        is_whole = (
            not marks and not any(letter in text for letter in "eEnN") and _LONG_NUMERAL not in text.translate(_ZEROS)
        )
        try:
            values = np.loadtxt(
                text.split("\n"), np.int64 if is_whole else float, delimiter=";", comments=None, ndmin=2
            )
        except ValueError:
            return None
        return values if values.shape == (len(rows), len(rows[0])) and np.abs(values).max() <= _LARGEST else None
