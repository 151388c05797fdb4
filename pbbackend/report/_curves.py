"""Draws one chart of lines: a line for each run, or for each setting of a sweep its mean and a band."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter
from numpy.typing import NDArray

from pbbackend.report import _charts
from pbbackend.report._tables import Column
from pbbackend.report._traces import Trace

_MAX_POINTS = 1000
_LARGEST = 1e100  # An axis that went much further would overflow.
_COLORS = ("#2563c9", "#e8790c", "#12966b", "#c93a76", "#7a52c7", "#1aa3c4", "#8a6a3b", "#4b5563")
_DASHES = ("solid", "dashed", "dotted")
PENS = len(_COLORS) * len(_DASHES)
_X_LABELS = {
    "round": "round",
    "step": "step",
    "virtual_s": "virtual seconds",
    "bytes_up": "bytes sent by clients so far",
    "bytes_both": "bytes sent both ways so far",
    "epsilon": "epsilon spent so far",
}


class Pen(NamedTuple):
    """A line's colour and dashes. Both values are also valid in CSS."""

    color: str
    dashes: str


def pen(index: int) -> Pen:
    turn, place = divmod(index, len(_COLORS))
    return Pen(_COLORS[place], _DASHES[turn % len(_DASHES)])


def draw_lines(
    title: str, traces: Mapping[int, Trace], names: Sequence[str], *, measure: str, against: str
) -> _charts.Chart:
    """`traces` and `names` are by the run's place in the page."""
    figure, (axes,) = _charts.panels(_charts.HALF_WIDTH, 2.7)
    drawn = {index: trace.at(_thinned(_on_scale(trace.y))) for index, trace in traces.items()}
    for index, trace in drawn.items():
        _plot(axes, index, trace)
    values = np.concatenate([trace.y for trace in traces.values()])
    finite = values[np.abs(values) < _LARGEST]
    remarks = []
    if measure.endswith("accuracy") and np.all((finite >= 0) & (finite <= 1)):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylim(max(axes.get_ylim()[0], 0), min(axes.get_ylim()[1], 1.005))
    elif len(finite) and 0 < 100 * finite.min() < finite.max():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        remarks.append("The scale is logarithmic.")
    if any(trace.band is not None for trace in traces.values()):
        remarks.append("The band reaches from the lowest client to the highest.")
    if len(finite) < len(values):
        remarks.append("A cross at the top marks a value that is NaN, infinite or beyond any scale.")
    if any(len(trace.y) > _MAX_POINTS for trace in traces.values()):
        remarks.append(f"Long curves are thinned to about {_MAX_POINTS:,} points, which keep their peaks and dips.")
    if not len(finite):
        axes.set_yticks([])
    _scale_x(axes, [trace.x for trace in traces.values()], against)
    axes.grid(axis="y")
    lines = tuple(_charts.Line(names[index], *pen(index)) for index in drawn)
    numbers = _charts.as_csv(_rows(drawn, names, measure, against))
    return _charts.Chart(title, _charts.svg(figure), numbers, caption=" ".join(remarks), lines=lines)


def _scale_x(axes: Axes, xs: Sequence[Column], against: str) -> None:
    ends = [x.max() for x in xs]
    axes.set(xlabel=_X_LABELS[against])
    if against.startswith("bytes") and 0 < 10 * min(ends) < max(ends):  # Or a compressed run would be a sliver.
        axes.set_xscale("log", nonpositive="mask")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=against in ("round", "step")))
        axes.set(xlim=(min(0, *(x.min() for x in xs)), 1.02 * max(ends) or 1))
    if against.startswith("bytes"):
        axes.xaxis.set_major_formatter(EngFormatter("B"))


def _on_scale(values: Column) -> Column:
    return np.where(np.abs(values) < _LARGEST, values, np.nan)


def _plot(axes: Axes, index: int, trace: Trace) -> None:
    x, y = trace.x, _on_scale(trace.y)
    is_gap = np.isnan(y)
    beside = np.pad(is_gap, 1, constant_values=True)
    # A line cannot show a point that has no neighbour. The last point is marked too, to show where a run ends.
    is_marked = beside[:-2] & beside[2:]
    is_marked[-1] = True
    color, dashes = pen(index)
    marks = np.flatnonzero(is_marked).tolist()
    axes.plot(x, y, color=color, linestyle=dashes, lw=1.6, marker="o", ms=3.5, markevery=marks, gid=f"run-{index}")
    if band := trace.band or (None if trace.std is None else (y - _on_scale(trace.std), y + _on_scale(trace.std))):
        low, high = map(_on_scale, band)
        axes.fill_between(x, low, high, color=color, alpha=0.16, linewidth=0 if len(x) > 1 else 6, gid=f"band-{index}")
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


def _rows(traces: Mapping[int, Trace], names: Sequence[str], measure: str, against: str) -> Iterator[list[object]]:
    has_x = against not in ("round", "step")
    has_band = any(trace.band is not None for trace in traces.values())
    has_seeds = any(trace.std is not None for trace in traces.values())
    heading: list[object] = ["run", "round", against] if has_x else ["run", against]
    yield [*heading, measure, *has_band * ("lowest_client", "highest_client"), *has_seeds * ("std", "seeds")]
    for index, trace in traces.items():
        for place, step in enumerate(trace.step):
            row = [names[index], int(step), *has_x * [trace.x[place]], trace.y[place]]
            row += has_band * ([end[place] for end in trace.band] if trace.band else [None, None])
            yield row + has_seeds * [None if trace.std is None else trace.std[place], trace.runs]
