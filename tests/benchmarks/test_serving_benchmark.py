import json
import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("wrk") and not os.environ.get("CI"), reason="needs wrk")
def test_the_serving_benchmark_runs_each_kind_of_load_and_kills_a_stub(box):
    tiny = ["--quick", "--loads", "large,stream", "--kills", "1", "--json", "out.json"]
    done = box.command(sys.executable, ROOT / "benchmarks/serving.py", *tiny).finish()
    saved = json.loads((box / "out.json").read_text())
    assert done.stderr == ""
    assert [row["pbbackend"]["per_second"] > 0 for row in saved["results"].values()] == [True] * 2
    assert (saved["kills"]["kills"], [target["met"] for target in saved["targets"]]) == (1, [True])
