"""The scalars that users' code tracked. Those of clients are taken together by step."""

import math
from collections.abc import Collection

import numpy as np

from pbbackend.report._traces import Trace
from pbbackend.tracking import Point

MAX_SCALARS = 24


class Scalars:
    def __init__(self, columns: Collection[str]) -> None:
        """The run itself tracks the `columns` of its history, which are drawn from there."""
        self._ours = {"client/loss", "client/accuracy", "client/test_loss", *(f"server/{name}" for name in columns)}
        self._ours |= {f"client/{name.removeprefix('client_')}" for name in columns if name.startswith("client_")}
        # By tag and whether clients sent it, then by step: the count, the sum, the least and the greatest.
        self._series: dict[tuple[str, bool], dict[int, list[float]]] = {}
        self.left_out: set[tuple[str, bool]] = set()

    def add(self, point: Point) -> None:
        if point.type != "scalar" or point.tag in self._ours:
            return
        key = point.tag, point.client is not None
        if key not in self._series and len(self._series) >= MAX_SCALARS:
            self.left_out.add(key)
            return
        steps = self._series.setdefault(key, {})
        step = len(steps) if point.step is None else point.step
        count, total, low, high = steps.get(step, (0, 0.0, math.inf, -math.inf))
        steps[step] = [count + 1, total + point.value, min(low, point.value), max(high, point.value)]

    def traces(self) -> dict[tuple[str, bool], Trace]:
        traces = {}
        for (tag, of_clients), by_step in self._series.items():
            steps = np.array(sorted(by_step), np.float64)
            count, total, low, high = np.array([by_step[step] for step in sorted(by_step)]).T
            traces[tag, of_clients] = Trace(steps, steps, total / count, (low, high) if of_clients else None)
        return traces
