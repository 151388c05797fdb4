"""Runs each job at one size and at ten times that, and compares the CPU time. Exits with 1 if one grows faster.

It uses only what the manual of the first release shows, so it can measure any version.
"""

import csv
import gc
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

import pbbackend as pb
from common import BenchmarkError, in_child, show_progress
from common.command import Parser, count, invocation
from common.tables import print_table, print_targets, target
from pbbackend.federation import Config, Federation
from pbbackend.training import Callback

_FACTOR = 10
MOST_GROWTH = 12  # The factor, and room for noise.
_MOST_NEW_DESCRIPTORS = 4
_FILE_BYTES = 4096
_PADDING = "x" * 3000  # So that a file holds one record.
_CLIENTS_A_ROUND = 10
_NET = "from torch import nn\n\ndef net():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))\n"


@dataclass(frozen=True)
class Cost:
    cpu_s: float  # Of this process, without its start or its stubs.
    descriptors: int | None = None


def rotations(folder: Path, files: int) -> Cost:
    log = pb.get_logger("scaling")
    began_s = time.process_time()
    with pb.LogHub([pb.FileSink(folder / "run.log", max_bytes=_FILE_BYTES, keep=None)]) as hub:
        for number in range(files):
            log.info("%s %d", _PADDING, number)
            hub.flush()
    cpu_s = time.process_time() - began_s
    found = sorted(
        [int(line.split()[-1]) for line in path.read_text().splitlines()] for path in folder.glob("run.log*")
    )
    if found != [[number] for number in range(files)]:
        raise BenchmarkError(f"the {len(found):,} files do not each hold one of the {files:,} records")
    return Cost(cpu_s)


class Meter(Callback):
    """Measures from the start of the first round to the end of training."""

    descriptors = 0

    def on_train_start(self, context: object) -> None:
        gc.collect()
        self._began_s = time.process_time()

    def on_round_end(self, context: object) -> None:
        self.descriptors = max(self.descriptors, psutil.Process().num_fds())

    def on_train_end(self, context: object) -> None:
        self.cpu_s = time.process_time() - self._began_s


def _train(folder: Path, settings: dict[str, object], *, tasks: int) -> Cost:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # So that a version that needs many can finish.
    (folder / "net.py").write_text(_NET)
    common = {"data": {"size": 2}, "model": {"name": f"{folder / 'net.py'}:net"}, "runtime": {"stubs": 1}}
    Federation(Config.from_dict(common | settings), out=folder / "run", callbacks=[meter := Meter()]).run()
    with (folder / "run" / "clients.csv").open() as file:
        used = sum(row["outcome"] == "used" for row in csv.DictReader(file))
    if used != tasks or not json.loads((folder / "run" / "summary.json").read_text())["finished"]:
        raise BenchmarkError(f"{used:,} updates were used, and not {tasks:,}")
    return Cost(meter.cpu_s, meter.descriptors)


def asynchronous_clients(folder: Path, clients: int) -> Cost:
    """Two rounds, so that in the second the clients at work have started from as many versions."""
    settings: dict[str, object] = {
        "clients": {"total": 2 * clients, "per_round": clients},
        "train": {"rounds": 2},
        "strategy": {"name": "fedasync"},
        "checkpoint": {"every": 2},
    }
    return _train(folder, settings, tasks=2 * clients)


def stateful_clients(folder: Path, clients: int) -> Cost:
    rounds = clients // _CLIENTS_A_ROUND
    settings: dict[str, object] = {
        "clients": {"total": clients, "per_round": _CLIENTS_A_ROUND},
        "train": {"rounds": rounds, "eval_every": rounds},
        "strategy": {"name": "scaffold"},
        "checkpoint": {"every": 1},
    }
    return _train(folder, settings, tasks=rounds * _CLIENTS_A_ROUND)


@dataclass(frozen=True)
class Row:
    label: str
    measure: Callable[[Path, int], Cost]
    size: int


ROWS = {
    "rotations": Row("Rotated files that are kept", rotations, 50),
    "asynchronous": Row("Clients at work in an asynchronous round", asynchronous_clients, 100),
    "checkpoints": Row("Stateful clients, with a checkpoint every round", stateful_clients, 200),
}


def _measure(row: Row, size: int, under: Path) -> Cost:
    show_progress(f"{row.label}: {size:,}")
    return in_child(partial(row.measure, Path(tempfile.mkdtemp(dir=under)), size))


def _median(costs: Sequence[Cost]) -> Cost:
    return sorted(costs, key=lambda cost: cost.cpu_s)[len(costs) // 2]


def main() -> int:
    parser = Parser(__doc__)
    parser.add_names("--rows", ROWS)
    parser.add_argument("--size", type=count(10_000, least=10), help="the smaller size (default: each row's own)")
    parser.add_argument("--repeats", type=count(), default=5, metavar="N", help="trials of each size, in turns")
    parser.add_json()
    options = parser.parse_args()
    with invocation("torch") as run:
        table, targets = [], []
        for row in (ROWS[key] for key in options.rows):
            sizes = (size := options.size or row.size), size * _FACTOR
            turns = [[_measure(row, each, run.folder) for each in sizes] for _ in range(options.repeats)]
            small, large = costs = [_median(trials) for trials in zip(*turns, strict=True)]
            for each, cost in zip(sizes, costs, strict=True):
                table.append([row.label, f"{each:,}", f"{cost.cpu_s:.3f}", str(cost.descriptors or "")])
            targets.append(target(f"{row.label}: CPU time", "at most", MOST_GROWTH, large.cpu_s / small.cpu_s))
            if small.descriptors and large.descriptors:
                added = large.descriptors - small.descriptors
                targets.append(
                    target(f"{row.label}: descriptors", "at most", _MOST_NEW_DESCRIPTORS, added, unit=" more")
                )
        print_table("Costs", ["", "size", "CPU, s", "descriptors"], table)
        print_targets(targets)
        run.finish("Every record and update was counted.", options.json, targets=targets)
    return 0 if all(each.met for each in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
