import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import federation
import numpy as np
import pytest
from fedbench import idx, report, trial
from fedbench.trial import Trial
from fedbench.workloads import WORKLOADS

from common import BenchmarkError, in_child, process_tree

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

SHRUNK = """
from dataclasses import replace

import federation

federation.WORKLOADS["large"] = replace(federation.WORKLOADS["large"], hidden=32)
federation.PEERS_PYTHON = federation.Path("/no/such/venv/bin/python")
federation.main()
"""


@pytest.fixture
def data(tmp_path):
    part = np.random.default_rng(0).integers(0, 256, (40, 28, 28), np.uint8), np.arange(40, dtype=np.uint8) % 10
    idx.write(tmp_path / "data", train=part, test=part)
    return tmp_path / "data"


def benchmark(*arguments):
    command = [sys.executable, "-c", SHRUNK, "--quick", *map(str, arguments)]
    return subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)


def made_up(workload="small", contender="pb", *, ends_s=(2, 3, 4), accuracy=0.8, peak_bytes=None):
    measured = {"round_ends_s": list(ends_s), "accuracy": accuracy, "loss": 1.0, "peak_bytes": peak_bytes}
    return Trial(workload=workload, contender=contender, **measured)


def test_ours_and_the_plain_loop_learn_the_same_and_another_result_would_fail(tmp_path, data):
    chosen = "--workloads", "large", "--contenders", "pb,plain-1,pfl"
    done = benchmark(*chosen, "--data", data, "--json", tmp_path / "out.json")
    assert (done.returncode, done.stderr) == (0, "")
    assert "pfl is left out" in done.stdout
    plain, ours = (Trial(**fields) for fields in json.loads((tmp_path / "out.json").read_text())["trials"])
    assert (ours.contender, plain.contender) == ("pb", "plain-1")
    assert 0 < ours.round_ends_s[0] < ours.round_ends_s[1] < ours.round_ends_s[-1]
    assert ours.loss == pytest.approx(plain.loss, abs=1e-5)
    for wrong in ours.loss + 0.002, float("nan"):
        with pytest.raises(BenchmarkError, match=r"pb, on the large workload: its loss"):
            trial.check(replace(ours, loss=wrong), WORKLOADS["large"], plain=plain)


def test_an_accuracy_must_be_within_two_points():
    trial.check(made_up(accuracy=0.781), WORKLOADS["small"], plain=made_up())
    with pytest.raises(BenchmarkError, match=r"accuracy is 0\.7790"):
        trial.check(made_up(accuracy=0.779), WORKLOADS["small"], plain=made_up())


def test_a_round_leaves_out_the_start_and_the_evaluation_but_not_a_slow_round():
    assert made_up(ends_s=[10, 11, 12, 16, 100]).round_s == 2


def test_targets_take_times_from_undisturbed_trials_and_need_every_contender_that_they_name():
    trials = [
        made_up(ends_s=[9, 99, 999], peak_bytes=71),
        made_up(),
        made_up(contender="plain-1", ends_s=[2, 4, 6]),
        made_up(contender="pfl", peak_bytes=100),
        made_up(contender="pfl"),
    ]
    verdicts = {target.name: (target.measured, target.met) for target in report.judge(report.summarise(trials))}
    assert verdicts["Small model, speed of a round over the one-thread plain loop's"] == (2, False)
    assert verdicts["Small model, peak memory over pfl's"] == (0.71, False)
    assert verdicts["Small model, time to the end of round 1 over the plain loop's"] == (None, None)


@pytest.mark.parametrize("mapped", [False, True])
def test_shared_memory_counts_once_whether_or_not_it_is_mapped(mapped):
    size = 64 << 20
    hold = f"import mmap, signal; m = mmap.mmap(0, 0); m[:{size * mapped}:4096]; print(flush=True); signal.pause()"

    def measure():
        memory = os.memfd_create("held")
        os.write(memory, bytes(size))
        holders = [subprocess.Popen([sys.executable, "-c", hold], stdin=memory, stdout=subprocess.PIPE) for _ in "ab"]
        try:
            for holder in holders:
                holder.stdout.readline()
            return process_tree.memory_bytes()
        finally:
            process_tree.end_descendants()

    assert size < in_child(measure) < 1.5 * size


@pytest.mark.parametrize("flags", [("--contenders", "nobody"), ("--repeats", "0"), ("--data", "nowhere")])
def test_a_bad_flag_is_refused_before_any_trial(refusal, data, flags):
    assert f"argument {flags[0]}" in refusal(federation.main, "--data", data, *flags)
