"""How each contender is started, and where it leaves its outcome."""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from common import BenchmarkError
from fedbench.workloads import Job, Outcome

PEERS_PYTHON = Path(__file__).parents[2] / ".venv-peers/bin/python"
_PORT = 29500  # Always free: each of a peer's trials has a network of its own.


@dataclass(frozen=True)
class Command:
    arguments: list[str | Path]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Contender:
    key: str
    label: str
    commands: Callable[[Job], list[Command]]
    outcome: Callable[[Job], Outcome] = Job.read_outcome
    threads: int = 1
    package: str | None = None  # For a peer, the package that it needs in the peers' environment.


def our_commands(job: Job, python: Path = Path(sys.executable)) -> list[Command]:
    """Runs the pbbackend of `python`'s environment. The config gives the workload and nothing else."""
    workload, path = job.workload, Path(job.folder, "config.json")
    config = {
        "seed": job.seed,
        "data": {"source": job.data, "size": workload.client_samples},
        "model": {"name": "fedbench.net:make_net", "args": {"kind": workload.net, "hidden": workload.hidden}},
        "clients": {"total": workload.clients, "per_round": workload.per_round},
        "train": {
            "rounds": workload.rounds,
            "batch_size": workload.batch_size,
            "lr": workload.lr,
            "eval_every": workload.rounds,
        },
    }
    if job.ray_address is not None:
        config["runtime"] = {"executor": "ray", "address": job.ray_address}
    path.write_text(json.dumps(config))
    return [Command([python.with_name("pbbackend"), "run", path, "--out", Path(job.folder, "run")])]


def _our_outcome(job: Job) -> Outcome:
    run = Path(job.folder, "run")
    records = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
    trained = sum(each["message"].startswith(f"trained on {job.workload.client_samples} samples") for each in records)
    if trained != (expected := job.workload.rounds * job.workload.per_round):
        raise BenchmarkError(f"its log shows {trained} clients trained, not {expected}")
    ends = [record["time"] for record in records if re.match(r"round \d+ of \d+:", record["message"])]
    summary = json.loads((run / "summary.json").read_text())
    round_ends = [datetime.fromisoformat(end).timestamp() for end in ends]
    return Outcome(round_ends=round_ends, accuracy=summary["accuracy"], loss=summary["loss"])


def _plain(job: Job) -> list[Command]:
    return [Command([sys.executable, "-m", "fedbench.plain_run", job.as_argument()])]


def _pfl(job: Job) -> list[Command]:
    program = ["-m", "fedbench.pfl_run", job.as_argument()]
    if job.stock:
        where = [f"--nproc-per-node={job.workers}", "--master-addr=127.0.0.1", f"--master-port={_PORT}"]
        return [Command([PEERS_PYTHON, "-m", "torch.distributed.run", *where, *program])]
    # torchrun would be a further process that imports torch before the workers can start.
    addresses = ",".join(f"127.0.0.1:{_PORT + rank}" for rank in range(job.workers))
    return [
        Command([PEERS_PYTHON, *program], {"PFL_WORKER_ADDRESSES": addresses, "PFL_WORKER_RANK": str(rank)})
        for rank in range(job.workers)
    ]


def _flower(job: Job) -> list[Command]:
    return [Command([PEERS_PYTHON, "-m", "fedbench.flower_run", job.as_argument()])]


CONTENDERS = {
    contender.key: contender
    for contender in (
        Contender("pb", "pbbackend", our_commands, _our_outcome),
        Contender("plain-1", "plain loop, 1 thread", _plain),
        Contender("plain-2", "plain loop, 2 threads", _plain, threads=2),
        Contender("pfl", "pfl", _pfl, package="pfl"),
        Contender("flower", "Flower", _flower, package="flwr"),
    )
}
