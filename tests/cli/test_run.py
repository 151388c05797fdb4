"""pbbackend run and pbbackend demo."""

import contextlib
import importlib.metadata
import json
import os
import pty
import re
import shlex
import signal
import sys

import pytest
import torch
from typer.testing import CliRunner

from pbbackend.cli._parser import app
from support import federation_parts
from support.federation import (
    ALL_FEATURES,
    FINDS_PARTS,
    ON_STUBS,
    PARTS,
    Runs,
    curves,
    is_running,
    line_with,
    logged,
    outcome,
    said,
    write_config,
)
from support.logs import records, until


@pytest.fixture
def pbbackend(box):
    def start(*args, env=None, **options):
        """Only `run` is preloaded, so `demo` covers the start of a run as users have it."""
        options |= {"env": FINDS_PARTS | (env or {}), "preloaded": "torch" if args[0] == "run" else None}
        return box.command(sys.executable, "-m", "pbbackend", *args, **options)

    return start


def test_the_demo_learns_and_logs_true_lines_from_every_process(box, pbbackend):
    (box / "runs" / "demo").mkdir(parents=True)
    program = pbbackend("demo")
    done, out = program.finish(), box / "runs" / "demo-2"
    assert done.stderr == ""
    assert json.loads((out / "summary.json").read_text())["accuracy"] >= 0.9
    lines = done.stdout.splitlines()
    assert all(re.fullmatch(rf"round {n + 1}/30: accuracy [\d.]+, loss [\d.]+", lines[n]) for n in range(30))
    assert lines[30].startswith("Finished 30 rounds")
    assert lines[31] == f"Results are in {out}"
    assert lines[-1] == f"For a page of charts: pbbackend report {out}"

    log = records(out / "log.jsonl")
    assert {record["worker"] for record in log} == {"main", "stub-0", "stub-1"}
    assert all((record["pid"] == program.pid) == (record["worker"] == "main") for record in log)
    for start, source, count in ("trained on", "log.info(TRAINED", 150), ("round ", '"round %d of %d', 30):
        found = [record for record in log if record["message"].startswith(start)]
        assert [record["line"] for record in found] == [line_with(found[0]["file"], source)] * count
        assert {record["fields"]["round"] for record in found} == set(range(1, 31))
    assert all("client" in record["fields"] for record in log if record["worker"] != "main")
    assert {("server", "server/accuracy"), ("client-0", "client/loss")} <= curves(out).keys()


def test_a_terminal_gets_a_bar_with_errors_above_it(box, pbbackend):
    raising = {"model.name": f"{PARTS}:Number", "clients.class": f"{PARTS}:Raiser", "clients.total": 3}
    write_config(box / "run.json", raising)
    ours, theirs = pty.openpty()
    arguments = "run", "run.json", "--out", "out", "--set", "train.rounds=1"
    program = pbbackend(*arguments, stdout=theirs, stderr=theirs, env={"TERM": "xterm", "LC_ALL": "C.UTF-8"})
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while chunk := terminal.read(4096):
            shown += chunk
    assert program.wait() == 0
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    assert re.search(r"round 1/1 ━+ .*accuracy 0\.\d+", text)
    assert text.count("client 1 failed in round 1") == 1
    assert "Finished 1 round in" in text
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l")  # The cursor is back.


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "run.toml"),
        ("train.epoch = 2", "unknown key train.epoch"),
        ("model.args.widt = 3", "model.args is {'widt': 3}, which the model does not take"),
        ('data.source = "absent.npz"', "absent.npz"),
        ('data.source = "own.py:Net"', r"own\.py"),
        ('model.name = "own.py:Net"', r"ZeroDivisionError: division by zero \(.*own\.py:2\)"),
        pytest.param(
            'runtime.device = "cuda"',
            'runtime.device is "cuda", but torch .* finds no GPU: use "cpu" or "auto"',
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_a_run_that_cannot_start_is_one_line_and_no_folder(box, pbbackend, config, message):
    (box / "own.py").write_text("def Net():\n    return 1 / 0\n")
    if config is not None:
        (box / "run.toml").write_text(config)
    done = pbbackend("run", "run.toml", "--out", "new/out").finish(1)
    assert re.fullmatch(f"pbbackend: .*{message}.*\n", done.stderr)
    assert done.stdout == ""
    assert not (box / "new").exists()


def test_a_run_is_never_overwritten(box, pbbackend):
    out = Runs(box.folder)().out

    def contents():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    before = contents()
    done = pbbackend("run", out / "config.json", "--out", out).finish(1)
    assert done.stderr == f"pbbackend: {out} already holds a run: choose another folder, or resume that run\n"
    assert contents() == before


def test_clients_that_raise_in_stubs_are_traced_and_fail_the_command(box, pbbackend):
    raising = {"model.name": f"{PARTS}:Number", "clients.class": f"{PARTS}:Raiser", "clients.total": 3}
    write_config(box / "run.json", raising | ON_STUBS)
    program = pbbackend("run", "run.json", "--out", "out")
    last = program.finish(1).stderr.splitlines()[-1]
    assert last.startswith("pbbackend: round 2 cannot get the 2 reports that clients.min_reports asks for")
    assert last.endswith(f"See {box / 'out' / 'run.log'}")

    (error,) = (record for record in logged(box / "out", "ERROR") if record.get("fields", {}).get("round") == 1)
    assert error["fields"] == {"client": 1, "round": 1}
    assert (error["file"], error["line"]) == (federation_parts.__file__, line_with(error["file"], "the effect"))
    assert re.search(r"KeyError: 'cause'.*direct cause.*ValueError: the effect", error["exception"], re.DOTALL)
    before = next(record for record in logged(box / "out", "INFO") if record.get("fields") == error["fields"])
    assert (error["worker"], error["pid"]) == (before["worker"], before["pid"])
    assert error["time"] >= before["time"]


@pytest.mark.parametrize(("number", "strategy"), [(signal.SIGINT, "scaffold"), (signal.SIGTERM, "fedbuff")])
def test_a_signal_mid_round_ends_everything_and_the_run_resumes(box, pbbackend, number, strategy):
    faults, out = box / "faults", box / "my run"
    faults.mkdir()
    for action in "hang", "die":
        (faults / action).touch()
    write_config(box / "run.json", ALL_FEATURES[strategy] | ON_STUBS)
    program = pbbackend("run", "run.json", "--out", out, env={"FAULTS_FOLDER": str(faults)})
    until(lambda: list(faults.glob("hanging-*")) and list(out.glob("checkpoints/round-000002.*")))
    os.killpg(program.pid, number)
    done = program.finish(128 + number)

    assert "Traceback" not in done.stderr
    assert "hanging" in said(out, "INFO")
    assert any(text.endswith("was asked to stop") for text in said(out, "INFO"))
    assert not any(is_running(record["pid"]) for record in records(out / "log.jsonl"))
    advice = shlex.split(done.stdout.splitlines()[-1].removeprefix("To carry on: pbbackend"))
    assert advice == ["run", str(out / "config.json"), "--out", str(out), "--resume"]

    run, saved = Runs(box.folder), max(int(path.stem[-6:]) for path in out.glob("checkpoints/round-*"))
    if number == signal.SIGINT:
        pbbackend(*advice, "--set", "runtime.executor=inline").finish()
    else:
        run(ALL_FEATURES[strategy], out=out, resume=True)
    assert f"resuming after round {saved}" in said(out, "INFO")
    assert outcome(out) == outcome(run(ALL_FEATURES[strategy]).out)


def test_the_keys_of_an_flsim_config_that_have_no_effect_are_in_the_log_and_once_on_the_terminal(box, pbbackend):
    theirs = {"clients": {"total": 4}, "federated_learning": {"rounds": 1}, "server": "basic", "colour": "red"}
    (box / "flsim.json").write_text(json.dumps(theirs))
    overrides = "--set", "data.source=digits", "--set", "model.name=2nn", "--set", "runtime.executor=inline"
    done = pbbackend("run", "flsim.json", "--out", "out", *overrides).finish()
    assert done.stderr.count("ignoring colour") == (box / "out" / "run.log").read_text().count("ignoring colour") == 1


@pytest.mark.parametrize(
    ("command", "argument"),
    [("run", "CONFIG"), ("report", "DIR..."), ("logs", "DIR"), ("replay", "DIR"), ("serve", "MODEL_REPOSITORY")],
)
def test_help_names_arguments_as_the_manual_does(command, argument):
    shown = CliRunner().invoke(app(), [command, "--help"], prog_name="pbbackend").output
    assert shown.startswith(f"Usage: pbbackend {command} [OPTIONS] {argument}\n")
    assert re.search(rf"Arguments:\n  {argument.rstrip('.')}  A ", shown)
    assert not re.search(r"<\w|\{|\\", shown)


def test_output_that_nobody_reads_ends_a_command_quietly(pbbackend):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "wb") as unread:
        assert pbbackend("--version", stdout=unread).finish(128 + signal.SIGPIPE).stderr == ""


def test_the_version_can_be_asked_for(pbbackend):
    assert pbbackend("--version").finish().stdout == f"pbbackend {importlib.metadata.version('pbbackend')}\n"


def test_a_usage_error_does_not_show_a_password():
    shown = CliRunner().invoke(app(), ["replay", "run", "http://me:plum@tracker.invalid"]).output
    assert "unexpected extra argument" in shown
    assert "http://me:***@tracker.invalid" in shown
