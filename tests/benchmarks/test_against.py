import json
import sys
from pathlib import Path

import against

WITHOUT_INSTALL = """
from logbench.ours import Installed

Installed.is_installed = classmethod(lambda cls: False)
"""


def test_each_side_runs_under_its_own_interpreter_with_the_rows_that_it_has(box):
    (box / "sitecustomize.py").write_text(WITHOUT_INSTALL)
    path = f"{box / '.'}:{Path(against.__file__).parent}"
    other = box / "other-python"
    other.write_text(f'#!/bin/sh\necho "$1" >> "{box / "ran"}"\nPYTHONPATH="{path}" exec "{sys.executable}" "$@"\n')
    other.chmod(0o755)
    tiny = "--benchmarks=log", "--repeats=1", "--seconds=0.005", "--json=out.json"
    done = box.command(sys.executable, against.__file__, other, *tiny).finish()
    rows = json.loads((box / "out.json").read_text())["log"]
    assert sorted((len(sides["other"]), len(sides["this"])) for sides in rows.values()) == [(0, 1)] * 9 + [(1, 1)] * 9
    assert done.stdout.count("absent") == 9
    assert (box / "ran").read_text().count("log_throughput.py") == 1
    assert "this over other" in done.stdout


def test_an_interpreter_that_does_not_exist_is_refused(refusal):
    assert "nowhere/python is not a file" in refusal(against.main, "nowhere/python")
