"""What all charts share.

No text of a user's enters a chart. Titles and legends are HTML beside it, where the browser has fonts for any script,
long names wrap, and nothing reads `$` as mathematics.
"""

import contextlib
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from numpy.typing import NDArray

HALF_WIDTH = 5.2  # Inches
FULL_WIDTH = 11.0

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


class Chart(NamedTuple):
    title: str
    svg: bytes
    keys: tuple[Key, ...] = ()
    caption: str = ""


def style() -> contextlib.AbstractContextManager[None]:
    """Charts are drawn inside it, so that the user's matplotlibrc has no effect."""
    return matplotlib.style.context(["default", _STYLE])


def panels(width: float, height: float, *, heights: Sequence[int] = (1,)) -> tuple[Figure, list[Axes]]:
    """One above another, with margins that are the same in every chart, so that charts line up in the page."""
    figure = Figure(figsize=(width, height))
    margins = {"left": 0.68 / width, "right": 1 - 0.2 / width, "bottom": 0.48 / height, "top": 1 - 0.12 / height}
    grid = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights, gridspec_kw=margins)
    for axes in grid[:-1, 0]:
        axes.tick_params(bottom=False)
    figure.align_ylabels()
    return figure, list(grid[:, 0])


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
