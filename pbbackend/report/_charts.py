"""What all charts share.

Titles and legends are HTML beside a chart, where long names wrap. The only text of a user's inside one is a client's
name, which is cut short, is left to the browser's fonts, and is never read as mathematics.
"""

import contextlib
import csv
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from numpy.typing import NDArray

from pbbackend.report._words import ClientNames, shortened, visible

HALF_WIDTH = 5.2  # Inches
FULL_WIDTH = 11.0

NAME_CHARACTERS = 18
_MAX_NAMED_ROWS = 25
_LEFT = 0.68
_MUTED = "#5b6472"
_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#c4cad4",
    "axes.formatter.useoffset": False,
    "axes.labelcolor": _MUTED,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "grid.color": "#e8ebf0",
    "path.simplify": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "pbbackend",  # The same folders give the same page.
    "text.parse_math": False,
    "xtick.color": "#c4cad4",
    "xtick.labelcolor": _MUTED,
    "ytick.labelcolor": _MUTED,
    "ytick.left": False,
}


class Key(NamedTuple):
    """An entry of a legend."""

    name: str
    color: str
    tasks: int | None = None


class Line(NamedTuple):
    """An entry of the legend that a saved chart gets. In the page, a section's charts share one."""

    name: str
    color: str
    dashes: str


class Chart(NamedTuple):
    title: str
    svg: bytes
    csv: bytes  # The numbers that are drawn.
    keys: tuple[Key, ...] = ()
    caption: str = ""
    lines: tuple[Line, ...] = ()


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Charts are drawn inside it, so that the user's matplotlibrc has no effect."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", r"Glyph \d+ .*missing|Matplotlib currently does not support"
        )  # It only measures.
        yield


def panels(
    width: float, height: float, *, heights: Sequence[int] = (1,), left: float = _LEFT, bottom: float = 0.48
) -> tuple[Figure, list[Axes]]:
    """One above another, with margins that are the same in every chart, so that charts line up in the page."""
    figure = Figure(figsize=(width, height))
    margins = {"left": left / width, "right": 1 - 0.2 / width, "bottom": bottom / height, "top": 1 - 0.12 / height}
    grid = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights, gridspec_kw=margins)
    for axes in grid[:-1, 0]:
        axes.tick_params(bottom=False)
    figure.align_ylabels()
    return figure, list(grid[:, 0])


def margin_for(names: ClientNames) -> float:
    """In inches, for an axis of clients."""
    return max(_LEFT, 0.4 + 0.075 * min(max(map(len, names.known), default=0), NAME_CHARACTERS))


def name_rows(axes: Axes, clients: NDArray[np.int64], names: ClientNames) -> None:
    """Labels the rows of a chart that has one for each of these clients, from the top."""
    named = spread(len(clients), _MAX_NAMED_ROWS if len(clients) <= _MAX_NAMED_ROWS else 8)
    axes.set_yticks(named, [shortened(names.of(client), NAME_CHARACTERS) for client in clients[named]], fontsize=8.5)
    axes.set_ylim(len(clients), -1)


def boxes(
    axes: Axes, left: NDArray[Any], right: NDArray[Any], bottom: NDArray[Any], top: NDArray[Any], color: str, name: str
) -> None:
    """As one path, which is a fraction of the bytes and the time of a patch each."""
    if len(left):
        corners = np.array([(left, bottom), (right, bottom), (right, top), (left, top)]).transpose(2, 0, 1)
        axes.add_artist(PathPatch(Path.make_compound_path_from_polys(corners), color=color, linewidth=0, gid=name))


def spread(count: int, limit: int) -> NDArray[np.int64]:
    """Up to `limit` evenly spaced places in `range(count)`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(np.int64)


def svg(figure: Figure) -> bytes:
    drawn = io.BytesIO()
    figure.savefig(drawn, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return drawn.getvalue()


def as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    """A spreadsheet would take some names for formulas, and they may come from anybody's data."""
    if isinstance(value, str):
        return "'" * value.startswith(("=", "+", "-", "@", "\t")) + visible(value)
    return value.item() if isinstance(value, np.generic) else value
