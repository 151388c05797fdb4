"""One run of one contender, from its command to its exit, and the check of its result."""

import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from common import BenchmarkError, in_child, process_tree
from fedbench import loopback
from fedbench.contenders import Contender
from fedbench.workloads import Job, Workload

LOSS_TOLERANCE = 0.001

_TIMEOUT_S = 600
_POLL_S = 0.1
_SAMPLE_PAUSE_S = 0.02


@dataclass(frozen=True, kw_only=True)
class Trial:
    workload: str
    contender: str
    round_ends_s: list[float]  # Since the command.
    accuracy: float
    loss: float
    peak_bytes: int | None  # Reading memory slows a run, so the times of a trial that has this do not count.

    @property
    def round_s(self) -> float:
        """Without the first round, which starts up, and the last, which may evaluate.

        The mean, because a median would hide what happens only in some rounds, such as a checkpoint.
        """
        return (self.round_ends_s[-2] - self.round_ends_s[0]) / (len(self.round_ends_s) - 2)


def run(contender: Contender, workload: Workload, *, data: Path, stock: bool, for_memory: bool, seed: int = 1) -> Trial:
    with tempfile.TemporaryDirectory(prefix="fed-") as folder:  # A short name, because Ray keeps sockets in it.
        workers = min(len(os.sched_getaffinity(0)), workload.per_round)
        job = Job(
            workload=workload,
            data=str(data),
            folder=folder,
            workers=workers,
            threads=contender.threads,
            stock=stock,
            seed=seed,
        )
        try:
            return in_child(lambda: _supervise(contender, job, for_memory=for_memory))
        except BenchmarkError as error:
            raise BenchmarkError(f"{contender.label}, on the {workload.key} workload: {error}") from None


def _supervise(contender: Contender, job: Job, *, for_memory: bool) -> Trial:
    """Runs in a process of its own, whose descendants are the contender and nothing else."""
    if contender.package:
        loopback.confine(Path(job.folder))
        os.environ |= {"OMP_NUM_THREADS": str(job.threads), "PFL_PYTORCH_DEVICE": "cpu"}
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    process_tree.adopt_orphans()
    commands, output = contender.commands(job), Path(job.folder, "output.txt")
    try:
        with output.open("ab") as file:
            began_at = time.time()
            processes = [
                subprocess.Popen(each.arguments, env=os.environ | each.environment, stdout=file, stderr=file)
                for each in commands
            ]
        peak_bytes = _watch(processes, for_memory=for_memory)
    except BenchmarkError as error:
        raise BenchmarkError(f"{error}. Its output ends:\n{output.read_text(errors='replace')[-3000:]}") from None
    finally:
        process_tree.end_descendants()
    return read_trial(contender, job, began_at=began_at, peak_bytes=peak_bytes)


def read_trial(contender: Contender, job: Job, *, began_at: float, peak_bytes: int | None) -> Trial:
    """Reads what the contender's program left, once it has ended."""
    outcome = contender.outcome(job)
    if len(outcome.round_ends) != job.workload.rounds:
        raise BenchmarkError(f"it ran {len(outcome.round_ends)} rounds, not {job.workload.rounds}")
    return Trial(
        workload=job.workload.key,
        contender=contender.key,
        round_ends_s=[end - began_at for end in outcome.round_ends],
        accuracy=outcome.accuracy,
        loss=outcome.loss,
        peak_bytes=peak_bytes,
    )


def _watch(processes: list[subprocess.Popen[bytes]], *, for_memory: bool) -> int | None:
    """Waits until all have succeeded, and returns the peak of their memory."""
    deadline, peak_bytes = time.monotonic() + _TIMEOUT_S, 0
    while (statuses := {process.poll() for process in processes}) != {0}:
        if failures := statuses - {0, None}:
            raise BenchmarkError(f"it exited with status {failures.pop()}")
        if time.monotonic() > deadline:
            raise BenchmarkError(f"it did not finish in {_TIMEOUT_S} s")
        if for_memory:
            peak_bytes = max(peak_bytes, process_tree.memory_bytes())
        time.sleep(_SAMPLE_PAUSE_S if for_memory else _POLL_S)
    return peak_bytes if for_memory else None


class Scored(Protocol):
    """A trial, or the mean of some."""

    @property
    def contender(self) -> str: ...
    @property
    def accuracy(self) -> float: ...
    @property
    def loss(self) -> float: ...


def check(trial: Scored, workload: Workload, *, plain: Scored) -> None:
    """Raises BenchmarkError unless the trial learnt what the plain loop did."""
    if workload.is_exact:
        name, found, expected, tolerance = "loss", trial.loss, plain.loss, LOSS_TOLERANCE
    else:
        name, found, expected, tolerance = "accuracy", trial.accuracy, plain.accuracy, workload.accuracy_tolerance
    if not abs(found - expected) <= tolerance:
        raise BenchmarkError(
            f"{trial.contender}, on the {workload.key} workload: its {name} is {found:.4f}, "
            f"which is not within {tolerance} of the plain loop's {expected:.4f}"
        )
