"""Where a CSV file's table starts, and what each of its columns is for. All is decided from the first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pbbackend._util.wording import normalize_name, shorten, show, suggestion
from pbbackend.data._csv_numbers import is_missing, is_number
from pbbackend.data._csv_rows import Row, Rows
from pbbackend.data._errors import data_error
from pbbackend.errors import DataError

_LABEL_WORDS = ("label", "class", "target")
_MISSPELT_LABEL = re.compile(r"labels|lables?|labe|labl|labell|lebel|lael|lbel")
_ID_NAME = re.compile(
    r"(.*[ _.-])?id|index|idx|unnamed: 0|#|(row|sample|case|record)?[ _.-]?(n[°º]|no|nr|num|number|num[eé]ro)\.?|row"
)


@dataclass(frozen=True, kw_only=True)
class ColumnSettings:
    """What the user said: columns by name or by place, and whether a numeric label is a quantity to predict."""

    label: str | None = None
    client: str | None = None
    ignore: tuple[str, ...] = ()
    wants_quantity: bool = False


class Columns:
    """`label`, `client`, `features` and `blank` are places in a row, from 0. The samples start at `first_line`."""

    def __init__(self, rows: Rows, choices: ColumnSettings) -> None:
        self._path = rows.path
        if not rows.head:
            raise data_error(self._path, "the file is empty")
        if all(_filled(row) < 2 for row in rows.head):
            raise data_error(self._path, "it has one column, but needs two or more, between commas, semicolons or tabs")
        named = [name for name in (choices.label, choices.client, *choices.ignore) if name and not name.isdecimal()]
        self.header, self._body = _find_header(rows.head, {*map(normalize_name, named), *_LABEL_WORDS})
        if not self._body:
            raise data_error(self._path, "it has a header, but no rows")
        self.first_line = self._body[0].line
        self.width = Counter(map(_extent, self._body)).most_common(1)[0][0]
        if self.header:
            self.width = _extent(self.header)
        self._names = [" ".join(cell.split()) for cell in self.header.cells] if self.header else []
        self._names = (self._names + [""] * self.width)[: self.width]
        for row in self._body:
            self.check_width(row)
        self.blank = [at for at, name in enumerate(self._names) if not name and not any(self._sample(at))]
        self._assign(choices)

    def check_width(self, row: Row) -> None:
        if len(row.cells) < self.width or any(map(str.strip, row.cells[self.width :])):
            found = len(row.cells) if len(row.cells) < self.width else _extent(row)
            others = f"the header on line {self.header.line} has" if self.header else "most rows have"
            cells = f"{found} cell{'s' * (found > 1)}"
            raise data_error(self._path, f"line {row.line} has {cells}, but {others} {self.width}")

    def describe(self, at: int) -> str:
        return f"column {at + 1} ({show(self._names[at])})" if self._names[at] else f"column {at + 1}"

    def feature_names(self) -> tuple[str, ...] | None:
        return tuple(self._names[at] for at in self.features) if self.header else None

    def config_name(self, at: int) -> str:
        """The column as a config names it."""
        name = self._names[at]
        return show(name) if name and self._named(name) == [at] else str(at + 1)

    def cell_error(self, line: int, at: int, cell: str, what: str) -> DataError:
        found = (
            f"is {show(cell.strip())}, which is {what}" if cell.strip() else "is empty; fill it in, or remove the row"
        )
        return data_error(self._path, f"line {line}, {self.describe(at)} {found}")

    def _assign(self, choices: ColumnSettings) -> None:
        taken: dict[int, str] = {}

        def take(key: str, name: str) -> int:
            at = self._find(key, name)
            if taken.setdefault(at, key) != key:
                raise data_error(self._path, f"{taken[at]} and {key} both name {self.describe(at)}")
            return at

        for name in choices.ignore:
            take("data.ignore", name)
        label = None if choices.label is None else take("data.label", choices.label)
        self.client = None if choices.client is None else take("data.client", choices.client)
        free = [at for at in range(self.width) if at not in taken and at not in self.blank]
        if self.client is None:
            self.client = self._default(free, "data.client", "client", "client_id")
        if label is None:
            label = self._default(free, "data.label", "label")
        free = [at for at in free if at not in (label, self.client)]
        if self.header and free and not self._names[free[0]] and self._tells_rows_apart(free[0]):
            del free[0]  # The row names of pandas and R.
        self.is_label_assumed = label is None
        if len(free) < 1 + self.is_label_assumed:
            raise data_error(self._path, "no column is left for the features, beside the label")
        self.label = free.pop() if label is None else label
        self.features = free
        self._check_features(choices.ignore)

    def _default(self, free: Sequence[int], key: str, *names: str) -> int | None:
        found = [at for at in free if normalize_name(self._names[at]) in names]
        if len(found) > 1:
            both = " and ".join(map(self.describe, found[:2]))
            raise data_error(self._path, f"{both} could each be meant; set {key} to the number of one")
        return found[0] if found else None

    def _find(self, key: str, name: str) -> int:
        found = self._named(name)
        if len(found) == 1:
            return found[0]
        if found:
            why = f"which is the name of both column {found[0] + 1} and column {found[1] + 1}; give its number"
        elif name.isdecimal() and len(name) < 10:
            if 1 <= int(name) <= self.width:
                return int(name) - 1
            why = f"but the columns are numbered 1 to {self.width}"
        elif self.header:
            hint = suggestion(name, self._names) or f"; it has {shorten(', '.join(filter(None, self._names)))}"
            why = f"but the header on line {self.header.line} has no such column{hint}"
        else:
            why = "but the file has no header; give the column's number, from 1"
        raise data_error(self._path, f"{key} names {show(name)}, {why}")

    def _named(self, name: str) -> list[int]:
        folded = normalize_name(name)
        found = [at for at, other in enumerate(self._names) if other and normalize_name(other) == folded]
        return [at for at in found if self._names[at] == name] or found

    def _check_features(self, ignored: Sequence[str]) -> None:
        """Refuse what is plainly not a measurement. An id would train without complaint, and give away the label."""
        unfit: dict[int, str] = {}
        for at in self.features:
            name, cells = normalize_name(self._names[at]), self._sample(at)
            if self.is_label_assumed and _MISSPELT_LABEL.fullmatch(name):
                raise data_error(
                    self._path,
                    f'{self.describe(at)} is not quite "label", so the label would be the last column; '
                    f"set data.label to {self.config_name(at)} or to {self.config_name(self.label)}",
                )
            if not any(map(is_number, cells)) and (words := [cell for cell in cells if cell and not is_missing(cell)]):
                unfit[at] = f"holds text, such as {show(words[0])}"
            elif _ID_NAME.fullmatch(name) and self._tells_rows_apart(at):
                unfit[at] = "looks like an id"
        if unfit:
            at, why = next(iter(unfit.items()))
            listed = ", ".join([*map(show, ignored), *map(self.config_name, list(unfit)[:20])])
            as_label = f", or data.label = {self.config_name(at)} if it is the label" if self.is_label_assumed else ""
            raise data_error(
                self._path,
                f"{self.describe(at)} {why}, but a feature must be a quantity; set data.ignore = [{listed}]{as_label}",
            )

    def _tells_rows_apart(self, at: int) -> bool:
        cells = self._sample(at)
        return len(set(cells)) == len(cells) > 1 and all(cell.isdecimal() or not is_number(cell) for cell in cells)

    def _sample(self, at: int) -> list[str]:
        return [row.cells[at].strip() for row in self._body]


def _filled(row: Row) -> int:
    return sum(1 for cell in row.cells if cell.strip())


def _extent(row: Row) -> int:
    return next(at for at in range(len(row.cells), 0, -1) if row.cells[at - 1].strip())


def _find_header(head: list[Row], known: set[str]) -> tuple[Row | None, list[Row]]:
    """The header, if any, and the rows below it. What stands above it is a title. `known` are likely column names."""
    numbers = [{at for at, cell in enumerate(row.cells) if is_number(cell)} for row in head]
    samples = [row for row, found in zip(head, numbers, strict=True) if found] or head
    counts = Counter(at for found in numbers for at in found)
    numeric = {at for at, count in counts.items() if 2 * count > len(samples)}
    filled, extent = Counter((_filled(row), _extent(row)) for row in reversed(samples)).most_common(1)[0][0]

    has_fractions = any("." in cell or "," in cell for row in samples for cell in row.cells if is_number(cell))

    def is_named(index: int) -> bool:
        # A word that comes again below it is a value, such as the label "target".
        below = head[index + 1 :]
        return any(
            normalize_name(cell) in known and not any(row.cells[at : at + 1] == [cell] for row in below)
            for at, cell in enumerate(head[index].cells)
        )

    def is_header(index: int) -> bool:
        cells = [cell.strip() for cell in head[index].cells]
        words = [at for at in numeric - numbers[index] if at < len(cells) and cells[at] and not is_missing(cells[at])]
        counted = [cells[at] for at in sorted(numbers[index])]
        # pandas names columns 0, 1, 2, ... A sample might start so too, but hardly for long or among fractions.
        is_counting = len(counted) > (2 if has_fractions else 9) and counted == list(map(str, range(len(counted))))
        return 2 * len(words) > len(numeric) or not counts or is_counting or is_named(index)

    def is_full(row: Row) -> bool:
        return _filled(row) >= max(filled, 2) or (_filled(row) >= max(filled - 1, 2) and _extent(row) >= extent)

    start = next((index for index, row in enumerate(head) if is_full(row)), 0)
    if not is_header(start):
        # Rows above that are too short to pass for samples must be reported, not dropped. A title is one cell of text.
        while start and (_filled(head[start - 1]) > 1 or numbers[start - 1]):
            start -= 1
            if is_header(start):
                break
        else:
            return None, head[start:]
    # A title can be as wide as the table. The header is then known by its names, or by the gap above it.
    for index in range(start + 1, min(start + 10, len(head)) if counts else 0):
        if is_named(start) or (is_full(head[index]) and not is_header(index)):
            break
        if is_full(head[index]) and (is_named(index) or head[index].line > head[start].line + 1):
            start = index
    return head[start], head[start + 1 :]
