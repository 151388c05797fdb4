"""How long a single record takes from the log call into the file."""

import ctypes
import os
import random
import select
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from common import BenchmarkError, percentile
from common.tables import print_table
from logbench.contender import TIMEOUT_S
from logbench.messages import ARGS
from logbench.plan import Delay, Plan, Results
from logbench.trial import Writer, trial

T = TypeVar("T")

_PAUSE_S = 0.001, 0.015  # Random, so that records fall at every phase of a collector's own timers.
_IN_MODIFY = 2


def _watch_for_writes(path: Path) -> int:
    """An inotify descriptor. Polling the file would take a core from the contender, and keep it from sleeping."""
    libc = ctypes.CDLL(None, use_errno=True)
    fd: int = libc.inotify_init1(os.O_CLOEXEC)
    if fd < 0 or libc.inotify_add_watch(fd, os.fsencode(path), _IN_MODIFY) < 0:
        raise BenchmarkError(f"cannot wrap {path}: {os.strerror(ctypes.get_errno())}")
    return fd


def _time_single_records(writer: Writer) -> Callable[[], list[float]]:
    delays_ms: list[float] = []
    path = writer.contender.path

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
    rows = []
    for kind in plan.contenders:
        delays_ms = trial(
            plan.folder, kind, ARGS, 1, lambda group: group.burst(plan.trickle_records, _time_single_records).results[0]
        )
        figures = statistics.median(delays_ms), percentile(delays_ms, 99), max(delays_ms)
        results.delay.append(Delay(kind.key, *figures))
        rows.append([kind.label, *(f"{figure:.3f}" for figure in figures)])
    title = f"From the call into the file in ms, over {plan.trickle_records} single records"
    print_table(title, ["", "median", "p99", "longest"], rows)
