"""Lines a second, all the way into the file."""

import statistics
from collections.abc import Sequence

from common.tables import print_table
from logbench.contender import Contender
from logbench.messages import MESSAGES, Message
from logbench.plan import TARGET_WRITERS, Plan, Rate, Results, damage_note
from logbench.targets import DECIDING_CELLS
from logbench.trial import Outcome, WriterGroup, trial

Column = tuple[Message, int]  # With the number of writers.


def _is_repeated(kind: type[Contender], message: Message, writers: int) -> bool:
    is_own = message.key not in MESSAGES
    return (kind.key, writers, message.key) in DECIDING_CELLS or (is_own and writers == TARGET_WRITERS)


def _measure(plan: Plan, columns: Sequence[Column]) -> list[Rate]:
    def lines_per_s(group: WriterGroup) -> float:
        for _ in range(2):  # A stall during the calibration leaves a burst too short to time.
            count = group.calibrate(plan.seconds)
            if (seconds := group.burst(count).seconds) > plan.seconds / 10:
                break
        return count * len(group.processes) / seconds

    cells = [(kind, message, writers) for message, writers in columns for kind in plan.able(message)]
    repeated = [cell for cell in cells if _is_repeated(*cell)]
    once = [cell for cell in cells if not _is_repeated(*cell)]
    outcomes: dict[tuple[str, str, int], list[Outcome[float]]] = {}
    for kind, message, writers in once + repeated * plan.repeats:  # In turns, so that all meet the same load.
        outcome = trial(plan.folder, kind, message, writers, lines_per_s)
        outcomes.setdefault((kind.key, message.key, writers), []).append(outcome)
    rates = []
    for cell, trials in outcomes.items():
        each = [outcome.result for outcome in trials]
        share = sum(outcome.damaged for outcome in trials) / sum(outcome.records for outcome in trials)
        rates.append(Rate(*cell, statistics.median(each), each, share))
    return rates


def _print(plan: Plan, results: Results, title: str, columns: Sequence[Column], headings: Sequence[str]) -> None:
    def shown(kind: type[Contender], message: Message, writers: int) -> str:
        cell = results.cell(kind.key, writers, message.key)
        return f"{cell.lines_per_s:,.0f}{damage_note(cell.damaged_share)}" if cell else ""

    rows = ([kind.label, *(shown(kind, *column) for column in columns)] for kind in plan.contenders)
    print_table(f"Lines a second into the file: {title}", headings, rows)


def run(plan: Plan, results: Results) -> None:
    main, *others = plan.messages
    by_writers = [(main, writers) for writers in plan.writers]
    by_message = {writers: [(message, writers) for message in others] for writers in plan.other_writers if others}
    results.throughput += _measure(plan, [*by_writers, *(column for each in by_message.values() for column in each)])
    _print(plan, results, main.label, by_writers, ["writers", *map(str, plan.writers)])
    for writers, columns in by_message.items():
        _print(plan, results, f"{writers} writing", columns, ["", *(message.label for message in others)])
    if any(rate.damaged_share for rate in results.throughput):
        print("\nA damaged record is torn, missing or wrong in the file. It still counts towards the rate.")
