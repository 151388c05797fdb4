"""Compares a call to a stub with the other ways to send a value to a process and get one back."""

import argparse
import os
import signal
import statistics
import time
from functools import partial

from common import BenchmarkError, in_child, show_progress
from common.command import Parser, count, invocation, positive_number
from common.tables import Target, print_table, print_targets, ratio, target
from tripbench.contenders import CONTENDERS, Contender, open_pool

MB = 1_000_000
SIZES = {"empty": 0, "1 kB": 1000, "64 kB": 64_000, "1 MB": MB, "16 MB": 16 * MB, "100 MB": 100 * MB}
OURS, BASELINE = "pb-array", "executor"
_TARGETS = {"empty": 8, "1 kB": 8, "16 MB": 5}  # Times the speed of the baseline.
_WARM_UP_CALLS = 2
_LEAST_CALLS = 3

Times = dict[str, dict[str, float]]  # Median seconds a call, by contender and size.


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


def _round_trips(keys: list[str], sizes: list[str], seconds: float, repeats: int) -> Times:
    """Contenders take turns, so that a change in the machine's load falls on all of them."""
    trials: dict[str, list[dict[str, float]]] = {key: [] for key in keys}
    for repeat in range(repeats):
        for key in keys:
            contender = CONTENDERS[key]
            show_progress(f"trial {repeat + 1} of {repeats}: {contender.label}")
            trials[key].append(in_child(partial(_trial, contender, sizes, seconds)))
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
    if not (ours := times.get(OURS)):
        return
    cells = [
        [label, *(f"{row[size] / ours[size]:.2f}x" if size in row else "-" for size in sizes)] for label, row in rows
    ]
    print_table(f"The same, over the time of {CONTENDERS[OURS].label}", ["", *sizes], cells)


def _judge(times: Times, recoveries_s: list[float]) -> list[Target]:
    ours, theirs = times.get(OURS, {}), times.get(BASELINE, {})
    recovery = f"A killed stub serves again, torch preloaded (the slowest in {_duration(max(recoveries_s))})"
    return [
        *(
            target(f"Speed over ProcessPoolExecutor, {size}", "at least", n, ratio(theirs.get(size), ours.get(size)))
            for size, n in _TARGETS.items()
        ),
        target(recovery, "at most", 250, statistics.median(recoveries_s) * 1000, unit=" ms"),
    ]


def _parse_options() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    parser.add_names("--contenders", CONTENDERS)
    parser.add_names("--sizes", SIZES)
    add("--seconds", type=positive_number, default=0.5, help="how long a trial of one size should last")
    add("--repeats", type=count(), default=5, metavar="N", help="trials of each contender")
    add("--kills", type=count(), default=20, metavar="N", help="how often a stub is killed")
    parser.add_json()
    parser.add_quick(sizes=list(_TARGETS), seconds=0.1, repeats=1, kills=3)
    return parser.parse_args()


def main() -> None:
    options = _parse_options()
    with invocation("torch", "numpy", "msgpack") as run:
        times = _round_trips(options.contenders, options.sizes, options.seconds, options.repeats)
        _report(times, options.sizes)
        recoveries_s = in_child(partial(_recoveries_s, options.kills))
        targets = _judge(times, recoveries_s)
        print_targets(targets)
        figures = {"round_trip_s": times, "recovery_s": recoveries_s, "targets": targets}
        run.finish("Every reply was checked.", options.json, **figures)


if __name__ == "__main__":
    main()
