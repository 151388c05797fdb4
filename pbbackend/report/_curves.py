"""Accuracy and loss over rounds and over virtual time, a line a run."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter
from numpy.typing import NDArray

from pbbackend.report import _charts
from pbbackend.report._run import Run
from pbbackend.report._tables import Column, Curve

_MAX_POINTS = 1000
_LARGEST = 1e100  # An axis that went much further would overflow.
_COLORS = ("#2563c9", "#e8790c", "#12966b", "#c93a76", "#7a52c7", "#1aa3c4", "#8a6a3b", "#4b5563")
_DASHES = ("solid", "dashed", "dotted")
_TITLES = {"accuracy": "Test accuracy", "loss": "Test loss", "train_loss": "Training loss"}
_AXES = {"round": ("round", "round"), "virtual_s": ("virtual time", "virtual seconds")}


class Pen(NamedTuple):
    """A line's colour and dashes. Both values are also valid in CSS."""

    color: str
    dashes: str


def pen(index: int) -> Pen:
    turn, place = divmod(index, len(_COLORS))
    return Pen(_COLORS[place], _DASHES[turn % len(_DASHES)])


def draw_curves(runs: Sequence[Run]) -> Iterator[_charts.Chart]:
    for measure in _TITLES:
        curves = {
            index: run.history.curves[measure]
            for index, run in enumerate(runs)
            if run.history is not None and measure in run.history.curves
        }
        if curves:
            yield from (_draw(curves, measure, against) for against in _AXES)


def _draw(curves: dict[int, Curve], measure: str, against: str) -> _charts.Chart:
    figure, (axes,) = _charts.panels(_charts.HALF_WIDTH, 2.7)
    for index, curve in curves.items():
        _plot(axes, index, getattr(curve, against), curve.value)
    values = np.concatenate([curve.value for curve in curves.values()])
    finite = values[np.abs(values) < _LARGEST]
    remarks = []
    if measure == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylim(max(axes.get_ylim()[0], 0), min(axes.get_ylim()[1], 1.005))
    elif len(finite) and 0 < 100 * finite.min() < finite.max():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        remarks.append("The scale is logarithmic.")
    if len(finite) < len(values):
        remarks.append("A cross at the top marks a value that is NaN, infinite or beyond any scale.")
    if any(len(curve.value) > _MAX_POINTS for curve in curves.values()):
        remarks.append(f"Long curves are thinned to about {_MAX_POINTS:,} points, which keep their peaks and dips.")
    if not len(finite):
        axes.set_yticks([])
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=against == "round"))
    end = max(getattr(curve, against).max() for curve in curves.values())
    axes.set(xlabel=_AXES[against][1], xlim=(0, 1.02 * end or 1))
    axes.grid(axis="y")
    title = f"{_TITLES[measure]} by {_AXES[against][0]}"
    return _charts.Chart(title, _charts.svg(figure), caption=" ".join(remarks))


def _plot(axes: Axes, index: int, x: Column, values: Column) -> None:
    y = np.where(np.abs(values) < _LARGEST, values, np.nan)
    kept = _thinned(y)
    x, y = x[kept], y[kept]
    is_gap = np.isnan(y)
    beside = np.pad(is_gap, 1, constant_values=True)
    # A line cannot show a point that has no neighbour. The last point is marked too, to show where a run ends.
    is_marked = beside[:-2] & beside[2:]
    is_marked[-1] = True
    color, dashes = pen(index)
    marks = np.flatnonzero(is_marked).tolist()
    axes.plot(x, y, color=color, linestyle=dashes, lw=1.6, marker="o", ms=3.5, markevery=marks, gid=f"run-{index}")
    if is_gap.any():
        gaps = x[is_gap][_charts.spread(is_gap.sum(), 60)]
        top, at_top = np.ones(len(gaps)), axes.get_xaxis_transform()
        axes.plot(gaps, top, "x", color=color, ms=5, transform=at_top, clip_on=False, gid=f"gaps-{index}")


def _thinned(y: Column) -> NDArray[np.int64]:
    """The places of the least and the greatest value of each stretch, or of its first NaN."""
    places = np.arange(len(y))
    if len(y) <= _MAX_POINTS:
        return places
    stretches = np.array_split(places, _MAX_POINTS // 2)
    return np.unique([0, len(y) - 1, *(each[pick(y[each])] for each in stretches for pick in (np.argmin, np.argmax))])
