"""Whether the memory of a hub and its writers grows with the number of records."""

import psutil

from common import process_tree
from common.tables import print_table
from logbench.messages import MESSAGES
from logbench.ours import Text
from logbench.plan import Memory, Plan, Results
from logbench.trial import WriterGroup, trial

_WRITERS = 4


def _pss_bytes() -> int:
    return process_tree.pss_bytes([psutil.Process(), *process_tree.descendants()])["Pss"]


def run(plan: Plan, results: Results) -> None:
    marks = plan.memory_records // 10, plan.memory_records

    def pss_after(group: WriterGroup, records: int) -> int:
        group.burst(max(records // _WRITERS - group.records, 0))
        return _pss_bytes()

    def measure(group: WriterGroup) -> tuple[int, int]:
        _pss_bytes()  # What measuring itself allocates is not growth.
        return pss_after(group, marks[0]), pss_after(group, marks[1])

    rows = []
    for message in MESSAGES["args"], MESSAGES["fstring"]:
        pss_bytes = trial(plan.folder, Text, message, _WRITERS, measure).result
        results.memory.append(Memory(message.key, marks, pss_bytes))
        rows.append([message.label, *(f"{each / (1 << 20):.2f}" for each in pss_bytes)])
    title = f"Memory of the hub and {_WRITERS} writers, PSS in MiB"
    print_table(title, ["after records", *(f"{mark:,}" for mark in marks)], rows)
