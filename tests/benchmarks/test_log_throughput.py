import json
import logging
import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import log_throughput
import pytest

from logbench import own_message, targets
from logbench.messages import MESSAGES
from logbench.plan import CONTENDERS, Rate, Results

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
INSTALLED = [key for key, kind in CONTENDERS.items() if kind.is_installed()]
MANY_WRITERS = "pb.get_logger: 64 writers over 4"
WITHOUT_FIELDS = "picologging", "zmq", "spdlog", "bqlog"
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
    unable = {(key, "extra") for key in WITHOUT_FIELDS} | {("bqlog", "bound")}
    assert cells == {(contender, message) for contender in INSTALLED for message in MESSAGES} - unable
    # The others write whole lines, so any damage would be a fault in how they are set up.
    assert {rate["contender"] for rate in saved["throughput"] if rate["damaged_share"]} <= {"spdlog", "logxide"}


def test_four_writers_measure_every_target_but_that_for_many(tmp_path):
    contenders = "pb-install,pb-format,pb-text,pb-json,pb-handler,queue,picologging"
    output, saved = benchmark(
        tmp_path, "--contenders", contenders, "--messages", "args,extra,fstring", "--writers", "4"
    )
    missed = [each["name"] for each in saved["targets"] if each["measured"] is None or each["name"] not in output]
    assert missed == [*([] if "picologging" in INSTALLED else ["Plain logging over picologging"]), MANY_WRITERS]
    assert len(saved["targets"]) == 21
    assert output.index("Plain logging after pb.install(), 4 writers") < output.index("pb.get_logger, 4 writers")
    assert "times QueueHandler's" in output


def test_by_default_only_the_main_message_gets_many_writers(tmp_path):
    output, saved = benchmark(tmp_path, "--sections", "throughput", "--contenders", "pb-text", "--messages", "4kb,args")
    cells = {(rate["message"], rate["writers"]) for rate in saved["throughput"]}
    assert cells == {("args", 1), ("args", 4), ("args", 64), ("4kb", 4)}
    assert MANY_WRITERS in output


def test_cost_and_delay_cover_every_contender(tmp_path):
    _, saved = benchmark(tmp_path, "--sections", "cost,delay")
    assert [row["contender"] for row in saved["cost"]] == [row["contender"] for row in saved["delay"]] == INSTALLED
    assert not any(row["damaged_share"] for row in saved["cost"] + saved["delay"])


def test_repeats_give_a_median_and_a_chart(tmp_path):
    chart = tmp_path / "chart.svg"
    cell = "--sections", "throughput", "--contenders", "append", "--writers", "4"
    _, saved = benchmark(tmp_path, *cell, "--repeats", "3", "--chart", chart)
    [rate] = saved["throughput"]
    assert rate["lines_per_s"] == sorted(rate["trials"])[1]
    assert "stdlib, appending" in chart.read_text()


LOSSY = """
import log_throughput
from logbench import peers

for kind in peers.BareWrite, peers.Append:
    kind.prepare = lambda self, log, values, prepare=kind.prepare: prepare(self, log, list(values)[1:])
log_throughput.main()
"""


def test_a_contender_that_loses_lines_gets_no_time():
    done = python("-c", LOSSY, *TINY, "--contenders", "write")
    assert done.returncode == 1
    assert "expected step 10000000 of w000" in done.stderr
    assert "Lines a second" not in done.stdout


def test_a_peer_that_loses_lines_keeps_a_figure_that_says_so():
    done = python("-c", LOSSY, *TINY, "--contenders", "append", "--sections", "throughput", "--writers", "1")
    assert done.returncode == 0
    assert re.search(r"stdlib, appending +\| +[\d,]+ \([\d.]+% damaged\)", done.stdout)


def test_a_users_own_message_is_written_and_checked(tmp_path):
    fields = {"region": "eu west", "http.status": 200, "tags": ["é", None], "ok": True, "share": 0.5}
    own = "--message", "{user} %s paid %.2f, 100%% 'w001' \\", "--args", '["añn", 3.5]', "--fields", json.dumps(fields)
    output, saved = benchmark(tmp_path, *own, "--sections", "throughput", "--writers", "1")
    assert {(rate["contender"], rate["message"]) for rate in saved["throughput"]} == {
        (key, "own") for key in INSTALLED if key not in WITHOUT_FIELDS
    }
    assert {rate["contender"] for rate in saved["throughput"] if rate["damaged_share"]} <= {"logxide"}
    assert "left out for your message: zmq, because it takes no fields" in output


@pytest.mark.parametrize(
    ("template", "arguments", "text"),
    [
        ("user %s paid %.2f", ["ann", 3.5], "user ann paid 3.50"),
        ("{%s} %5d %s %d%%", [None, 7, [1], 2.5], "{None}     7 [1] 2%"),
        ("%(user)s left", [{"user": "ann"}], "ann left"),
        ("%s", [{}], "{}"),
        ("100%s {}", [], "100%s {}"),
    ],
)
def test_every_style_of_call_makes_the_text_that_logging_does(template, arguments, text):
    message = own_message.from_options(Namespace(message=template, args=arguments, fields=None))
    made = [message.content((0,))[0]]
    for style, info in {
        "percent": lambda given, *args: logging.LogRecord("", 0, "", 0, given, args, None).getMessage(),
        "braces": str.format,
        "text": lambda given: given,
    }.items():
        log = Namespace(info=lambda *given, info=info: made.append(info(*given)))
        message.compile(message.call(style))(log, message.values(0, 1))
    assert made == [text] * 4


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--message", "%s and %s", "--args", '["ann"]'], "does not fit --args ['ann']: not enough arguments"),
        (["--message", "%d", "--args", '["ann"]'], "a real number is required"),
        (["--message", "%(user)s", "--args", '[{"name": 1}]'], "the key 'user' is missing"),
        (["--message", "user {}", "--args", '["ann"]'], "%s and not {}"),
        (["--message", "user %s"], "has %s, but there are no --args"),
        (["--message", "%s", "--args", "[ann]"], "received '[ann]', which is not JSON"),
        (["--message", "%s", "--args", "[\u201cann\u201d]"], "straight double quotes"),
        (["--message", "%s", "--args", '"ann"'], "needs a JSON list"),
        (["--message", "hi", "--fields", "{region:", "eu}"], "single quotes around the whole"),
        (["--message", "user", "left"], "left. A --message or JSON with spaces needs quotes"),
        (["--message", "hi", "--fields", '{"a": 1, "a": 2}'], "'a' is given twice"),
        (["--message", "hi", "--fields", '{"name": 1}'], "'name', which logging keeps for itself"),
        (["--message", "hi", "--fields", '{"a b": 1}'], "--fields has 'a b'"),
        (["--message", "hi", "--fields", '{"a": [NaN]}'], "'a' of --fields holds nan"),
        (["--message", "%s", "--args", '["a\\nb"]'], "the control character '\\n'"),
        (["--message", "caf\udce9"], "not valid Unicode"),
        (["--message", ""], "--message is empty"),
        (["--args", "[1]"], "need a --message"),
    ],
)
def test_a_message_that_cannot_be_logged_is_refused_with_the_reason(refusal, flags, reason):
    assert reason in refusal(log_throughput.main, *flags)


@pytest.mark.parametrize("flags", [("--contenders", "nobody"), ("--writers", "0"), ("--chart", "chart.txt")])
def test_a_bad_flag_is_refused_before_any_trial(refusal, flags):
    assert flags[0] in refusal(log_throughput.main, *flags)


def verdicts(**rates):
    results = Results([Rate(key.replace("_", "-"), "args", 4, rate, [rate]) for key, rate in rates.items()])
    return {target.name: target.met for target in targets.judge(results)}


def test_the_baseline_is_not_a_peer():
    peers = {key: 5 for key, kind in CONTENDERS.items() if kind.role == "peer"} | {"queue": 10, "spdlog": 799}
    met = verdicts(pb_install=800, pb_format=559, pb_text=2499, write=1000, **peers)
    assert met["Plain logging over the fastest peer (spdlog)"] is True
    assert met["Plain logging over QueueHandler"] is True
    assert met["Plain logging: format= over the text style"] is False
    assert met["pb.get_logger over QueueHandler"] is False


def test_the_fastest_peer_is_not_judged_with_peers_left_out():
    assert verdicts(pb_install=1500, queue=10)["Plain logging over the fastest peer (queue)"] is None
