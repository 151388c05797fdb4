"""Leaves out the points of failed attempts, and those that a resumed run repeats.

Each decision depends only on the lines so far, and is final, since no tracker can forget a point. So a
receiver that follows the file and one that reads it afterwards get the same points in the same order.
"""

import os
from collections import OrderedDict
from dataclasses import dataclass, replace

from pbbackend.tracking._checks import MAX_STEP
from pbbackend.tracking._lines import STEPLESS, Line, Point
from pbbackend.tracking._names import UniqueNames

_REMEMBERED_TASKS = 4096  # For a point that comes after its task was settled, as from a stub that was given up on.

_Position = tuple[int, int]  # A round, and which of the series' points in that round.


@dataclass(slots=True)
class _Series:
    next_step: int = 0
    highest_step: int = -1
    position: _Position = (-1, 0)  # Of the latest point since the run last started.
    furthest: _Position = (-1, 0)
    repeats_until: _Position = (-1, 0)  # How far the series had come when the run last started.


class PointFilter:
    def __init__(self) -> None:
        self._held: dict[int, list[tuple[int | None, Point]]] = {}
        self._settled: OrderedDict[int, Line] = OrderedDict()
        self._series: dict[tuple[int | None, str, str], _Series] = {}
        self._names = UniqueNames()

    def add(self, line: Line) -> list[Point]:
        """Takes the file's next line, and returns the points to pass on. A task's points wait for its settle line."""
        if line.point is not None:
            point = line.point if line.log_dir is None else self._apart_by_log_dir(line.point, line.log_dir)
            if line.task is None:
                return self._accept([point], line.round)
            if (settle := self._settled.get(line.task)) is not None:
                return self._accept([point] if line.attempt == settle.attempt else [], settle.round)
            self._held.setdefault(line.task, []).append((line.attempt, point))
        elif line.type == "settle" and line.task is not None:
            self._settled[line.task] = line
            if len(self._settled) > _REMEMBERED_TASKS:
                self._settled.popitem(last=False)
            held = self._held.pop(line.task, [])
            return self._accept([point for attempt, point in held if attempt == line.attempt], line.round)
        elif line.type == "resume":
            self._held.clear()
            self._settled.clear()
            for series in self._series.values():
                series.position, series.repeats_until = (-1, 0), series.furthest
        return []

    def _apart_by_log_dir(self, point: Point, log_dir: str) -> Point:
        """Code for torch's writer keeps two curves of one tag apart by a folder for each, such as "train" and "val"."""
        within, suffix = (point.client, point.type), os.path.basename(log_dir)
        return replace(point, tag=self._names.get(point.tag, within=within, owner=log_dir, suffix=suffix))

    def _accept(self, points: list[Point], round: int | None) -> list[Point]:
        """Drops the repeats, and gives a step to each point that has none."""
        accepted = []
        for point in points:
            key = point.client, point.type, point.tag
            series = self._series.get(key) or self._series.setdefault(key, _Series())
            if round is not None and self._is_repeat(series, point, round):
                continue
            if point.type not in STEPLESS:
                step = series.next_step if point.step is None else point.step
                series.next_step, series.highest_step = min(step + 1, MAX_STEP), max(step, series.highest_step)
                point = replace(point, step=step) if point.step is None else point
            accepted.append(point)
        return accepted

    @staticmethod
    def _is_repeat(series: _Series, point: Point, round: int) -> bool:
        """Judged by position, not by step: a step may be missing, or start again in every round."""
        series.position = round, (series.position[1] + 1 if series.position[0] == round else 1)
        series.furthest = max(series.furthest, series.position)
        return series.position <= series.repeats_until and (point.step is None or point.step <= series.highest_step)
