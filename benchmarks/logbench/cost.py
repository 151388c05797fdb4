"""What a call costs its caller under full load, for each contender."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from common import percentile
from common.tables import print_table
from logbench.plan import Cost, Plan, Results, damage_note
from logbench.trial import Writer, WriterGroup, trial

T = TypeVar("T")

_MAX_TIMED_CALLS = 200_000


def _gaps_ns(prepare: Callable[[Callable[[Iterable[Any]], Iterator[Any]]], Callable[[], None]]) -> list[int]:
    """Runs a loop with the clock read between its calls."""
    stamps: list[int] = []

    def stamping(items: Iterable[T]) -> Iterator[T]:
        note, clock = stamps.append, time.perf_counter_ns
        for item in items:
            note(clock())
            yield item
        note(clock())

    prepare(stamping)()
    return [after - before for before, after in itertools.pairwise(stamps)]


def _time_each_call(writer: Writer) -> Callable[[], tuple[float, float, float]]:
    message = writer.contender.message
    do_nothing = message.compile("pass")

    def measure() -> tuple[float, float, float]:
        empty = _gaps_ns(lambda wrap: lambda: do_nothing(None, wrap(message.values(0, 20_000))))
        gaps = _gaps_ns(lambda wrap: writer.contender.prepare(writer.log, writer.values, wrap))
        # Not subtracted: it varies by as much as a quick call takes, and could leave less than nothing.
        return statistics.median(gaps), percentile(gaps, 99), statistics.median(empty)

    return measure


def run(plan: Plan, results: Results) -> None:
    def measure(group: WriterGroup) -> Any:
        return group.burst(min(group.calibrate(plan.seconds / 2), _MAX_TIMED_CALLS), _time_each_call).results[0]

    cells = {}
    for message in plan.messages:
        for kind in plan.able(message):
            outcome = trial(plan.folder, kind, message, 1, measure)
            median_ns, p99_ns, timer_ns = outcome.result
            share = outcome.damaged / outcome.records
            results.cost.append(Cost(kind.key, message.key, median_ns, p99_ns, timer_ns, share))
            cells[kind, message.key] = f"{median_ns:,.0f} / {p99_ns:,.0f}{damage_note(share)}"
    timer_ns = statistics.median(cost.timer_ns for cost in results.cost)
    title = f"One call in ns, median / p99, of which about {timer_ns:.0f} are the timer and the loop"
    rows = ([kind.label, *(cells.get((kind, each.key), "") for each in plan.messages)] for kind in plan.contenders)
    print_table(title, ["", *(message.label for message in plan.messages)], rows)
