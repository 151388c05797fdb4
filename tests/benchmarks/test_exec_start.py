import json
import sys

import exec_start


def test_each_program_is_timed_in_both_environments(box):
    done = box.command(sys.executable, exec_start.__file__, "--trials=1", "--json=out.json").finish()
    saved = json.loads((box / "out.json").read_text())
    assert [each["bound"] for each in saved["targets"]] == [30] * 2 * len(exec_start.PROGRAMS)
    assert "Every line was in the log" in done.stdout
