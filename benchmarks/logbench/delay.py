"""How long a single record takes from the log call into the file."""

import ctypes
import functools
import math
import os
import random
import select
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from common import BenchmarkError, percentile
from common.tables import print_table
from logbench.contender import TIMEOUT_S
from logbench.native_peers import Buffered
from logbench.plan import Delay, Plan, Results, damage_note
from logbench.trial import Writer, WriterGroup, trial

T = TypeVar("T")

_PAUSE_S = 0.001, 0.015  # Random, so that records fall at every phase of a collector's own timers.
_IN_MODIFY = 2


def _watch_for_writes(path: Path) -> int:
    """An inotify descriptor. Polling the file would take a core from the contender, and keep it from sleeping."""
    libc = ctypes.CDLL(None, use_errno=True)
    fd: int = libc.inotify_init1(os.O_CLOEXEC)
    if fd < 0 or libc.inotify_add_watch(fd, os.fsencode(path), _IN_MODIFY) < 0:
        raise BenchmarkError(f"cannot watch {path}: {os.strerror(ctypes.get_errno())}")
    return fd


def _time_single_records(writer: Writer) -> Callable[[], list[float]]:
    delays_ms: list[float] = []
    [path] = writer.contender.files()

    def one_at_a_time(items: Iterable[T]) -> Iterator[T]:
        pauses = random.Random(0)
        with path.open("rb", buffering=0) as file, open(_watch_for_writes(path), "rb", buffering=0) as writes:
            file.seek(0, os.SEEK_END)
            for item in items:
                time.sleep(pauses.uniform(*_PAUSE_S))
                started = time.perf_counter()
                yield item
                while not file.read(4096).endswith(b"\n"):
                    if not select.select([writes], [], [], TIMEOUT_S)[0]:
                        raise BenchmarkError("a single record never reached the file")
                    writes.read(4096)
                delays_ms.append((time.perf_counter() - started) * 1000)

    log_all = writer.contender.prepare(writer.log, writer.values, one_at_a_time)

    def measure() -> list[float]:
        log_all()
        return delays_ms

    return measure


def run(plan: Plan, results: Results) -> None:
    def measure(group: WriterGroup, records: int) -> Any:
        return group.burst(records, _time_single_records).results[0]

    rows = []
    for kind in plan.able(plan.messages[0]):
        # Each may wait a tenth of a second for a timer.
        records = math.ceil(plan.trickle_records / (10 if issubclass(kind, Buffered) else 1))
        outcome = trial(plan.folder, kind, plan.messages[0], 1, functools.partial(measure, records=records))
        figures = statistics.median(outcome.result), percentile(outcome.result, 99), max(outcome.result)
        share = outcome.damaged / outcome.records
        results.delay.append(Delay(kind.key, *figures, share))
        rows.append([kind.label + damage_note(share), str(records), *(f"{figure:.3f}" for figure in figures)])
    print_table("A single record, from the call into the file in ms", ["", "records", "median", "p99", "longest"], rows)
