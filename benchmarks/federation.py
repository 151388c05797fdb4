"""Compares pbbackend's federation with a plain loop, pfl and Flower."""

import argparse
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from fedbench import loopback, report, trial
from fedbench.contenders import CONTENDERS, PEERS_PYTHON, Contender
from fedbench.trial import Trial
from fedbench.workloads import FASHION_MNIST, WORKLOADS, Workload, data_for, fashion_mnist_folder

from common import BenchmarkError, in_child, show_progress
from common.command import Parser, count, invocation
from common.tables import print_targets

_WITH_MEMORY = {"small", "large", "thousand", "tenfold"}  # The workloads that have a target for it.


def _parse_options() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    parser.add_names("--workloads", WORKLOADS)
    parser.add_names("--contenders", CONTENDERS)
    add("--repeats", type=count(), default=3, metavar="N", help="timed trials of each, with seeds from 1")
    add("--memory", action=argparse.BooleanOptionalAction, default=True, help="a further trial, for peak memory")
    add("--stock", action="store_true", help="set the others up as their tutorials do, and not at their best")
    add("--data", type=fashion_mnist_folder, default=FASHION_MNIST, help="Fashion-MNIST's folder")
    parser.add_json()
    parser.add_quick(repeats=1, memory=False)
    return parser.parse_args()


def _peer_versions() -> dict[str, str]:
    folders = [str(folder) for folder in PEERS_PYTHON.parents[1].glob("lib/*/site-packages")]
    found = (metadata.distributions(name=name, path=folders) for name in ("pfl", "flwr", "ray", "torch"))
    return {package.name: package.version for packages in found for package in packages}


def _runnable(keys: Sequence[str], folder: Path) -> list[Contender]:
    """The contenders that can run here. For each of the others, it prints why not."""

    def try_to_confine() -> str:
        try:
            loopback.confine(folder)
        except OSError as error:
            return f"it cannot be confined to loopback: {error}"
        return ""

    runnable = []
    for contender in (each for each in CONTENDERS.values() if each.key in keys):
        if contender.package and contender.package not in _peer_versions():
            print(f"{contender.label} is left out, because it is not installed: make bench-federation", flush=True)
        elif contender.package and (obstacle := in_child(try_to_confine)):
            print(f"{contender.label} is left out, because {obstacle}", flush=True)
        else:
            runnable.append(contender)
    return runnable


def _cells(keys: Sequence[str], contenders: Sequence[Contender]) -> list[tuple[Workload, Contender]]:
    """The pairs to run, in order. A variant runs next to the workload that it is compared with."""
    cells = []
    for original in (each for each in WORKLOADS.values() if each.variant_of is None):
        variants = [each for each in WORKLOADS.values() if each.variant_of == original.key and each.key in keys]
        for contender in contenders:
            if contender.key == "pb" and variants:
                cells += [(workload, contender) for workload in (*variants, original)]
            elif original.key in keys and contender.key in original.contenders:
                cells.append((original, contender))
    return cells


def _measure(cells: Sequence[tuple[Workload, Contender]], options: argparse.Namespace, folder: Path) -> list[Trial]:
    data = {workload.key: data_for(workload, options.data, scratch=folder) for workload, _ in cells}

    def run(workload: Workload, contender: Contender, seed: int, *, for_memory: bool = False) -> Trial:
        show_progress(f"{'memory' if for_memory else f'seed {seed}'}: {contender.label} on the {workload.key} workload")
        return trial.run(
            contender, workload, data=data[workload.key], stock=options.stock, for_memory=for_memory, seed=seed
        )

    trials = [run(*cell, 1, for_memory=True) for cell in cells if options.memory and cell[0].key in _WITH_MEMORY]
    seeds = range(1, options.repeats + 1)
    for seed in seeds:
        # The order alternates, so that a drift in the machine's speed favours nobody.
        trials += [run(*cell, seed) for cell in (cells[::-1] if seed % 2 else cells)]
    figures = report.summarise(trials)
    plain = {each.workload: each for each in figures if each.contender.startswith("plain")}
    for each in figures:
        original = WORKLOADS[each.workload].variant_of or each.workload
        if original not in plain:
            (plain[original],) = report.summarise([run(WORKLOADS[original], CONTENDERS["plain-2"], it) for it in seeds])
        trial.check(each, WORKLOADS[each.workload], plain=plain[original])
    return trials


def main() -> None:
    options = _parse_options()
    peers = ", ".join(f"{name} {version}" for name, version in _peer_versions().items()) or "none"
    with invocation("torch", peers=peers) as run:
        cells = _cells(options.workloads, _runnable(options.contenders, run.folder))
        if not cells:
            raise BenchmarkError("none of these contenders can run these workloads")
        trials = _measure(cells, options, run.folder)
        figures = report.summarise(trials)
        targets = report.judge(figures)
        report.print_figures(figures)
        print_targets(targets)
        checked = "Every mean result was checked against the plain loop's."
        run.finish(checked, options.json, figures=figures, trials=trials, targets=targets)


if __name__ == "__main__":
    main()
