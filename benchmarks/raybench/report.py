"""The trials as tables: times, bytes, targets, and what they suggest for large clusters."""

import statistics
from collections.abc import Callable, Sequence

from fedbench.contenders import CONTENDERS
from fedbench.workloads import WORKLOADS

from common.tables import Target, print_table, print_targets, ratio, target
from raybench.trials import LAYOUTS, Measured

_NODES = 10, 100, 1000
_STUBS_A_NODE = 16
_LINK_BYTES_A_SECOND = 1.25e9


class Figures:
    def __init__(self, trials: Sequence[Measured]) -> None:
        self._trials = trials
        self.workloads = [key for key in WORKLOADS if any(each.trial.workload == key for each in trials)]

    def values(self, read: Callable[[Measured], float | None], *cell: str) -> list[float]:
        """`cell` is a workload, a layout and a contender."""
        chosen = (each for each in self._trials if (each.trial.workload, each.layout, each.trial.contender) == cell)
        return [value for value in map(read, chosen) if value is not None]

    def median(self, read: Callable[[Measured], float | None], *cell: str) -> float | None:
        return statistics.median(values) if (values := self.values(read, *cell)) else None

    def per_round(self, reading: str, *cell: str) -> float | None:
        return self.median(lambda each: each.per_round.get(reading), *cell)


def _round_s(each: Measured) -> float:
    return each.round_s


def _megabytes(value: float | None) -> str:
    return "" if value is None else f"{value / 1e6:,.1f}"


def _print_times(figures: Figures, workload: str) -> None:
    header = [
        "",
        "a round, ms",
        "range, ms",
        "round 1 ends, s",
        "MB down at the start",
        "MB down a round",
        "MB up a round",
    ]
    rows = []
    for layout in LAYOUTS.values():
        for contender in layout.contenders:
            cell = workload, layout.key, contender
            if rounds_s := figures.values(_round_s, *cell):
                row = [f"{CONTENDERS[contender].label}, {layout.title}", f"{statistics.median(rounds_s) * 1000:,.0f}"]
                row.append(f"{min(rounds_s) * 1000:,.0f} to {max(rounds_s) * 1000:,.0f}")
                row.append(f"{figures.median(lambda each: each.trial.round_ends_s[0], *cell):.1f}")
                row.append(_megabytes(figures.median(lambda each: each.at_start.get("down_bytes"), *cell)))
                rows.append(row + [_megabytes(figures.per_round(name, *cell)) for name in ("down_bytes", "up_bytes")])
    print_table(WORKLOADS[workload].title, header, rows)


def _print_estimate(figures: Figures) -> None:
    costs, limits = [], []
    for workload in figures.workloads:
        cell, tasks = (workload, "apart", "pb"), WORKLOADS[workload].per_round
        readings = [figures.per_round(name, *cell) or 0.0 for name in ("parent_s", "driver_s", "ray_s", "up_bytes")]
        *cpu_s, up_bytes = (reading / tasks for reading in readings)
        if not up_bytes:
            continue
        link_s = up_bytes / _LINK_BYTES_A_SECOND
        costs.append([workload, *(f"{each * 1000:.2f}" for each in (*cpu_s, link_s))])
        slowest_s = max(*cpu_s, link_s)
        limits.append([workload, f"{1 / slowest_s:,.0f}", *(f"{n * _STUBS_A_NODE * slowest_s:,.1f}" for n in _NODES)])
    if costs:
        print_table("The head's time for one task, ms", ["", "parent", "driver", "Ray's own", "10 Gbit/s link"], costs)
        title = f"Estimate, at {_STUBS_A_NODE} stubs a node: the head is the limit if a client takes fewer seconds"
        print_table(title, ["", "tasks a second", *(f"{count:,} nodes" for count in _NODES)], limits)


def judge(figures: Figures) -> list[Target]:
    def time_ratio(over: tuple[str, str, str], under: tuple[str, str, str]) -> float | None:
        return ratio(figures.median(_round_s, *over), figures.median(_round_s, *under))

    targets = []
    for layout in LAYOUTS["one"], LAYOUTS["two"]:
        cost = time_ratio(("small", layout.key, "pb"), ("small", "local", "pb"))
        name = f"Small model, {layout.title}, time of a round over the local one's"
        targets.append(target(name, "at most", 1.3, cost))
        for workload in "small", "large":
            lead = time_ratio((workload, layout.key, "flower"), (workload, layout.key, "pb"))
            name = f"{workload.capitalize()} model, {layout.title}, speed of a round over Flower's"
            targets.append(target(name, "over", 1, lead))
    cost = time_ratio(("many", "two", "pb"), ("many", "local", "pb"))
    return [
        *targets,
        target("Many small clients, two nodes, time of a round over the local one's", "at most", 1.3, cost),
    ]


def print_all(trials: Sequence[Measured]) -> None:
    figures = Figures(trials)
    for workload in figures.workloads:
        _print_times(figures, workload)
    _print_estimate(figures)
    print_targets(judge(figures))
