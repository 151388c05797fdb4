"""Runs the host under load and kills, beside the undisturbed run, and watches it from outside."""

import contextlib
import os
import select
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import IO

import psutil

from common import BenchmarkError, process_tree, show_progress
from soakbench import processes
from soakbench.killer import Kill, kill_at_random
from soakbench.load import Reply, ask_steadily
from soakbench.plan import ROUNDS_A_SECOND, STUBS, WRITERS, Plan
from soakbench.shm import Segments

_CONNECTIONS = 2
_SAMPLE_S = 1.0
_WHOLE_TREE = WRITERS + 2 * (1 + STUBS)
_LATE_S = 10.0
_TIMEOUT_S = 300.0  # Without a new round, or for a start or an end.


@dataclass(frozen=True)
class Observations:
    elapsed_s: float
    kills: list[Kill]
    connections: list[list[Reply]]
    samples: list[dict[str, float]]
    processes_left: list[int]
    segments_left: list[str]


def undisturbed(plan: Plan) -> Plan:
    return replace(plan, folder=plan.folder / "undisturbed")


@contextlib.contextmanager
def _running(plan: Plan, part: str) -> Iterator[subprocess.Popen[bytes]]:
    """Leaving the block closes its standard input and waits for it. It must exit with 0 and an empty stderr."""
    plan.folder.mkdir(parents=True, exist_ok=True)
    errors = plan.folder / "stderr"
    with errors.open("wb") as file:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, "start_new_session": True}
        process = plan.start(part, stderr=file, **options)
    yield process
    try:
        process.communicate(timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise BenchmarkError(f"the {part} process did not end within {_TIMEOUT_S:g} s") from None
    if process.returncode or errors.stat().st_size:
        raise BenchmarkError(f"the {part} process ended with status {process.returncode}:\n{errors.read_text()}")


def _reap_orphans(*, but: tuple[int, ...] = ()) -> None:
    """The stubs of a killed fork server become children of this process."""
    for child in psutil.Process().children():
        if child.pid not in but:
            os.waitpid(child.pid, os.WNOHANG)


def _is_readable(pipe: IO[bytes], timeout_s: float) -> bool:
    return bool(select.select([pipe], [], [], timeout_s)[0])


def soak(plan: Plan) -> Observations:
    """Whatever happens, no process is left when it returns."""
    process_tree.adopt_orphans()
    segments = Segments()
    try:
        with _running(undisturbed(plan), "undisturbed") as other, _running(plan, "host") as host:
            observed = _disturb(plan, host, segments, ours=(host.pid, other.pid))
        _reap_orphans()
        return replace(
            observed, processes_left=[each.pid for each in process_tree.descendants()], segments_left=segments.present()
        )
    finally:
        process_tree.end_descendants()
        segments.remove()


def _disturb(plan: Plan, host: subprocess.Popen[bytes], segments: Segments, *, ours: tuple[int, ...]) -> Observations:
    assert host.stdout is not None
    if not _is_readable(host.stdout, _TIMEOUT_S) or not (port := host.stdout.readline()):
        raise BenchmarkError(f"the host did not start:\n{(plan.folder / 'stderr').read_text()}")
    began_at, over, samples = time.monotonic(), threading.Event(), []
    history = plan.folder / "run" / "history.csv"

    def is_on_time() -> bool:
        return history.read_bytes().count(b"\n") / ROUNDS_A_SECOND > time.monotonic() - began_at - _LATE_S

    segments.note(host.pid)
    with ThreadPoolExecutor(1 + _CONNECTIONS) as threads:
        kills = threads.submit(kill_at_random, host.pid, plan.seed, over, is_on_time)
        connections = [threads.submit(ask_steadily, int(port), over) for _ in range(_CONNECTIONS)]
        try:
            while not _is_readable(host.stdout, _SAMPLE_S):
                if len(others := processes.under(host.pid)) >= _WHOLE_TREE:  # A missing one could hide a leak.
                    samples.append(processes.measure(psutil.Process(host.pid), others))
                _reap_orphans(but=ours)
                show_progress(f"{(time.monotonic() - began_at) / 60:.1f} of {plan.minutes:g} minutes")
                if time.time() - history.stat().st_mtime > _TIMEOUT_S:
                    raise BenchmarkError(f"no round has ended for {_TIMEOUT_S:g} s")
        finally:
            over.set()
            show_progress()
    return Observations(
        time.monotonic() - began_at, kills.result(), [each.result() for each in connections], samples, [], []
    )
