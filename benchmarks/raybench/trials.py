"""The layouts of a cluster, and each contender's trials on one."""

import contextlib
import json
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from fedbench import trial
from fedbench.contenders import CONTENDERS
from fedbench.workloads import WORKLOADS, Job

from common import BenchmarkError, show_progress
from raybench.cluster import RayCluster
from raybench.machines import IsolatedMachine, Machine, Network
from raybench.sampler import Sampler

_ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Layout:
    """How two CPUs are divided between the head, which runs the parent, and one other node."""

    key: str
    title: str
    head_cpus: int | None  # None for no Ray.
    worker_cpus: int
    contenders: tuple[str, ...]


LAYOUTS = {
    layout.key: layout
    for layout in (
        Layout("local", "no Ray", None, 0, ("pb",)),
        Layout("one", "one node", 2, 0, ("pb", "flower")),
        Layout("two", "two nodes", 1, 1, ("pb", "flower")),
        Layout("apart", "all stubs on the other node", 0, 2, ("pb",)),
    )
}


@dataclass(frozen=True, kw_only=True)
class Measured:
    layout: str
    trial: trial.Trial
    round_s: float
    weights_sha256: str | None  # Only for pbbackend.
    per_round: dict[str, float]  # The sampler's readings, where there are two machines.
    at_start: dict[str, float]  # Before the first round that is timed.


def run_layout(layout: Layout, data: Mapping[str, Path], contenders: Sequence[str]) -> Iterator[Measured]:
    """`data` has the folder for each workload."""
    with Network(isolated=True) as network:
        address = worker = None
        if layout.head_cpus is None:
            head = network.add_machine()
        else:
            cluster = RayCluster(network, head_cpus=layout.head_cpus, env=_ENVIRONMENT)
            head, address = cluster.head, cluster.address
            worker = cluster.add_node(cpus=layout.worker_cpus) if layout.worker_cpus else None
        for workload, source in data.items():
            for contender in (
                key for key in contenders if key in layout.contenders and key in WORKLOADS[workload].contenders
            ):
                show_progress(f"{CONTENDERS[contender].label} on the {workload} workload, with {layout.title}")
                with tempfile.TemporaryDirectory() as folder:
                    job = Job(
                        workload=WORKLOADS[workload],
                        data=str(source),
                        folder=folder,
                        workers=2,
                        threads=1,
                        stock=False,
                        ray_address=address,
                    )
                    yield _run(layout, contender, job, head, worker)


def _run(layout: Layout, key: str, job: Job, head: Machine, worker: Machine | None) -> Measured:
    contender, sampler = CONTENDERS[key], None
    if isinstance(head, IsolatedMachine) and isinstance(worker, IsolatedMachine):
        sampler = Sampler(head, worker, with_cpu=not layout.head_cpus)
    (command,) = contender.commands(job)
    began_at = time.time()
    try:
        with sampler or contextlib.nullcontext():
            head.run(command.arguments, env=_ENVIRONMENT)
        done = trial.read_trial(contender, job, began_at=began_at, peak_bytes=None)
    except (OSError, BenchmarkError) as error:
        raise BenchmarkError(
            f"{contender.label}, on the {job.workload.key} workload, {layout.title}: {error}"
        ) from None
    run = Path(job.folder, "run")
    joined_at = _last_join(run, layout) if key == "pb" and job.ray_address else began_at
    # As in the local benchmark, without the first round and the last. And without those before every node works.
    ends = [began_at + end for end in done.round_ends_s[:-1] if began_at + end >= joined_at]
    if len(ends) < 2:
        raise BenchmarkError(f"with {layout.title}, a node joined too late for a round to be timed")
    steady = sampler.between(ends[0], ends[-1]) if sampler else {}
    return Measured(
        layout=layout.key,
        trial=done,
        round_s=(ends[-1] - ends[0]) / (len(ends) - 1),
        weights_sha256=json.loads((run / "summary.json").read_text())["weights_sha256"] if key == "pb" else None,
        per_round={name: value / (len(ends) - 1) for name, value in steady.items()},
        at_start=sampler.between(began_at, ends[0]) if sampler else {},
    )


def _last_join(run: Path, layout: Layout) -> float:
    records = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    joins = [record["time"] for record in records if "joins the run" in record["message"]]
    if len(joins) != (nodes := bool(layout.head_cpus) + bool(layout.worker_cpus)):
        raise BenchmarkError(f"with {layout.title}, {len(joins)} nodes joined the run and not {nodes}")
    return datetime.fromisoformat(joins[-1]).timestamp()


def check(measured: Measured, *, local: Measured) -> None:
    """Raises BenchmarkError unless ours gave the very bits of the local run, and Flower learnt as much."""
    trial.check(measured.trial, WORKLOADS[measured.trial.workload], plain=local.trial)
    if measured.weights_sha256 not in (None, local.weights_sha256):
        raise BenchmarkError(f"with {LAYOUTS[measured.layout].title}, the weights are not those of the local run")
