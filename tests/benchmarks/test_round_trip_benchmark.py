import json
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_round_trip_benchmark_runs_every_contender_and_judges_every_target(box):
    tiny = ["--quick", "--seconds", "0.001", "--kills", "1", "--json", "out.json"]
    done = box.command(sys.executable, ROOT / "benchmarks/ipc_round_trip.py", *tiny).finish()
    saved = json.loads((box / "out.json").read_text())
    assert done.stderr == ""
    assert [times["empty"] > 0 for times in saved["round_trip_s"].values()] == [True] * 7
    assert [target["name"] in done.stdout for target in saved["targets"]] == [True] * 4
