"""Measures what `pbbackend exec` adds to the start of a Python process, and how long it takes to start itself."""

import json
import os
import statistics
import subprocess
import sys
import time
import venv
from pathlib import Path

from common import BenchmarkError, show_progress
from common.command import Parser, count, invocation
from common.tables import print_table, print_targets, target

LIMIT_MS = 30
# What each program is, and how many records it leaves.
PROGRAMS = {
    "does nothing": ("pass", 0),
    "prints a line": ("print('line')", 1),
    "logs a line": ("import logging; logging.getLogger('app').warning('line')", 1),
}
EXEC = [sys.executable, "-m", "pbbackend", "exec"]

# Runs under exec, and starts the program with the environment of exec and with the one from before, in turn.
_DRIVER = """
import json, os, subprocess, sys, time
python, source, trials, path = sys.argv[1:]
plain = {name: value for name, value in os.environ.items() if not name.startswith("PBBACKEND_")} | {"PYTHONPATH": path}
times = [], []
for _ in range(int(trials)):
    for side, env in enumerate([plain, dict(os.environ)]):
        began = time.perf_counter()
        subprocess.run([python, "-c", source], env=env, check=True)
        times[side].append((time.perf_counter() - began) * 1000)
with open("times.json", "w") as file:
    json.dump(times, file)
"""


def _process_ms(python: str, program: str, trials: int, folder: Path) -> tuple[float, float]:
    """The median time from start to end, without the hook and with it."""
    (source, records_each), log = PROGRAMS[program], folder / "log.jsonl"
    log.unlink(missing_ok=True)
    driver = [sys.executable, "-c", _DRIVER, python, source, str(trials), os.environ.get("PYTHONPATH", "")]
    done = subprocess.run([*EXEC, "--json", str(log), "--", *driver], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"the program that {program} failed: {done.stderr}")
    records = [json.loads(line) for line in log.read_text().splitlines()]
    from_hook = sum((each["file"], each["line"], each["message"]) == ("<string>", 1, "line") for each in records)
    if from_hook != trials * records_each:
        raise BenchmarkError(f"the program that {program} left {from_hook} records in {trials} runs")
    without, under = map(statistics.median, json.loads((folder / "times.json").read_text()))
    return without, under


def _exec_ms(trials: int, folder: Path) -> float:
    times = []
    for _ in range(trials):
        began = time.perf_counter()
        if subprocess.run([*EXEC, "--file", "true.log", "--", "true"], cwd=folder).returncode:
            raise BenchmarkError("pbbackend exec -- true failed")
        times.append((time.perf_counter() - began) * 1000)
    return statistics.median(times)


def main() -> int:
    parser = Parser(__doc__)
    parser.add_argument("--trials", type=count(), default=40, metavar="N", help="starts of each program")
    parser.add_quick(trials=5)
    parser.add_json()
    options = parser.parse_args()
    with invocation() as run:
        # An editable install imports much of the standard library at every start, which would hide part of the cost.
        venv.create(run.folder / "empty", symlinks=True)
        pythons = {"this environment": sys.executable, "an empty environment": str(run.folder / "empty/bin/python")}
        rows, targets = [], []
        for where, python in pythons.items():
            for program in PROGRAMS:
                show_progress(f"{program}, in {where}")
                without, under = _process_ms(python, program, options.trials, run.folder)
                rows.append([program, where, f"{without:.1f}", f"{under:.1f}"])
                label = f"Added to a Python that {program}, in {where}"
                targets.append(target(label, "at most", LIMIT_MS, under - without, unit=" ms"))
        print_table("A Python from start to end, in ms", ["program", "in", "alone", "under exec"], rows, text_columns=2)
        exec_ms = _exec_ms(options.trials, run.folder)
        print(f"\n`pbbackend exec --file PATH -- true` takes {exec_ms:.0f} ms.")
        print_targets(targets)
        run.finish("Every line was in the log.", options.json, targets=targets, exec_ms=exec_ms)
    return 0


if __name__ == "__main__":
    sys.exit(main())
