import json
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_writer_and_both_kinds_of_round_are_timed(box):
    tiny = "--calls=50", "--repeats=1", "--rounds=6", "--set=data.source=digits", "--set=runtime.executor=inline"
    box.command(sys.executable, ROOT / "benchmarks/tracking.py", *tiny, "--json=out.json", preloaded="torch").finish()
    saved = json.loads((box / "out.json").read_text())
    assert list(saved["call_s"]) == ["pb", "pb-receiver", "torch", "torch-queue"]
    assert list(saved["round_s"]) == ["plain", "tracked"]
    assert min(*saved["call_s"].values(), *saved["round_s"].values()) > 0
