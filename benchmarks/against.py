"""Runs pbbackend's own rows of the benchmarks in turns under another Python environment and under this one.

Both run this folder's benchmarks, so each needs their libraries. Only the installed pbbackend should differ.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedbench import trial
from fedbench.contenders import CONTENDERS, our_commands
from fedbench.workloads import FASHION_MNIST, WORKLOADS, data_for, fashion_mnist_folder

from common import BenchmarkError, show_progress
from common.command import Parser, count, invocation, positive_number
from common.tables import print_table

Costs = dict[str, float]  # By the row's name, which includes the unit. Less is better in every row.


class Benchmarks:
    """A method with the name of a benchmark runs it once under `python`."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder = options, folder
        self._plain: dict[str, trial.Trial] = {}
        self._have_memory: set[tuple[Path, str]] = set()

    def output(self, python: Path, *arguments: str | Path) -> str:
        """Runs in the temporary folder, so that no source tree shadows the installed pbbackend."""
        done = subprocess.run([python, *arguments], cwd=self._folder, capture_output=True, text=True)
        if done.returncode:
            raise BenchmarkError(f"{python} exited with status {done.returncode}:\n{done.stderr[-3000:]}")
        return done.stdout

    def _figures(self, python: Path, script: str, *flags: str) -> Any:
        path = self._folder / "figures.json"
        self.output(python, Path(__file__).absolute().with_name(script), *flags, "--json", path)
        return json.loads(path.read_text())

    def log(self, python: Path) -> Costs:
        flags = "--sections=throughput,calls --messages=args --writers=1,4 --repeats=1"
        contenders = "--contenders=pb-install,pb-format,pb-text,pb-json,pb-handler"
        saved = self._figures(python, "log_throughput.py", *flags.split(), contenders, *self._seconds)
        return {
            f"{rate['contender']}, {rate['writers']} writing, ns a line": 1e9 / rate["lines_per_s"]
            for rate in saved["throughput"]
        } | {f"{key}, ns a call": ns for key, ns in saved["calls_ns"].items() if key.startswith("pb")}

    def calls(self, python: Path) -> Costs:
        flags = "--contenders=pb-array,pb-tensor,pb-submit", "--sizes=empty,64 kB,16 MB", "--repeats=1", "--kills=5"
        saved = self._figures(python, "ipc_round_trip.py", *flags, *self._seconds)
        return {
            f"{key}, {size}, µs": seconds * 1e6
            for key, sizes in saved["round_trip_s"].items()
            for size, seconds in sizes.items()
        } | {"a killed stub serves again, ms": statistics.median(saved["recovery_s"]) * 1e3}

    def tracking(self, python: Path) -> Costs:
        saved = self._figures(python, "tracking.py", "--sections=calls", "--contenders=pb,pb-receiver", "--repeats=1")
        return {f"{key}, ns an add_scalar": seconds * 1e9 for key, seconds in saved["call_s"].items()}

    def federation(self, python: Path) -> Costs:
        """Peak memory takes a trial of its own and hardly varies, so it is measured in the first turn only."""
        ours, costs = replace(CONTENDERS["pb"], commands=partial(our_commands, python=python)), {}
        for key in self._options.workloads:
            data = data_for(WORKLOADS[key], self._options.data, scratch=self._folder)
            run = partial(trial.run, workload=WORKLOADS[key], data=data, stock=False)
            if key not in self._plain:
                self._plain[key] = run(CONTENDERS["plain-2"], for_memory=False)
            if (python, key) not in self._have_memory:
                self._have_memory.add((python, key))
                costs[f"{key} model, peak memory, MB"] = (run(ours, for_memory=True).peak_bytes or 0) / 1e6
            timed = run(ours, for_memory=False)
            trial.check(timed, WORKLOADS[key], plain=self._plain[key])
            costs[f"{key} model, a round, ms"] = timed.round_s * 1e3
            costs[f"{key} model, round 1 ends, ms"] = timed.round_ends_s[0] * 1e3
        return costs

    @property
    def _seconds(self) -> list[str]:
        return [f"--seconds={self._options.seconds}"]


def _summary(values: list[float]) -> str:
    return f"{statistics.median(values):,.1f} ({min(values):,.1f} to {max(values):,.1f})" if values else "absent"


def _compare(name: str, run: Callable[[Path], Costs], other: Path, repeats: int) -> dict[str, dict[str, list[float]]]:
    """Prints a table, and returns every value by row and environment."""
    pythons = [("other", other), ("this", Path(sys.executable))]
    values: dict[str, dict[str, list[float]]] = {}
    for repeat in range(repeats):
        # The order alternates, so that a drift in the machine's speed favours neither.
        for side, python in pythons[:: -1 if repeat % 2 else 1]:
            show_progress(f"{name}, turn {repeat + 1} of {repeats}: {python}")
            for row, value in run(python).items():
                values.setdefault(row, {"other": [], "this": []})[side].append(value)
    rows = []
    for row, sides in values.items():
        medians = [statistics.median(each) for each in sides.values() if each]  # A version may lack a row.
        rows.append([row, *map(_summary, sides.values()), f"{medians[1] / medians[0]:.2f}" if medians[1:] else ""])
    title = f"{name}: the median and range of {repeats} turns; less is better"
    print_table(title, ["", "other", "this", "this over other"], rows)
    return values


def _parse_options() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("python", type=Path, help="the other environment's interpreter")
    parser.add_names("--benchmarks", ["log", "calls", "tracking", "federation"])
    parser.add_names("--workloads", ["small", "large"])
    add("--repeats", type=count(), default=5, metavar="N", help="turns of each environment at each benchmark")
    add("--seconds", type=positive_number, default=0.3, help="how long a trial of the log or of calls should last")
    add("--data", default=FASHION_MNIST, help="Fashion-MNIST's folder")
    parser.add_json()
    options = parser.parse_args()
    if not options.python.is_file():
        parser.error(f"{options.python} is not a file")
    if "federation" in options.benchmarks:
        try:
            options.data = fashion_mnist_folder(options.data)
        except argparse.ArgumentTypeError as error:
            parser.error(str(error))
    return options


def main() -> None:
    options = _parse_options()
    other = (
        options.python.absolute()
    )  # Not resolved: a virtual environment's interpreter is a link that leads out of it.
    with invocation("torch") as run:
        benchmarks = Benchmarks(options, run.folder)
        for side, python in ("other", other), ("this", Path(sys.executable)):
            print(f"{side}: {benchmarks.output(python, '-c', 'import pbbackend; print(*pbbackend.__path__)')}", end="")
        values = {
            name: _compare(name, getattr(benchmarks, name), other, options.repeats) for name in options.benchmarks
        }
        run.finish("Every output was checked.", options.json, **values)


if __name__ == "__main__":
    main()
