"""Compares pbbackend's federation with a plain loop, pfl and Flower. See docs/federation-benchmark.md."""

import argparse
import dataclasses
import json
import shlex
import sys
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from fedbench import loopback, report, trial
from fedbench.contenders import CONTENDERS, PEERS_PYTHON, Contender
from fedbench.trial import Trial
from fedbench.workloads import WORKLOADS, Workload, data_for

from common import BenchmarkError, as_command, describe_machine, in_child, show_progress

FULL = {"repeats": 3, "memory": True}
QUICK = {"repeats": 1, "memory": False}


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--quick", action="store_true", help="one trial of each and no memory; other flags override its choices")
    choices = {"workloads": list(WORKLOADS), "contenders": list(CONTENDERS)}
    for name, known in choices.items():
        add(f"--{name}", type=lambda text: text.split(","), metavar="A,B", help=f"some of {','.join(known)}")
    add("--repeats", type=int, metavar="N", help="timed trials of each contender on each workload")
    add("--memory", action=argparse.BooleanOptionalAction, help="a further trial of each, for its peak memory")
    add("--stock", action="store_true", help="set the others up as their tutorials do, and not at their best")
    add("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="Fashion-MNIST's folder")
    add("--json", type=Path, metavar="FILE", help="also save every figure and trial")
    parser.set_defaults(**choices, **(QUICK if "--quick" in sys.argv[1:] else FULL))
    options = parser.parse_args()
    for name, known in choices.items():
        if unknown := [key for key in getattr(options, name) if key not in known]:
            parser.error(f"--{name}: {unknown[0]!r} is not one of {', '.join(known)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json: {options.json} is not a file in an existing folder")
    if not any(options.data.glob("train-images-idx3-ubyte*")):
        parser.error(f"Fashion-MNIST is not in {options.data}: apt install dataset-fashion-mnist, or pass --data")
    return options


def _peer_versions() -> dict[str, str]:
    folders = [str(folder) for folder in PEERS_PYTHON.parents[1].glob("lib/*/site-packages")]
    found = (metadata.distributions(name=name, path=folders) for name in ("pfl", "flwr", "ray", "torch"))
    return {package.name: package.version for packages in found for package in packages}


def _runnable(keys: Sequence[str], folder: Path) -> list[Contender]:
    """Says why it leaves any out."""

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
    """A variant comes right beside the trial that it is compared with."""
    cells = []
    for original in (each for each in WORKLOADS.values() if each.variant_of is None):
        variants = [each for each in WORKLOADS.values() if each.variant_of == original.key and each.key in keys]
        for contender in contenders:
            if contender.key == "pb" and variants:
                cells += [(workload, contender) for workload in (*variants, original)]
            elif original.key in keys:
                cells.append((original, contender))
    return cells


def _measure(cells: Sequence[tuple[Workload, Contender]], options: argparse.Namespace, folder: Path) -> list[Trial]:
    data = {workload.key: data_for(workload, options.data, scratch=folder) for workload, _ in cells}

    def run(workload: Workload, contender: Contender, stage: str) -> Trial:
        show_progress(f"{stage}: {contender.label} on the {workload.key} workload")
        return trial.run(
            contender, workload, data=data[workload.key], stock=options.stock, for_memory=stage == "memory"
        )

    trials: list[Trial] = []
    plain: dict[str, Trial] = {}
    stages = [f"trial {number + 1} of {options.repeats}" for number in range(options.repeats)]
    for number, stage in enumerate(["memory", *stages] if options.memory else stages):
        # Back and forth, so that a machine that drifts favours nobody.
        latest = [run(*cell, stage) for cell in (cells[::-1] if number % 2 else cells)]
        plain = {each.workload: each for each in latest if each.contender.startswith("plain")} | plain
        for each in latest:
            workload = WORKLOADS[each.workload]
            original = workload.variant_of or workload.key
            if original not in plain:
                plain[original] = run(WORKLOADS[original], CONTENDERS["plain-2"], "for the check")
            trial.check(each, workload, plain=plain[original])
        trials += latest
    return trials


def _run(options: argparse.Namespace, folder: Path) -> None:
    started = time.monotonic()
    machine = describe_machine(packages=["torch"], folder=folder)
    machine["peers"] = ", ".join(f"{name} {version}" for name, version in _peer_versions().items()) or "none"
    command = shlex.join(["python", "benchmarks/federation.py", *sys.argv[1:]])
    for name, value in (machine | {"command": command}).items():
        print(f"{name}: {value}", flush=True)
    cells = _cells(options.workloads, _runnable(options.contenders, folder))
    if not cells:
        raise BenchmarkError("none of these contenders can run these workloads")
    try:
        trials = _measure(cells, options, folder)
    finally:
        show_progress()
    figures = report.summarise(trials)
    targets = report.judge(figures)
    report.print_figures(figures)
    print(f"\nEvery result was checked against the plain loop's. The run took {time.monotonic() - started:.0f} s.")
    report.print_targets(targets)
    if options.json:
        saved = {"machine": machine, "command": command, "figures": figures, "trials": trials, "targets": targets}
        options.json.write_text(json.dumps(saved, indent=2, default=dataclasses.asdict) + "\n")


def main() -> None:
    options = _parse_options()
    with as_command() as folder:
        _run(options, folder)


if __name__ == "__main__":
    main()
