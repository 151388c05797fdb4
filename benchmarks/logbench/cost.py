"""What a call costs its caller: for each contender, and for the pairs of calls that targets compare."""

import itertools
import logging
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import pbbackend as pb
from common import percentile
from common.tables import print_table
from logbench import messages
from logbench.messages import ARGS, PERCENT_TEMPLATE, Loop
from logbench.ours import Text, stdlib_logger
from logbench.plan import Cost, Plan, Results
from logbench.trial import Writer, WriterGroup, trial

T = TypeVar("T")

_MAX_TIMED_CALLS = 200_000
_BLOCK_CALLS = 200
_BLOCKS_A_TURN = 5
_TURNS_A_SECOND = 50  # About: the two loops that make LogRecords take nearly all of the time.

_CALL_LABELS = {
    "pb": "pbbackend: log.info",
    "percent": "Python's % alone",
    "pb-disabled": "pbbackend: a disabled level",
    "stdlib-disabled": "stdlib: a disabled level",
    "pb-handler": "logging into pb.Handler",
    "null-handler": "logging into NullHandler",
    "loop": "the empty loop, already subtracted",
}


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
    def measure() -> tuple[float, float, float]:
        empty = _gaps_ns(lambda wrap: lambda: messages.do_nothing(None, "", wrap(messages.values(0, 20_000))))
        gaps = _gaps_ns(lambda wrap: writer.contender.prepare(writer.log, writer.values, wrap))
        # Not subtracted: it varies by as much as a quick call takes, and could leave less than nothing.
        return statistics.median(gaps), percentile(gaps, 99), statistics.median(empty)

    return measure


def run_cost(plan: Plan, results: Results) -> None:
    def measure(group: WriterGroup) -> Any:
        return group.burst(min(group.calibrate(plan.seconds / 2), _MAX_TIMED_CALLS), _time_each_call).results[0]

    rows = []
    for kind in plan.contenders:
        costs = [Cost(kind.key, each.key, *trial(plan.folder, kind, each, 1, measure)) for each in plan.messages]
        rows.append([kind.label, *(f"{cost.median_ns:,.0f} / {cost.p99_ns:,.0f}" for cost in costs)])
        results.cost += costs
    timer_ns = statistics.median(cost.timer_ns for cost in results.cost)
    title = f"One call in ns, median / p99, of which about {timer_ns:.0f} are the timer and the loop"
    print_table(title, ["", *(message.label for message in plan.messages)], rows)


def _time_blocks(writer: Writer) -> Callable[[], dict[str, float]]:
    """The loops take turns in one process, under the same load. A block takes far longer than reading the clock."""
    through_handler = stdlib_logger(pb.Handler())
    loops: dict[str, tuple[Loop, object]] = {
        "pb": (messages.log_arguments, writer.log),
        "percent": (messages.format_only, None),
        "pb-disabled": (messages.log_disabled, writer.log),
        "stdlib-disabled": (messages.log_disabled, through_handler),
        "pb-handler": (messages.log_arguments, through_handler),
        "null-handler": (messages.log_arguments, stdlib_logger(logging.NullHandler(), "null")),
        "loop": (messages.do_nothing, None),
    }

    def measure() -> dict[str, float]:
        blocks_ns: dict[str, list[int]] = {name: [] for name in loops}
        done = writer.done
        while done < writer.done + writer.count:
            for (name, (loop, log)), _ in itertools.product(loops.items(), range(_BLOCKS_A_TURN)):
                values = list(messages.values(done, _BLOCK_CALLS))
                started = time.perf_counter_ns()
                loop(log, PERCENT_TEMPLATE, values)
                blocks_ns[name].append(time.perf_counter_ns() - started)
                if name in ("pb", "pb-handler"):
                    done += _BLOCK_CALLS
        calls_ns = {name: statistics.median(each) / _BLOCK_CALLS for name, each in blocks_ns.items()}
        return {name: each - (0 if name == "loop" else calls_ns["loop"]) for name, each in calls_ns.items()}

    return measure


def run_calls(plan: Plan, results: Results) -> None:
    records = max(round(plan.seconds * _TURNS_A_SECOND), 1) * 2 * _BLOCKS_A_TURN * _BLOCK_CALLS
    trials = [
        trial(plan.folder, Text, ARGS, 1, lambda group: group.burst(records, _time_blocks).results[0])
        for _ in range(plan.repeats)
    ]
    results.calls_ns = {name: statistics.median(each[name] for each in trials) for name in _CALL_LABELS}
    rows = ([label, f"{results.calls_ns[name]:,.1f}"] for name, label in _CALL_LABELS.items())
    print_table(f"Calls side by side, timed in blocks of {_BLOCK_CALLS}", ["", "ns a call"], rows)
