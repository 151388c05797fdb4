"""Compares the federation on Ray with local stubs, and with Flower on the same Ray. See docs/ray-benchmark.md."""

import argparse
import importlib.util
import shlex
import sys
from pathlib import Path

from fedbench.workloads import WORKLOADS, data_for
from raybench import machines, report, trials

from common import BenchmarkError, as_command, describe_machine, show_progress

_CHOICES = {"workloads": ["small", "large"], "layouts": ["one", "two", "apart"], "contenders": ["pb", "flower"]}


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name, known in _CHOICES.items():
        parser.add_argument(f"--{name}", nargs="+", choices=known, default=known)
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="trials of each")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not any(options.data.glob("train-images-idx3-ubyte*")):
        parser.error(f"Fashion-MNIST is not in {options.data}: apt install dataset-fashion-mnist, or pass --data")
    if "flower" in options.contenders and importlib.util.find_spec("flwr") is None:
        parser.error("Flower must be in the same environment as Ray: make bench-ray, or pass --contenders pb")
    return options


def _run(options: argparse.Namespace, folder: Path) -> None:
    if not machines.can_isolate():
        raise BenchmarkError("its machines need `unshare`, and permission to make network namespaces")
    command = shlex.join(["python", "benchmarks/on_ray.py", *sys.argv[1:]])
    for name, value in (describe_machine(packages=["torch", "ray", "flwr"]) | {"command": command}).items():
        print(f"{name}: {value}", flush=True)
    data = {key: data_for(WORKLOADS[key], options.data, scratch=folder) for key in options.workloads}
    measured: list[trials.Measured] = []
    try:
        for repeat in range(options.repeats):
            turn = -1 if repeat % 2 else 1  # Back and forth, so that a machine that drifts favours nobody.
            for key in ["local", *options.layouts][::turn]:
                contenders = ["pb"] if key == "local" else options.contenders[::turn]
                measured += trials.run_layout(trials.LAYOUTS[key], data, contenders)
    finally:
        show_progress()
    local = {each.trial.workload: each for each in measured if each.layout == "local"}
    for each in measured:
        trials.check(each, local=local[each.trial.workload])
    report.print_all(measured)
    print("\nEvery run of pbbackend gave the same weights, and Flower's results were checked against them.")


def main() -> None:
    options = _parse_options()
    with as_command() as folder:
        _run(options, folder)


if __name__ == "__main__":
    main()
