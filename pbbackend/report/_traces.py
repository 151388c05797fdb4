"""The numbers of one line of a chart: from a run's history, and taken together over a setting's seeds."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pbbackend.report._tables import Column, Curve, History


class Trace(NamedTuple):
    step: Column  # The round, or a scalar's step. Seeds are matched by it.
    x: Column
    y: Column
    band: tuple[Column, Column] | None = None  # The least and the greatest value over clients.
    std: Column | None = None  # Over seeds.
    runs: int = 1

    def at(self, places: NDArray[Any]) -> "Trace":
        band = self.band and (self.band[0][places], self.band[1][places])
        std = None if self.std is None else self.std[places]
        return Trace(self.step[places], self.x[places], self.y[places], band, std, self.runs)


def trace_of(history: History | None, measure: str, against: str, *, with_band: bool = False) -> Trace | None:
    """`against` is "round", "virtual_s", "bytes_up", "bytes_both" or "epsilon". Bytes count from the run's start."""
    if history is None or (curve := history.curves.get(measure)) is None:
        return None
    if against in ("round", "virtual_s"):
        x = getattr(curve, against)
    elif (axis := _axis(history, against)) is not None:
        x = _in_rounds(axis, curve.round)
    else:
        return None
    band = None
    if with_band:
        if not has_spread(history, measure):
            return None
        low, high = (_in_rounds(history.curves[f"{measure}_{end}"], curve.round) for end in ("min", "max"))
        band = low, high
    trace = Trace(curve.round, x, curve.value, band).at(np.isfinite(x))
    return trace if len(trace.x) else None


def has_spread(history: History, measure: str) -> bool:
    return all(f"{measure}_{end}" in history.curves for end in ("std", "min", "max"))


def _axis(history: History, against: str) -> Curve | None:
    if against == "epsilon":
        return history.curves.get(against)
    if (up := history.curves.get("bytes_up")) is None or (down := history.curves.get("bytes_down")) is None:
        return None
    return up._replace(value=np.cumsum(up.value + (_in_rounds(down, up.round) if against == "bytes_both" else 0)))


def _in_rounds(curve: Curve, rounds: Column) -> Column:
    """NaN where it has no value."""
    by_round = dict(zip(curve.round.tolist(), curve.value.tolist(), strict=True))
    return np.array([by_round.get(round, np.nan) for round in rounds.tolist()])


def over_seeds(traces: Sequence[Trace]) -> Trace | None:
    """The means, at the steps that all have. Past the shortest run, a mean would be of the survivors alone."""
    if len(traces) < 2:
        return traces[0] if traces else None
    steps = reduce(np.intersect1d, (trace.step for trace in traces))
    if not len(steps):
        return None
    matched = [trace.at(np.intersect1d(trace.step, steps, return_indices=True)[1]) for trace in traces]
    with np.errstate(all="ignore"):  # A run may have diverged.
        x, y = (np.mean([getattr(trace, axis) for trace in matched], axis=0) for axis in "xy")
        bands = [trace.band for trace in matched if trace.band is not None]
        low, high = np.mean(bands, axis=0) if bands else (None, None)
        std = np.std([trace.y for trace in matched], axis=0, ddof=1)
    return Trace(steps, x, y, None if low is None or high is None else (low, high), std, len(traces))
