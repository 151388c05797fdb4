"""Runs the host under load, kills and other faults, beside the undisturbed run, and watches it from outside."""

import contextlib
import os
import select
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import IO

import psutil

from common import BenchmarkError, process_tree, show_progress
from soakbench import processes
from soakbench.faults import Fault, Injector
from soakbench.killer import Kill, kill_at_random
from soakbench.load import Reply, ask_steadily
from soakbench.plan import ROUNDS_A_SECOND, STUBS, TIMEOUT_S, WRITERS, Plan
from soakbench.shm import Segments

_CONNECTIONS = 2
_SAMPLE_S = 1.0
_WHOLE_TREE = 1 + WRITERS + 2 * (1 + STUBS)
_LATE_S = 10.0


@dataclass(frozen=True)
class Observations:
    elapsed_s: float
    kills: list[Kill]
    faults: list[Fault]
    connections: list[list[Reply]]
    samples: list[dict[str, float]]
    processes_left: list[int]
    segments_left: list[str]


def undisturbed(plan: Plan) -> Plan:
    return replace(plan, folder=plan.folder / "undisturbed")


@contextlib.contextmanager
def _running(plan: Plan, part: str) -> Iterator[subprocess.Popen[bytes]]:
    """Leaving the block closes its standard input and waits for it. It must exit with 0."""
    plan.folder.mkdir(parents=True, exist_ok=True)
    with plan.errors.open("ab") as file:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, "start_new_session": True}
        process = plan.start(part, stderr=file, **options)
    yield process
    try:
        process.communicate(timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise BenchmarkError(f"the {part} process did not end within {TIMEOUT_S:g} s") from None
    if process.returncode:
        raise BenchmarkError(f"the {part} process ended with status {process.returncode}:\n{plan.errors.read_text()}")


def _reap_orphans(*, but: tuple[int, ...] = ()) -> None:
    """The stubs of a killed fork server become children of this process."""
    for child in psutil.Process().children():
        if child.pid not in but:
            os.waitpid(child.pid, os.WNOHANG)


def _is_readable(pipe: IO[bytes], timeout_s: float) -> bool:
    return bool(select.select([pipe], [], [], timeout_s)[0])


def _happens_within(condition: Callable[[], bool], timeout_s: float) -> bool:
    until = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > until:
            return False
        time.sleep(0.05)
    return True


def soak(plan: Plan, kinds: Sequence[str]) -> Observations:
    """Whatever happens, no process is left when it returns."""
    process_tree.adopt_orphans()
    segments = Segments()
    try:
        with _running(undisturbed(plan), "undisturbed") as other, _running(plan, "host") as host:
            observed = _disturb(plan, kinds, host, segments, ours=(host.pid, other.pid))
        _reap_orphans()
        return replace(
            observed, processes_left=[each.pid for each in process_tree.descendants()], segments_left=segments.present()
        )
    finally:
        process_tree.end_descendants()
        segments.remove()


def _disturb(
    plan: Plan, kinds: Sequence[str], host: subprocess.Popen[bytes], segments: Segments, *, ours: tuple[int, ...]
) -> Observations:
    assert host.stdout is not None
    if not _is_readable(host.stdout, TIMEOUT_S) or not (port := host.stdout.readline()):
        raise BenchmarkError(f"the host did not start:\n{plan.errors.read_text()}")
    began_at, over, samples = time.monotonic(), threading.Event(), []
    history = plan.folder / "run" / "history.csv"

    def is_on_time() -> bool:
        return history.read_bytes().count(b"\n") / ROUNDS_A_SECOND > time.monotonic() - began_at - _LATE_S

    def has_ended() -> bool:
        if host.poll() is not None or (faults.done() and faults.exception()):
            return True
        return injector.has_made_each.is_set() and not sparing_training.locked() and plan.training_ended.exists()

    segments.note(host.pid)
    sparing_training = threading.Lock()
    injector = Injector(plan, host, sparing_training=sparing_training)
    with ThreadPoolExecutor(2 + _CONNECTIONS) as threads:
        kills = threads.submit(
            kill_at_random, host.pid, plan.seed, over, is_on_time=is_on_time, sparing_training=sparing_training
        )
        faults = threads.submit(injector.run, kinds, over)
        connections = [threads.submit(ask_steadily, int(port), over) for _ in range(_CONNECTIONS)]
        try:
            while not _happens_within(has_ended, _SAMPLE_S):
                if len(others := processes.under(host.pid)) >= _WHOLE_TREE:  # A missing one could hide a leak.
                    samples.append(processes.measure(psutil.Process(host.pid), others))
                _reap_orphans(but=ours)
                show_progress(f"{(time.monotonic() - began_at) / 60:.1f} of {plan.minutes:g} minutes")
                if time.time() - history.stat().st_mtime > TIMEOUT_S:
                    raise BenchmarkError(f"no round has ended for {TIMEOUT_S:g} s")
        finally:
            over.set()
            show_progress()
    replies = [each.result() for each in connections]
    return Observations(time.monotonic() - began_at, kills.result(), faults.result(), replies, samples, [], [])
