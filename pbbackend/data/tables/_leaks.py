"""Columns that would give the label away: row counters, clocks, and copies of the label.

A few rows rule out nearly every other column, so that few are read whole.
"""

import math
import re
from functools import cached_property

import numpy as np

from pbbackend._util.wording import normalize_name
from pbbackend.data._arrays import Array
from pbbackend.data.tables._numbers import FEW
from pbbackend.data.tables._table import SOME_ROWS, Column

# These may also name a measurement, so their values must differ from row to row.
_PERHAPS_AN_ID = re.compile(
    r".*id|index|idx|#|row|(.*[ _.-]|row|sample|case)?(n[°º]|no|nr|num|number|num[eé]ro|key)\.?"
)
_STAMP = re.compile(r".*stamp.*|ts|(unix|epoch|posix)([ _.-]?time)?|.*[ _.-]at")
# These may also name a duration, so their values must start near 0.
_PERHAPS_A_CLOCK = re.compile(
    r"(t|time|elapsed([ _.-]?time)?|sec|secs|seconds)([ _.-]*[(\[]?(m?s|secs?|seconds)[)\]]?)?"
)
_LABEL_WORDS = {"label", "labels", "class", "target", "outcome", "y", "code", "encoded", "name", "copy"}
_ANSWERS = {"yes", "no", "y", "n"}
_UNIX_SECONDS = 0.9e9, 2.2e9  # From 1998 to 2039.
_LONGEST_RECORDING_S = 3.2e8
_EXPECTED_REPEATS = 10
_NEGLIGIBLE_CHANCE = 1e-8
_FOLLOWS_THE_ROWS = "it follows the order of the rows, which gives the label away"


class Leaks:
    def __init__(self, label: Column, labels: Array) -> None:
        self._label = label
        self._labels = labels

    @cached_property
    def _class_sizes(self) -> Array:
        """Empty for quantities."""
        sizes = np.bincount(self._labels) if self._labels.dtype == np.int64 else np.zeros(0, np.int64)
        return sizes[sizes > 0]

    @cached_property
    def _is_sorted_by_label(self) -> bool:
        changes = int(np.count_nonzero(self._labels[1:] != self._labels[:-1]))
        return len(self._labels) >= FEW and 0 < changes < 2 * len(self._class_sizes)

    @cached_property
    def _mixed_rows_start(self) -> int:
        """The rows from here have several classes, even in a sorted file."""
        return max(int(np.argmax(self._labels != self._labels[0])) - SOME_ROWS // 2, 0)

    def why_counter(self, column: Column) -> str | None:
        """A model would learn from it where a row stands in the file, and so its label if the file is sorted."""
        first = column.some_numbers()
        first = first[np.isfinite(first)]
        if len(first) < 2:
            return None
        if not (first % 1).any() and len(set(first.tolist())) == len(first) and (why := self._why_id(column)):
            return why
        if not (_is_in_order(first) and self._is_sorted_by_label):
            return None
        if first[0] == first[-1] and first[0] == column.some_numbers(len(self._labels) - 1)[0]:
            return None  # A constant, or a flag that is rarely set.
        values = column.numbers()
        values = values[np.isfinite(values)]
        if len(values) < FEW or not _is_in_order(values):
            return None
        return _FOLLOWS_THE_ROWS if _has_even_steps(values) or _is_clock(column.name, values) else None

    def _why_id(self, column: Column) -> str | None:
        """For whole numbers that never repeat."""
        values, rows = column.numbers(), len(column.values)
        is_in_order = (values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all()
        if (values != np.rint(values)).any() or not (is_in_order or (np.diff(np.sort(values)) > 0).all()):
            return None
        span = values.max() - values.min() + 1
        if _PERHAPS_AN_ID.fullmatch(normalize_name(column.name)) or (span == rows >= _EXPECTED_REPEATS):
            return "it numbers the rows"
        if rows * rows > 2 * _EXPECTED_REPEATS * span:
            return "it looks like an id, since no value repeats though they lie close"
        return _FOLLOWS_THE_ROWS if is_in_order and self._is_sorted_by_label else None

    def matches_label(self, column: Column) -> bool:
        """Whether it has a name or a whole number for each class. In a few rows, that may well be chance."""
        labels, start = self._labels, self._mixed_rows_start
        some: Array = column.some_numbers(start)
        if labels.dtype != np.int64 or (some[np.isfinite(some)] % 1).any():
            return False
        if not column.is_typed_number:
            some = column.cells.codes[start : start + len(some)]
        if not _pair_up(some, labels[start : start + len(some)]):
            return False
        sizes = self._class_sizes
        if len(sizes) < 2 or len(labels) - sizes.max() < FEW or len(labels) < _EXPECTED_REPEATS * len(sizes):
            return False
        return _pair_up(column.numbers() if column.is_typed_number else column.cells.codes, labels)

    def is_copy(self, column: Column) -> bool:
        """For a column that matches the label. So would an answer that decides it, so it takes a further sign."""
        label, words = self._label, _words_of(column.name)
        if words & (_LABEL_WORDS | {word for word in _words_of(label.name) if len(word) > 2 and word.isalpha()}):
            return True
        if column.words and label.words:
            texts = set(map(normalize_name, column.cells.texts))
            return texts == set(map(normalize_name, label.cells.texts)) and not texts <= _ANSWERS
        return len(self._class_sizes) > 2 and bool(column.words or label.words)  # Names beside their numbers.


def _words_of(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


def _is_in_order(values: Array) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())


def _has_even_steps(values: Array) -> bool:
    """Sorted measurements have some very small steps, whereas a counter or a sampling clock has none, but may pause.

    Of n random values, all steps exceed a share s of the mean step with a chance of (1 - s) ** (n - 1) at most.
    """
    steps = np.abs(np.diff(values))
    if not steps.min():
        return False
    share = steps.min() * math.log(2) / np.median(steps)  # The median of random steps is ln 2 times their mean.
    return bool(len(steps) * math.log1p(-share) < math.log(_NEGLIGIBLE_CHANCE))


def _is_clock(name: str, values: Array) -> bool:
    """Events that come at random look like sorted measurements, so only the name or the range can tell."""
    low, high = sorted((values[0], values[-1]))
    if low == high:
        return False
    name = name if name == "T" else normalize_name(name)  # A temperature.
    if _STAMP.fullmatch(name) or (_PERHAPS_A_CLOCK.fullmatch(name) and 0 <= low < high / 10):
        return True
    first, last = _UNIX_SECONDS
    ranges = ((low / unit, high / unit) for unit in (1, 1e3, 1e6, 1e9))
    return any(first < start and end < min(last, start + _LONGEST_RECORDING_S) for start, end in ranges)


def _pair_up(values: Array, labels: Array) -> bool:
    """Whether each class has one value, and no other class has it. A gap counts as a value."""
    values = np.nan_to_num(values, nan=np.inf)
    of_class = np.full(labels.max() + 1, np.nan)
    of_class[labels] = values
    used = of_class[~np.isnan(of_class)]
    return len(set(used.tolist())) == len(used) and bool((of_class[labels] == values).all())
