import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_benchmark_runs(box):
    tiny = "--calls=50", "--repeats=1", "--rounds=8", "--set=data.source=digits", "--set=runtime.executor=inline"
    assert "torch SummaryWriter" in box.command(sys.executable, ROOT / "benchmarks/tracking.py", *tiny).finish().stdout
