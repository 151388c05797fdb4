import json
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

WITH_NO_GROWTH_ALLOWED = """
sys.path.insert(0, sys.argv.pop(1))
import scaling

scaling.MOST_GROWTH = 0
sys.exit(scaling.main())
"""


def test_a_row_is_measured_and_growth_past_the_limit_fails_the_run(box):
    flags = "--rows=rotations", "--size=10", "--json=out.json"
    done = box.start(WITH_NO_GROWTH_ALLOWED, BENCHMARKS, *flags).finish(1)
    (target,) = json.loads((box / "out.json").read_text())["targets"]
    assert target["measured"] > 0
    assert "NOT MET" in done.stdout
    assert done.stderr == ""
