import json
from pathlib import Path

import reaction_times

PAST_ITS_LIMIT = """
import dataclasses
sys.path.insert(0, sys.argv.pop(1))
import reaction_times

reaction_times.ROWS["point"] = dataclasses.replace(reaction_times.ROWS["point"], limit=0)
sys.exit(reaction_times.main())
"""


def test_rows_are_measured_and_one_past_its_limit_fails_the_run(box):
    rows = ["killed-host", "dead-hub-full", "point", "large-config"]
    program = box.start(
        PAST_ITS_LIMIT, Path(reaction_times.__file__).parent, "--rows", ",".join(rows), "--json=out.json"
    )
    done = program.finish(1)
    targets = json.loads((box / "out.json").read_text())["targets"]
    assert [each["name"] for each in targets] == [reaction_times.ROWS[key].label for key in rows]
    assert min(each["measured"] for each in targets) > 0
    assert targets[2]["met"] is False
    assert "NOT MET" in done.stdout
    assert done.stderr == ""
