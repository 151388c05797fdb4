"""Where the table starts in a text file or a sheet. It is decided from the first rows."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from pbbackend._util.wording import counted, normalize_name, shorten
from pbbackend.data._cells import Gaps, is_number
from pbbackend.data._errors import data_error

_HEAD_ROWS = 200
_HEAD_CELLS = 1 << 16
_GAPS = Gaps()


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def extent(self) -> int:
        """Its length without the empty cells at its end."""
        return next((at for at in range(len(self.cells), 0, -1) if self.cells[at - 1].strip()), 0)


@dataclass(frozen=True)
class Layout:
    where: object
    names: list[str]  # Empty texts if there is no header.
    header_line: int | None
    body: list[Row]  # The first samples.
    warnings: list[str]

    def check_width(self, row: Row) -> None:
        width = len(self.names)
        if len(row.cells) < width or any(map(str.strip, row.cells[width:])):
            found = counted(len(row.cells) if len(row.cells) < width else row.extent, "cell")
            others = f"the header on line {self.header_line} has" if self.header_line else "most rows have"
            is_first = row.line == self.body[0].line
            hint = "; if the header is elsewhere, set data.header to its line" if is_first else ""
            raise data_error(self.where, f"line {row.line} has {found}, but {others} {width}{hint}")


def head_of(rows: Iterable[Row]) -> list[Row]:
    head: list[Row] = []
    for row in itertools.islice(rows, _HEAD_ROWS):
        head.append(row)
        if len(head) > 20 and len(head) * len(row.cells) > _HEAD_CELLS:
            break
    return head


def find_layout(where: object, head: list[Row], known: Collection[str], *, header_line: int | None) -> Layout:
    """`known` are likely names of columns, normalized. `header_line` is the user's word: 0 for no header."""
    if not head:
        raise data_error(where, "the file is empty")
    if all(row.filled < 2 for row in head):
        raise data_error(where, "it has one column, but needs two or more; if it has, set data.separator")
    if header_line is None:
        header, body = _find_header(head, known)
    elif header_line:
        header, body = head[0], head[1:]
    else:
        header, body = None, list(itertools.dropwhile(lambda row: row.filled < 2, head))
    if not body:
        raise data_error(where, "it has a header, but no rows")
    length = Counter(len(row.cells) for row in body).most_common(1)[0][0]
    width = max(row.extent for row in body if len(row.cells) == length)
    if header is None:
        return Layout(where, [""] * width, None, body, [])
    names = header.cells[: header.extent]
    if len(names) + 1 == length == width and len({row.cells[0] for row in body}) == len(body) > 2:
        names = names if len(header.cells) == length else ["", *names]  # R leaves out the cell above its row names.
    warnings = []
    if _is_units(body):
        texts = shorten(", ".join(cell.strip() for cell in body[0].cells if cell.strip()))
        warnings.append(f"left out line {body[0].line}, a row of units or a second header: {texts}")
        body = body[1:]
    return Layout(where, names, header.line, body, warnings)


def _is_word(cell: str) -> bool:
    return not is_number(cell) and not _GAPS.among_numbers(cell)


def _recurs(rows: list[Row], at: int) -> bool:
    """Whether the first row's cell comes again in its column."""
    return any(row.cells[at : at + 1] == [rows[0].cells[at]] for row in rows[1:])


def _is_units(body: list[Row]) -> bool:
    """Whether the first row has words above columns of numbers, and nothing that a sample would have."""
    first, below = body[0], body[1:21]
    if not below or any(is_number(cell) and cell.strip() != "1" for cell in first.cells):
        return False
    words = [at for at, cell in enumerate(first.cells) if _is_word(cell)]
    columns = ([row.cells[at] for row in below if at < len(row.cells)] for at in words)
    is_above_numbers = [any(map(is_number, cells)) and not any(map(_is_word, cells)) for cells in columns]
    has_ones = any(map(is_number, first.cells))  # The unit of a pure number, or else a sample's value.
    return sum(is_above_numbers) > has_ones and not any(_recurs(body, at) for at in words)


def _find_header(head: list[Row], known: Collection[str]) -> tuple[Row | None, list[Row]]:
    """The header, if any, and the rows below it. What stands above it is a title."""
    is_numeral = cache(is_number)
    numbers = [{at for at, cell in enumerate(row.cells) if is_numeral(cell)} for row in head]
    samples = [row for row, found in zip(head, numbers, strict=True) if found]
    if len(head) > 10 and 4 * len(samples) < len(head):  # A table of text, with a number in its title at most.
        samples, numbers = [], [set() for _ in head]
    counts = Counter(at for found in numbers for at in found)
    numeric = {at for at, count in counts.items() if 2 * count > len(samples)}
    filled, extent = Counter((row.filled, row.extent) for row in reversed(samples or head)).most_common(1)[0][0]
    has_fractions = any("." in cell or "," in cell for row in samples for cell in row.cells if is_numeral(cell))

    def is_named(index: int) -> bool:
        # A word that comes again below it is a value, such as the label "target", unless all of the row does.
        rows = [head[index], *(row for row in head[index + 1 :] if row.cells != head[index].cells)]
        return any(normalize_name(cell) in known and not _recurs(rows, at) for at, cell in enumerate(rows[0].cells))

    def is_header(index: int) -> bool:
        cells = [cell.strip() for cell in head[index].cells]
        if not numeric:
            recurring = sum(_recurs(head[index:], at) for at, cell in enumerate(cells) if cell)
            return 3 * recurring < head[index].filled or is_named(index)
        words = [at for at in numeric if at < len(cells) and _is_word(cells[at])]
        numerals = [cells[at] for at in sorted(numbers[index])]
        # pandas names columns 0, 1, 2, ... A sample might start so too, but hardly for long or among fractions.
        is_counting = len(numerals) > (2 if has_fractions else 9) and numerals == list(map(str, range(len(numerals))))
        return 2 * len(words) > len(numeric) or is_counting or is_named(index)

    def is_full(row: Row) -> bool:
        return row.filled >= max(filled, 2) or (row.filled >= max(filled - 1, 2) and row.extent >= extent)

    start = next((index for index, row in enumerate(head) if is_full(row)), 0)
    if not is_header(start):
        # Rows above that are too short to pass for samples must be reported, not dropped. A title is one cell of text.
        while start and (head[start - 1].filled > 1 or numbers[start - 1]):
            start -= 1
            if is_header(start):
                break
        else:
            return None, head[start:]
    # A title can be as wide as the table, or wider. The header is then known by its names, or by the gap above it.
    for index in range(start + 1, min(start + 10, len(head) - 1)):
        if is_named(start) or (is_full(head[index]) and not is_header(index)):
            break
        is_below_title = head[index].line > head[start].line + 1 or len(head[start].cells) != len(head[index].cells)
        if is_full(head[index]) and (is_named(index) or (numeric and is_below_title)):
            start = index
    return head[start], head[start + 1 :]
