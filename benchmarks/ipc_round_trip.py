"""Compares a call to a stub with the other ways to send a value to a process and get one back."""

import argparse
import dataclasses
import json
import os
import shlex
import signal
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from common import BenchmarkError, as_command, describe_machine, in_child, print_table, show_progress
from tripbench.contenders import CONTENDERS, Contender, open_pool

MB = 1_000_000
SIZES = {"empty": 0, "1 kB": 1000, "64 kB": 64_000, "1 MB": MB, "16 MB": 16 * MB, "100 MB": 100 * MB}
OURS, BASELINE = "pb-array", "executor"
FULL = {"sizes": list(SIZES), "seconds": 0.5, "repeats": 5, "kills": 20}
QUICK = {"sizes": ["empty", "16 MB"], "seconds": 0.1, "repeats": 1, "kills": 3}
_WARM_UP_CALLS = 2
_LEAST_CALLS = 3

Times = dict[str, dict[str, float]]  # Median seconds a call, by contender and size.


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    bound: str
    measured: str
    met: bool


def _trial(contender: Contender, sizes: list[str], seconds: float) -> dict[str, float]:
    medians = {}
    with contender.open() as call:
        for size in sizes:
            if not contender.can_send(SIZES[size]):
                continue
            payload, taken_s = contender.payload(SIZES[size]), list[float]()
            end = time.monotonic() + seconds
            while len(taken_s) < _WARM_UP_CALLS + _LEAST_CALLS or time.monotonic() < end:
                sent = payload.next()
                started = time.perf_counter()
                reply = call(sent)
                taken_s.append(time.perf_counter() - started)
                if not payload.is_answered_by(reply):
                    raise BenchmarkError(f"{contender.label} gave a wrong reply at {size}")
                del sent, reply  # Freeing them is not part of the next call's time.
            medians[size] = statistics.median(taken_s[_WARM_UP_CALLS:])
    return medians


def _round_trips(sizes: list[str], seconds: float, repeats: int) -> Times:
    """Contenders take turns, so that a change in the machine's load falls on all of them."""
    trials: dict[str, list[dict[str, float]]] = {key: [] for key in CONTENDERS}
    for repeat in range(repeats):
        for key, contender in CONTENDERS.items():
            show_progress(f"trial {repeat + 1} of {repeats}: {contender.label}")
            trials[key].append(in_child(partial(_trial, contender, sizes, seconds)))
    show_progress()
    return {
        key: {size: statistics.median(trial[size] for trial in each) for size in sizes if all(size in t for t in each)}
        for key, each in trials.items()
    }


def _recoveries_s(kills: int) -> list[float]:
    """From SIGKILL to the first answer of the replacement, which has torch."""
    taken_s = []
    with open_pool(preload=["torch", "torch._dynamo"]) as pool:
        pid = pool.call("pid")
        for _ in range(kills):
            killed, started = pid, time.perf_counter()
            os.kill(killed, signal.SIGKILL)
            pid = pool.call("pid")
            taken_s.append(time.perf_counter() - started)
            if pid == killed or not pool.call("has_torch"):
                raise BenchmarkError("the answer did not come from a new stub with torch")
    return taken_s


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def _report(times: Times, sizes: list[str]) -> None:
    rows = [(CONTENDERS[key].label, row) for key, row in times.items()]
    cells = [[label, *(_duration(row[size]) if size in row else "-" for size in sizes)] for label, row in rows]
    print_table("Median time of a round trip, with the size sent each way", ["", *sizes], cells)
    ours = times[OURS]
    cells = [
        [label, *(f"{row[size] / ours[size]:.2f}x" if size in row else "-" for size in sizes)] for label, row in rows
    ]
    print_table(f"The same, over the time of {CONTENDERS[OURS].label}", ["", *sizes], cells)


def _judge(times: Times, recoveries_s: list[float]) -> list[Target]:
    ratios = {size: times[BASELINE][size] / times[OURS][size] for size in ("empty", "16 MB")}
    median_s = statistics.median(recoveries_s)
    recovery = f"{_duration(median_s)} (slowest {_duration(max(recoveries_s))})"
    return [
        *(
            Target(f"Speed over ProcessPoolExecutor, {size}", "at least 5x", f"{ratio:.2f}x", ratio >= 5)
            for size, ratio in ratios.items()
        ),
        Target("A killed stub serves again, torch preloaded", "within 250 ms", recovery, median_s <= 0.25),
    ]


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--quick", action="store_true", help="only the sizes that have a target, once; other flags override it")
    add("--seconds", type=float, help="how long a trial of one size should last")
    add("--repeats", type=int, metavar="N", help="trials of each contender")
    add("--kills", type=int, metavar="N", help="how often a stub is killed")
    add("--json", type=Path, metavar="FILE", help="also save every figure")
    parser.set_defaults(**(QUICK if "--quick" in sys.argv[1:] else FULL))
    options = parser.parse_args()
    for name in "seconds", "repeats", "kills":
        if not 0 < getattr(options, name) <= 1000:
            parser.error(f"--{name} must be above 0 and at most 1000")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"{options.json.parent} is not a folder")
    return options


def _run(options: argparse.Namespace) -> None:
    started = time.monotonic()
    machine = describe_machine(packages=["torch", "numpy", "msgpack"])
    command = shlex.join(["python", "benchmarks/ipc_round_trip.py", *sys.argv[1:]])
    for name, value in (machine | {"command": command}).items():
        print(f"{name}: {value}", flush=True)
    times = _round_trips(options.sizes, options.seconds, options.repeats)
    _report(times, options.sizes)
    recoveries_s = in_child(partial(_recoveries_s, options.kills))
    print(f"\nEvery reply was checked. The run took {time.monotonic() - started:.0f} s.")
    targets = _judge(times, recoveries_s)
    rows = [[each.name, each.bound, each.measured, "met" if each.met else "NOT MET"] for each in targets]
    print_table("Targets", ["", "target", "measured", "verdict"], rows, text_columns=2)
    if options.json:
        figures = {"round_trip_s": times, "recovery_s": recoveries_s, "targets": list(map(dataclasses.asdict, targets))}
        options.json.write_text(json.dumps({"machine": machine, "command": command, **figures}, indent=2) + "\n")


def main() -> None:
    options = _parse_options()
    with as_command():
        _run(options)


if __name__ == "__main__":
    main()
