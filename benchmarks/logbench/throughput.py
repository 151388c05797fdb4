"""Lines a second, all the way into the file."""

import itertools
import statistics

from common.tables import print_table
from logbench.contender import Contender
from logbench.messages import ARGS, Message
from logbench.ours import Text
from logbench.plan import Plan, Rate, Results
from logbench.trial import WriterGroup, trial


def _decides_a_target(kind: type[Contender], message: Message, writers: int) -> bool:
    return message is ARGS and (writers in (1, 4) or (writers == 64 and kind is Text))


def run(plan: Plan, results: Results) -> None:
    for message in plan.messages:
        results.throughput += _measure(plan, message)
        rows = (
            [kind.label, *(f"{results.rate(kind.key, writers, message.key):,.0f}" for writers in plan.writers)]
            for kind in plan.contenders
        )
        print_table(f"Lines a second into the file: {message.label}", ["writers", *map(str, plan.writers)], rows)


def _measure(plan: Plan, message: Message) -> list[Rate]:
    def lines_per_s(group: WriterGroup) -> float:
        count = group.calibrate(plan.seconds)
        return count * len(group.processes) / group.burst(count).seconds

    cells = list(itertools.product(plan.writers, plan.contenders))
    repeated = [(writers, kind) for writers, kind in cells if _decides_a_target(kind, message, writers)]
    trials: dict[tuple[int, str], list[float]] = {}
    for writers, kind in cells + repeated * (plan.repeats - 1):  # In turns, so that all meet the same load.
        trials.setdefault((writers, kind.key), []).append(trial(plan.folder, kind, message, writers, lines_per_s))
    return [Rate(key, message.key, writers, statistics.median(each), each) for (writers, key), each in trials.items()]
