"""Times `pbbackend sweep` on small runs against a `pbbackend run` for each, and compares their weights."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from common import BenchmarkError, show_progress
from common.command import Parser, count, invocation
from common.tables import print_table, print_targets, target

RATES = ("0.05", "0.1")
CONFIG = "[clients]\ntotal = 20\nper_round = 5\n\n[train]\nrounds = {rounds}\nbatch_size = 20\n"


def _seconds(folder: Path, *commands: list[str]) -> float:
    began_at = time.perf_counter()
    for words in commands:
        done = subprocess.run([sys.executable, "-m", "pbbackend", *words], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise BenchmarkError(f"pbbackend {' '.join(words)} failed: {done.stderr}")
    return time.perf_counter() - began_at


def _hashes(folder: Path) -> dict[str, str]:
    return {path.parent.name: json.loads(path.read_text())["weights_sha256"] for path in folder.glob("*/summary.json")}


def _trial(folder: Path, rates: list[str], seeds: int, rounds: int) -> tuple[float, float]:
    """The seconds that the commands take one after another, and those that the sweep takes."""
    folder.mkdir()
    (folder / "run.toml").write_text(CONFIG.format(rounds=rounds))
    runs = [(f"train.lr={rate}", f"seed={seed}") for rate in rates for seed in range(1, seeds + 1)]
    commands = (["run", "run.toml", f"--out=alone/{','.join(run)}", *(f"--set={each}" for each in run)] for run in runs)
    alone_s = _seconds(folder, *commands)
    swept_s = _seconds(
        folder, ["sweep", "run.toml", "--out=swept", f"--vary=train.lr={','.join(rates)}", f"--seeds={seeds}"]
    )
    expected = _hashes(folder / "alone")
    if len(set(expected.values())) != len(runs) or _hashes(folder / "swept") != expected:
        raise BenchmarkError("the sweep's runs do not have the weights of the same runs alone")
    return alone_s, swept_s


def main() -> int:
    parser = Parser(__doc__)
    parser.add_names("--rates", RATES)
    parser.add_argument("--seeds", type=count(), default=4, metavar="N", help="runs at each learning rate")
    parser.add_argument("--rounds", type=count(), default=20, metavar="N", help="of each run, on the digits")
    parser.add_argument("--trials", type=count(), default=3, metavar="N")
    parser.add_quick(trials=1)
    parser.add_json()
    options = parser.parse_args()
    with invocation("torch") as run:
        trials = []
        for trial in range(options.trials):
            show_progress(f"trial {trial + 1} of {options.trials}")
            trials.append(_trial(run.folder / str(trial), options.rates, options.seeds, options.rounds))
        alone_s, swept_s = map(statistics.median, zip(*trials, strict=True))
        runs = len(options.rates) * options.seeds
        rows = [["A command for each", f"{alone_s:.1f}"], ["`pbbackend sweep`", f"{swept_s:.1f}"]]
        print_table(f"{runs} runs of {options.rounds} rounds", ["", "seconds"], rows)
        name = "A sweep of eight small runs, against eight commands"
        targets = [target(name, "at most", 0.5, swept_s / alone_s, is_complete=runs == 8)]
        print_targets(targets)
        checked = "Each run of the sweep had the weights that it had alone."
        run.finish(checked, options.json, targets=targets, alone_s=alone_s, swept_s=swept_s)
    return 0


if __name__ == "__main__":
    sys.exit(main())
