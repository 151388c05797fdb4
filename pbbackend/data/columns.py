"""How a table's cells become a model's input. It is fitted on the training rows, and saved with the model.

The input has the numbers first, then a flag for each of those that had gaps, and then a flag for each category.
Serving needs only this module, and so no table library.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pbbackend._util.wording import show
from pbbackend.data._cells import LARGEST, Gaps, clean, is_number, read_number
from pbbackend.errors import BadValue

Floats = NDArray[np.float32]
Codes = NDArray[np.int32]


@dataclass(frozen=True, kw_only=True)
class NumberFeature:
    place: int  # In the file's row, from 0.
    fill: float
    has_gaps: bool = False  # In the training rows.


@dataclass(frozen=True, kw_only=True)
class CategoryFeature:
    place: int
    names: Sequence[str]  # "" stands for a gap.


class Names:
    """Finds a text among names. One that is not there as it is spelt may be there by its value, as 1.0 is 1."""

    def __init__(self, names: Iterable[str], mark: str | None) -> None:
        self._by_text = {name: number for number, name in enumerate(names)}
        self._mark = mark

    @cached_property
    def _by_value(self) -> dict[float | None, int]:
        return {_value(name, self._mark): number for name, number in self._by_text.items()} | {None: -1}

    def number_of(self, text: str) -> int:
        """-1 if it is none of them."""
        return self._by_text[text] if text in self._by_text else self._by_value.get(_value(text, self._mark), -1)


def _value(text: str, mark: str | None) -> float | None:
    value = read_number(text, mark)
    return read_number(text, ".") if value is None else value


@dataclass(frozen=True, kw_only=True)
class Columns:
    header: Sequence[str]  # Every column of the file. The names are empty if it had no header.
    label: int
    numbers: Sequence[NumberFeature]
    categories: Sequence[CategoryFeature] = ()
    decimal: str | None = None  # The file's mark, if it showed one.
    missing: Sequence[str] = ()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        numbers = [NumberFeature(**each) for each in stored["numbers"]]
        categories = [CategoryFeature(**each) for each in stored["categories"]]
        return cls(**{**stored, "numbers": numbers, "categories": categories})

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def needs_text(self) -> bool:
        """Whether the training rows had cells that are not numbers."""
        return bool(self.categories) or any(each.has_gaps for each in self.numbers)

    @cached_property
    def places(self) -> list[int]:
        """Of the features, in the file's order."""
        return sorted([each.place for each in self.numbers] + [each.place for each in self.categories])

    @cached_property
    def width(self) -> int:
        return len(self.numbers) + len(self._flagged) + sum(len(each.names) for each in self.categories)

    def name_of(self, place: int) -> str:
        return self.header[place] or f"column {place + 1}"

    def input_names(self) -> tuple[str, ...]:
        return (
            *(self.name_of(each.place) for each in self.numbers),
            *(f"{self.name_of(each.place)}=" for each in self.numbers if each.has_gaps),
            *(f"{self.name_of(each.place)}={name}" for each in self.categories for name in each.names),
        )

    def codes_of(self, category: int, texts: Iterable[str]) -> Codes:
        """Each clean text's number among that feature's categories, or -1 if no training row had it."""
        names, gaps = self._names[category], self._gaps
        return np.array([names.number_of("" if gaps.among_names(text) else text) for text in texts], np.int32)

    def encode(
        self, numbers: Floats, codes: Sequence[Codes], out: Floats, scaling: tuple[Floats, Floats] | None
    ) -> None:
        """`numbers` has a row for each number feature, with NaN for a gap, and is changed. `out` holds zeros.

        `scaling` is the mean and the deviation of each row of `numbers`.
        """
        start = len(self.numbers) + len(self._flagged)
        is_gap = np.isnan(numbers)
        if is_gap.any():
            np.copyto(numbers, self._fills, where=is_gap)
            out[:, len(self.numbers) : start] = is_gap[self._flagged].T
        if scaling is not None:
            numbers -= scaling[0]
            numbers /= scaling[1]
        out[:, : len(self.numbers)] = numbers.T
        row_starts = np.arange(0, out.size, self.width)
        for feature, each in zip(self.categories, codes, strict=True):
            out.reshape(-1)[row_starts + (start + np.maximum(each, 0))] = each >= 0
            start += len(feature.names)

    def encode_rows(self, rows: Sequence[Sequence[str]]) -> Floats:
        """From the file's rows, which may lack the label, or all but the features. Not scaled. Raises BadValue."""
        cells = self._cells_by_place(rows)
        numbers = [[self._number(cell, each.place) for cell in cells[each.place]] for each in self.numbers]
        codes = [self.codes_of(at, map(clean, cells[each.place])) for at, each in enumerate(self.categories)]
        out = np.zeros((len(rows), self.width), np.float32)
        self.encode(np.array(numbers, np.float32).reshape(len(self.numbers), len(rows)), codes, out, None)
        return out

    def encode_request(self, x: NDArray[Any]) -> Floats:
        """As `encode_rows`, from a matrix of UTF-8 cells, or of float32 with NaN for a gap."""
        places = self._places_in(x.shape[1])
        if x.dtype != np.float32:
            try:
                return self.encode_rows([[cell.decode() for cell in row] for row in x.tolist()])
            except UnicodeError:
                raise BadValue("a cell is not UTF-8 text") from None
        if self.categories:
            raise BadValue(f"{self.name_of(self.categories[0].place)} has categories, so rows must be BYTES")
        position = {place: at for at, place in enumerate(places)}
        numbers = x.T[[position[each.place] for each in self.numbers]]
        numbers[np.isin(numbers, np.array(self._gaps.values, np.float32))] = np.nan
        out = np.zeros((len(x), self.width), np.float32)
        self.encode(numbers, [], out, None)
        return out

    def _cells_by_place(self, rows: Sequence[Sequence[str]]) -> dict[int, Sequence[str]]:
        places = self._places_in(len(rows[0])) if rows else self.places
        return {place: [row[at] for row in rows] for at, place in enumerate(places)}

    def _places_in(self, cells: int) -> Sequence[int]:
        """The columns of the file that a row of so many cells has."""
        everything = range(len(self.header))
        for places in self.places, [place for place in everything if place != self.label], everything:
            if len(places) == cells:
                return places
        raise BadValue(
            f"a row has {cells} cells, but must have the file's {len(everything)}, those without the label, "
            f"or the {len(self.places)} features: {', '.join(map(self.name_of, self.places))}"
        )

    def _number(self, cell: str, place: int) -> float:
        if self._gaps.among_numbers(cell):
            return np.nan
        value = read_number(cell, self.decimal)
        value = read_number(cell, None) if value is None else value
        if value is None or abs(value) > LARGEST:
            what = "a fraction or a number in thousands" if value is None and is_number(cell) else "not a usable number"
            raise BadValue(f"{self.name_of(place)} is {show(cell)}, which is {what}")
        return np.nan if value in self._gaps.values else value

    @cached_property
    def _gaps(self) -> Gaps:
        return Gaps(self.missing)

    @cached_property
    def _names(self) -> list[Names]:
        return [Names(each.names, self.decimal) for each in self.categories]

    @cached_property
    def _fills(self) -> Floats:
        return np.array([each.fill for each in self.numbers], np.float32)[:, None]

    @cached_property
    def _flagged(self) -> list[int]:
        return [at for at, each in enumerate(self.numbers) if each.has_gaps]
