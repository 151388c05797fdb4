"""Trains, tracks, serves and logs in one host while its stubs and writers are killed at random, then checks it all.

Exits with 1, and names the checks, if any failed. docs/soak.md has the method.
"""

import argparse
import json
import resource
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from soakbench import evidence, run, shm
from soakbench.checks import Verdict
from soakbench.plan import Plan

from common import BenchmarkError, describe_machine, print_table

_FAULTS_SHOWN = 5


def report(verdicts: dict[str, Verdict]) -> bool:
    """True if every check passed."""
    rows = [(name, "FAILED" if verdict.faults else "ok", verdict.found) for name, verdict in verdicts.items()]
    print_table("Checks", ("check", "result", "found"), rows, text_columns=3)
    for name, verdict in verdicts.items():
        for fault in verdict.faults[:_FAULTS_SHOWN]:
            print(f"FAILED {name}: {fault}", file=sys.stderr)
        if len(verdict.faults) > _FAULTS_SHOWN:
            print(f"FAILED {name}: and {len(verdict.faults) - _FAULTS_SHOWN:,} more", file=sys.stderr)
    return not any(verdict.faults for verdict in verdicts.values())


def _passes(plan: Plan) -> bool:
    try:
        watched = run.soak(plan)
    except BenchmarkError as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return False
    (plan.folder / "samples.json").write_text(json.dumps(watched.samples))
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    disk_bytes = sum(path.stat().st_size for path in plan.folder.rglob("*"))
    print(f"{plan.rounds:,} rounds in {watched.elapsed_s / 60:.1f} minutes, ", end="")
    print(f"with {(used.ru_utime + used.ru_stime) / 60:.1f} minutes of CPU and {disk_bytes / 1e6:.0f} MB of files")
    return report(evidence.judge(plan, watched))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="how long the kills go on (default: 20)")
    parser.add_argument("--seed", type=int, default=1, help="for the federation and the killer (default: 1)")
    parser.add_argument("--keep", action="store_true", help="keep the files of a soak that passes too")
    options = parser.parse_args()
    if not 0 < options.minutes < float("inf") or options.seed < 0:
        parser.error("--minutes must be above 0, and --seed from 0 up")
    shm.make_private()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    plan = Plan(Path(tempfile.mkdtemp(prefix="pbbackend-soak-")), options.minutes, options.seed)
    for name, value in describe_machine(packages=["torch"], folder=plan.folder).items():
        print(f"{name}: {value}")
    print(f"/dev/shm: {'private' if shm.is_private() else 'shared'}\nfiles: {plan.folder}", flush=True)
    try:
        passed = _passes(plan)
    except KeyboardInterrupt:
        return 130
    if passed and not options.keep:
        shutil.rmtree(plan.folder)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
