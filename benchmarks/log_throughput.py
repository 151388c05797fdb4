"""Compares pbbackend's log with the other ways to log from many processes. See docs/log-benchmark.md."""

import argparse
import dataclasses
import json
import math
import shlex
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

from common import BenchmarkError, as_command, describe_machine
from logbench import chart, cost, delay, memory, targets, throughput
from logbench.messages import MESSAGES
from logbench.plan import CONTENDERS, Plan, Results

SECTIONS = {
    "throughput": throughput.run,
    "cost": cost.run_cost,
    "calls": cost.run_calls,
    "delay": delay.run,
    "memory": memory.run,
}
FULL = {
    "messages": list(MESSAGES),
    "writers": [1, 4, 16, 64],
    "seconds": 0.4,
    "repeats": 5,
    "trickle_records": 300,
    "memory_records": targets.FULL_MEMORY_RECORDS,
}
QUICK = {
    "messages": ["args"],
    "writers": [1, 4, 64],
    "seconds": 0.2,
    "repeats": 1,
    "trickle_records": 50,
    "memory_records": 2_000_000,
}


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return list(dict.fromkeys(text.split(",")))

    return parse


def _count(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most:,}")
        return int(text)

    return parse


def _writer_counts(text: str) -> list[int]:
    return sorted(set(map(_count(512), text.split(","))))


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--quick", action="store_true", help="fewer and shorter trials; other flags override its choices")
    for flag, known in ("--sections", SECTIONS), ("--contenders", CONTENDERS), ("--messages", MESSAGES):
        add(flag, type=_names(known), metavar="A,B", help=f"some of {','.join(known)}")
    add("--writers", type=_writer_counts, metavar="N,M", help="numbers of writing processes, for throughput")
    add("--seconds", type=float, help="how long a trial should last")
    add("--repeats", type=_count(1000), metavar="N", help="trials of each figure that a target depends on")
    add("--trickle-records", type=_count(10_000), metavar="N", help="lone records of each contender, for delay")
    add("--memory-records", type=_count(100_000_000), metavar="N", help="memory is read after a tenth and after all")
    add("--dir", type=Path, help="where the logs are written (default: the temporary folder)")
    add("--json", type=Path, metavar="FILE", help="also save every figure")
    add("--chart", type=Path, metavar="FILE", help="also draw the throughput, as .svg or .png")
    parser.set_defaults(sections=list(SECTIONS), contenders=list(CONTENDERS))
    parser.set_defaults(**(QUICK if "--quick" in sys.argv[1:] else FULL))
    options = parser.parse_args()
    if not 0 < options.seconds < math.inf:
        parser.error("--seconds must be above 0")
    if options.chart and (options.chart.suffix not in (".svg", ".png") or "throughput" not in options.sections):
        parser.error("--chart needs a file that ends in .svg or .png, and the throughput section")
    for folder in (options.dir, *(file.parent for file in (options.json, options.chart) if file)):
        if folder is not None and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    return options


def _run(options: argparse.Namespace, folder: Path) -> None:
    started = time.monotonic()
    machine = describe_machine(packages=["loguru", "picologging", "pyzmq", "msgpack"], folder=folder)
    command = shlex.join(["python", "benchmarks/log_throughput.py", *sys.argv[1:]])
    for name, value in (machine | {"command": command}).items():
        print(f"{name}: {value}", flush=True)
    contenders = [CONTENDERS[key] for key in options.contenders if CONTENDERS[key].is_installed()]
    if missing := [key for key in options.contenders if CONTENDERS[key] not in contenders]:
        print(f"left out, because not installed: {', '.join(missing)}", flush=True)
    if not contenders:
        raise BenchmarkError("no contender is installed: pip install -e '.[bench]'")
    plan = Plan(
        folder=folder,
        contenders=contenders,
        messages=[MESSAGES[key] for key in options.messages],
        writers=options.writers,
        seconds=options.seconds,
        repeats=options.repeats,
        trickle_records=options.trickle_records,
        memory_records=options.memory_records,
    )
    results = Results()
    for section in options.sections:
        SECTIONS[section](plan, results)
    print(f"\nEvery line was checked. The run took {time.monotonic() - started:.0f} s.")
    targets.report(results)
    if options.json:
        judged = [dataclasses.asdict(target) for target in targets.judge(results)]
        saved = {"machine": machine, "command": command, **dataclasses.asdict(results), "targets": judged}
        options.json.write_text(json.dumps(saved, indent=2) + "\n")
    if options.chart:
        chart.draw(results, options.chart, caption=f"{machine['processor']}; {machine['system']}")


def main() -> None:
    options = _parse_options()
    with as_command(under=options.dir) as folder:
        _run(options, folder)


if __name__ == "__main__":
    main()
