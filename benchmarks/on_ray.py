"""Compares the federation on Ray with local stubs, and with Flower on the same Ray."""

import argparse
import importlib.util

from fedbench.workloads import FASHION_MNIST, WORKLOADS, data_for, fashion_mnist_folder
from raybench import machines, report, trials

from common import BenchmarkError
from common.command import Parser, count, invocation

_CHOICES = {"workloads": ["small", "large", "many"], "layouts": ["one", "two", "apart"], "contenders": ["pb", "flower"]}


def _parse_options() -> argparse.Namespace:
    parser = Parser(__doc__)
    for name, known in _CHOICES.items():
        parser.add_argument(f"--{name}", nargs="+", choices=known, default=known)
    parser.add_argument("--repeats", type=count(), default=3, metavar="N", help="trials of each")
    parser.add_argument("--data", type=fashion_mnist_folder, default=FASHION_MNIST, help="Fashion-MNIST's folder")
    options = parser.parse_args()
    if "flower" in options.contenders and importlib.util.find_spec("flwr") is None:
        parser.error("Flower must be in the same environment as Ray: make bench-ray, or pass --contenders pb")
    return options


def main() -> None:
    options = _parse_options()
    with invocation("torch", "ray", "flwr") as run:
        if not machines.can_isolate():
            raise BenchmarkError("its machines need `unshare`, and permission to make network namespaces")
        data = {key: data_for(WORKLOADS[key], options.data, scratch=run.folder) for key in options.workloads}
        measured: list[trials.Measured] = []
        for repeat in range(options.repeats):
            direction = -1 if repeat % 2 else 1  # Alternates, so that a drift in the machine's speed favours nobody.
            for key in ["local", *options.layouts][::direction]:
                contenders = ["pb"] if key == "local" else options.contenders[::direction]
                measured += trials.run_layout(trials.LAYOUTS[key], data, contenders)
        local = {each.trial.workload: each for each in measured if each.layout == "local"}
        for each in measured:
            trials.check(each, local=local[each.trial.workload])
        report.print_all(measured)
        run.finish(
            "Every run of pbbackend gave the same weights, and Flower's results were checked against them.", None
        )


if __name__ == "__main__":
    main()
