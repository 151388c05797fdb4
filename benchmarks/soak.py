"""Trains, tracks, serves and logs in one host under random kills and other faults, then checks it all.

Exits with 1, and names the checks, if any failed.
"""

import json
import resource
import shutil
import signal
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from soakbench import faults, outputs, run, shm
from soakbench.checks import Verdict
from soakbench.plan import Plan

from common import BenchmarkError
from common.command import Parser, count, positive_number, print_machine
from common.tables import print_table

_PROBLEMS_SHOWN = 5


def report(verdicts: dict[str, Verdict]) -> bool:
    """True if every check passed."""
    rows = [(name, "FAILED" if verdict.problems else "ok", verdict.found) for name, verdict in verdicts.items()]
    print_table("Checks", ("check", "result", "found"), rows, text_columns=3)
    for name, verdict in verdicts.items():
        for problem in verdict.problems[:_PROBLEMS_SHOWN]:
            print(f"FAILED {name}: {problem}", file=sys.stderr)
        if len(verdict.problems) > _PROBLEMS_SHOWN:
            print(f"FAILED {name}: and {len(verdict.problems) - _PROBLEMS_SHOWN:,} more", file=sys.stderr)
    return not any(verdict.problems for verdict in verdicts.values())


def _passes(plan: Plan, kinds: list[str]) -> bool:
    try:
        observed = run.soak(plan, kinds)
    except BenchmarkError as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return False
    (plan.folder / "samples.json").write_text(json.dumps(observed.samples))
    (plan.folder / "faults.json").write_text(json.dumps([*observed.kills, *observed.faults], default=asdict))
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    disk_bytes = sum(path.stat().st_size for path in plan.folder.rglob("*"))
    print(f"{plan.rounds:,} rounds in {observed.elapsed_s / 60:.1f} minutes, ", end="")
    print(f"with {(used.ru_utime + used.ru_stime) / 60:.1f} minutes of CPU and {disk_bytes / 1e6:.0f} MB of files")
    return report(outputs.judge(plan, kinds, observed))


def main() -> int:
    parser = Parser(__doc__)
    parser.add_argument("--minutes", type=positive_number, default=20, help="how long the faults go on (default: 20)")
    parser.add_argument(
        "--seed", type=count(1 << 62, least=0), default=1, help="for the training and the faults (default: 1)"
    )
    parser.add_names("--faults", faults.KINDS)
    parser.add_argument("--keep", action="store_true", help="keep the files of a soak that passes too")
    options = parser.parse_args()
    shm.make_private()
    if "names" in options.faults and not shm.is_private():
        parser.error("the fault `names` needs a /dev/shm of its own, and `unshare` is not allowed here")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    plan = Plan(Path(tempfile.mkdtemp(prefix="pbbackend-soak-")), options.minutes, options.seed)
    print_machine(["torch"], plan.folder, shm="private" if shm.is_private() else "shared", files=str(plan.folder))
    try:
        passed = _passes(plan, options.faults)
    except KeyboardInterrupt:
        return 130
    if passed and not options.keep:
        shutil.rmtree(plan.folder)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
