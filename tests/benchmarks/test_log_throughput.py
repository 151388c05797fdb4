import json
import subprocess
import sys
from pathlib import Path

import log_throughput
import pytest

from logbench import targets
from logbench.messages import MESSAGES
from logbench.plan import CONTENDERS, Rate, Results

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
INSTALLED = [key for key, kind in CONTENDERS.items() if kind.is_installed()]
TINY = ["--quick", "--seconds", "0.005", "--trickle-records", "3", "--memory-records", "20000"]


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=BENCHMARKS, capture_output=True, text=True)


def benchmark(tmp_path, *arguments):
    (tmp_path / "logs").mkdir()
    done = python("log_throughput.py", *TINY, "--dir", tmp_path / "logs", "--json", tmp_path / "out.json", *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    assert not any((tmp_path / "logs").iterdir())
    return done.stdout, json.loads((tmp_path / "out.json").read_text())


def test_every_contender_writes_every_message(tmp_path):
    _, saved = benchmark(tmp_path, "--sections", "throughput", "--writers", "2", "--messages", ",".join(MESSAGES))
    cells = {(rate["contender"], rate["message"]) for rate in saved["throughput"]}
    assert cells == {(contender, message) for contender in INSTALLED for message in MESSAGES}


def test_a_whole_run_measures_every_target(tmp_path):
    output, saved = benchmark(tmp_path, "--contenders", "pb-text,pb-json,pb-handler,queue")
    assert [target["measured"] is not None and target["name"] in output for target in saved["targets"]] == [True] * 15
    assert "times QueueHandler's" in output


def test_cost_and_delay_cover_every_contender(tmp_path):
    _, saved = benchmark(tmp_path, "--sections", "cost,delay")
    assert [row["contender"] for row in saved["cost"]] == [row["contender"] for row in saved["delay"]] == INSTALLED


def test_repeats_give_a_median_and_a_chart(tmp_path):
    chart = tmp_path / "chart.svg"
    cell = "--sections", "throughput", "--contenders", "write", "--writers", "1"
    _, saved = benchmark(tmp_path, *cell, "--repeats", "3", "--chart", chart)
    [rate] = saved["throughput"]
    assert rate["lines_per_s"] == sorted(rate["trials"])[1]
    assert "baseline" in chart.read_text()


LOSSY = """
import log_throughput
from logbench import peers

prepare = peers.BareWrite.prepare
peers.BareWrite.prepare = lambda self, log, values: prepare(self, log, list(values)[1:])
log_throughput.main()
"""


def test_a_contender_that_loses_lines_gets_no_time():
    done = python("-c", LOSSY, *TINY, "--contenders", "write")
    assert done.returncode == 1
    assert "expected step 10000000 of w000" in done.stderr
    assert "Lines a second" not in done.stdout


@pytest.mark.parametrize("flags", [("--contenders", "nobody"), ("--writers", "0"), ("--chart", "chart.txt")])
def test_a_bad_flag_is_refused_before_any_trial(refusal, flags):
    assert flags[0] in refusal(log_throughput.main, *flags)


def verdicts(**rates):
    results = Results([Rate(key.replace("_", "-"), "args", 4, rate, [rate]) for key, rate in rates.items()])
    return {target.name: target.met for target in targets.judge(results)}


def test_the_baseline_is_not_a_peer():
    met = verdicts(pb_text=1500, pb_json=749, queue=10, loguru=5, append=50, picologging=90, zmq=100, write=1000)
    assert met["Text over the fastest peer (zmq), 4 writers"] is True
    assert met["Text over QueueHandler, 4 writers"] is True
    assert met["JSON over text, 4 writers"] is False


def test_the_fastest_peer_is_not_judged_with_peers_left_out():
    assert verdicts(pb_text=1500, queue=10)["Text over the fastest peer (queue), 4 writers"] is None
