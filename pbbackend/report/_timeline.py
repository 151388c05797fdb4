"""When each client worked: a row a client, the slowest at the top, and a bar a task."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pbbackend.report import _charts
from pbbackend.report._tables import OUTCOMES, Column, Tasks
from pbbackend.report._words import ClientNames, duration, span

_MAX_ROWS = 100
_MAX_BARS = 2500
_USED = "#7fade3"
_STRAGGLER = "#17335f"
_FRESH = "#a8d684"
_STALE = ("#54bdab", "#3391c4", "#4458b3", "#471c72")
_UNUSED = {"dropped": "#c5cad3", "late": "#f0a63a", "failed": "#d92d3a", "unweighted": "#9c755f", "profiled": "#76b7b2"}


class Timeline(NamedTuple):
    chart: _charts.Chart
    figures: tuple[tuple[str, str], ...]


def draw_timeline(tasks: Tasks, names: ClientNames) -> Timeline:
    took_s = tasks.finish_s - tasks.start_s
    clients, owner = np.unique(tasks.client, return_inverse=True)
    mean_s = np.bincount(owner, took_s) / np.bincount(owner)
    slowest_first = np.argsort(-mean_s, kind="stable")
    listed = slowest_first[_charts.spread(len(clients), _MAX_ROWS)]
    row_of = np.full(len(clients), -1)
    row_of[listed] = np.arange(len(listed))
    rows = row_of[owner]
    of_listed = np.flatnonzero(rows >= 0)
    drawn = of_listed[np.argsort(tasks.start_s[of_listed], kind="stable")[:_MAX_BARS]]

    height = min(1.1 + 0.13 * len(listed), 3.3 + len(listed) / 200)
    figure, (axes,) = _charts.panels(_charts.FULL_WIDTH, height, left=_charts.margin_for(names))
    end_s = tasks.finish_s[drawn].max() or 1.0
    pixel_s = end_s / 1000
    # A gap keeps a client's next task apart from this one, and no task is too short to be seen.
    right_s = np.maximum(_until_s(tasks) - pixel_s, tasks.start_s + pixel_s)
    keys = []
    for name, color, is_kind in _kinds(tasks):
        if is_kind.any():
            keys.append(_charts.Key(name, color, int(is_kind.sum())))
            bars = drawn[is_kind[drawn]]
            edges = tasks.start_s[bars], right_s[bars], rows[bars] - 0.4, rows[bars] + 0.4
            _charts.boxes(axes, *edges, color=color, name=name.replace(" ", "-"))
    _charts.name_rows(axes, clients[listed], names)
    ylabel = "client, slowest first" if height > 2 else "client"  # A low chart has no room for more.
    axes.set(xlim=(0, 1.005 * end_s), xlabel="virtual seconds", ylabel=ylabel)
    axes.grid(axis="x")

    remarks = []
    if len(listed) < len(clients):
        remarks.append(
            f"Drawn: {len(listed)} of the {len(clients):,} clients that had a task, evenly spread from the slowest to "
            "the quickest."
        )
    if len(drawn) < len(of_listed):
        remarks.append(f"Only the first {len(drawn):,} of {len(of_listed):,} bars are drawn.")
    if remarks:
        remarks.append("The figures count every task.")
    figures = {
        "Tasks": f"{len(took_s):,}",
        "Median task": duration(float(np.median(took_s))),
        "Longest task": duration(took_s.max()),
        "Slowest clients, with their mean": ", ".join(
            f"{names.of(clients[each])} ({duration(mean_s[each])})" for each in slowest_first[:3]
        ),
    }
    if (staleness := tasks.staleness[tasks.outcome == OUTCOMES.index("used")]).any():
        figures["Staleness"] = f"mean {staleness.mean():.1f}, at most {staleness.max():,}"
    columns = "round", "start_s", "finish_s", "staleness"
    cells = zip(
        map(names.of, tasks.client[drawn]),
        *(getattr(tasks, each)[drawn] for each in columns),
        np.array(OUTCOMES)[tasks.outcome[drawn]],
        strict=True,
    )
    numbers = _charts.as_csv([("client", *columns, "outcome"), *cells])
    chart = _charts.Chart("Timeline of clients", _charts.svg(figure), numbers, tuple(keys), " ".join(remarks))
    return Timeline(chart, tuple(figures.items()))


def _until_s(tasks: Tasks) -> Column:
    """A late client can be chosen again before it would have finished. Its bar ends there, so that none overlap."""
    order = np.lexsort((tasks.start_s, tasks.client))
    is_followed = np.diff(tasks.client[order]) == 0
    earlier, later = order[:-1][is_followed], order[1:][is_followed]
    until_s = tasks.finish_s.copy()
    until_s[earlier] = np.minimum(until_s[earlier], tasks.start_s[later])
    return until_s


def _kinds(tasks: Tasks) -> Iterator[tuple[str, str, NDArray[np.bool_]]]:
    """Each task is of one kind."""
    is_used = tasks.outcome == OUTCOMES.index("used")
    if stalest := tasks.staleness[is_used].max(initial=0):
        yield "fresh", _FRESH, is_used & (tasks.staleness == 0)
        edges = np.unique(np.geomspace(1, stalest + 1, len(_STALE) + 1).round().astype(np.int64))
        for low, high, color in zip(edges, edges[1:], _STALE[1 - len(edges) :], strict=False):
            yield (
                f"stale by {span(low, high - 1)}",
                color,
                is_used & (low <= tasks.staleness) & (tasks.staleness < high),
            )
    else:
        rounds, round = np.unique(tasks.round, return_inverse=True)
        last_s = np.zeros(len(rounds))
        np.maximum.at(last_s, round, tasks.finish_s)
        is_last = tasks.finish_s == last_s[round]
        is_last &= np.bincount(round, is_last)[round] == 1  # Where clients end together, none is the slowest.
        yield "used", _USED, is_used & ~is_last
        yield "slowest of its round", _STRAGGLER, is_used & is_last
    for outcome, color in _UNUSED.items():
        yield outcome, color, tasks.outcome == OUTCOMES.index(outcome)
