import json
import sys

import against


def test_each_side_runs_under_its_own_interpreter(box):
    other = box / "other-python"
    other.write_text(f'#!/bin/sh\necho "$1" >> "{box / "ran"}"\nexec "{sys.executable}" "$@"\n')
    other.chmod(0o755)
    tiny = "--benchmarks=log", "--repeats=1", "--seconds=0.005", "--json=out.json"
    done = box.command(sys.executable, against.__file__, other, *tiny).finish()
    rows = json.loads((box / "out.json").read_text())["log"]
    assert [(len(sides["other"]), len(sides["this"])) for sides in rows.values()] == [(1, 1)] * 9
    assert (box / "ran").read_text().count("log_throughput.py") == 1
    assert "this over other" in done.stdout


def test_an_interpreter_that_does_not_exist_is_refused(refusal):
    assert "nowhere/python is not a file" in refusal(against.main, "nowhere/python")
