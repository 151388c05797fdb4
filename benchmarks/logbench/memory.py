"""Whether the memory of a hub and its writers grows with the number of records."""

import psutil

from common import print_table, process_tree
from logbench.crew import Crew, trial
from logbench.messages import MESSAGES
from logbench.ours import Text
from logbench.plan import Memory, Plan, Results

_WRITERS = 4


def _pss_bytes() -> int:
    return process_tree.pss_bytes([psutil.Process(), *process_tree.descendants()])["Pss"]


def run(plan: Plan, results: Results) -> None:
    marks = plan.memory_records // 10, plan.memory_records

    def pss_after(crew: Crew, records: int) -> int:
        crew.burst(max(records // _WRITERS - crew.records, 0))
        return _pss_bytes()

    def measure(crew: Crew) -> tuple[int, int]:
        _pss_bytes()  # What measuring itself allocates is not growth.
        return pss_after(crew, marks[0]), pss_after(crew, marks[1])

    rows = []
    for message in MESSAGES["args"], MESSAGES["fstring"]:
        pss_bytes = trial(plan.folder, Text, message, _WRITERS, measure)
        results.memory.append(Memory(message.key, marks, pss_bytes))
        rows.append([message.label, *(f"{each / (1 << 20):.2f}" for each in pss_bytes)])
    title = f"Memory of the hub and {_WRITERS} writers, PSS in MiB"
    print_table(title, ["after records", *(f"{mark:,}" for mark in marks)], rows)
