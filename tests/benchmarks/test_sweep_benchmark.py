import json
import os
import sys

import sweep


def test_a_run_is_timed_alone_and_in_a_sweep(box):
    flags = "--rates=0.1", "--seeds=1", "--rounds=1", "--trials=1", "--json=out.json"
    on_one_cpu = "taskset", "-c", min(os.sched_getaffinity(0))  # Or the sweep's only run would start stubs.
    done = box.command(*on_one_cpu, sys.executable, sweep.__file__, *flags).finish()
    (target,) = json.loads((box / "out.json").read_text())["targets"]
    assert (target["bound"], target["met"]) == (0.5, None)
    assert "had the weights that it had alone" in done.stdout
