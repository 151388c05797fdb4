"""Every block of code in the manual, and every released one that it dropped, is run here or is in NOT_RUN.

A block is named "page: words", by words that no other block of its page has. Most examples that train do so in this
process, with clients inline: that gives the same bits as stubs, and torch is imported once.
"""

import ast
import asyncio
import contextlib
import gc
import json
import os
import re
import shutil
import sys
import threading
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import pbbackend as pb
from pbbackend import cli
from pbbackend.config import Config
from pbbackend.data import load
from pbbackend.testing import Collector
from pbbackend.tracking import read_metrics
from support import manual
from support.logs import until

NOT_RUN = {
    "README: make demo": "installs, and runs this suite",
    "benchmarks: --message": "needs .venv-bench; tests/benchmarks runs these flags",
    "development: make test PYTHON": "installs, and needs another Python",
    "exec: torchrun": "tests/exec runs torchrun under exec",
    "flower: [flower]": "needs a Flower project; tests/federation/test_flower.py runs these keys",
    "ray: ray start --head": "needs a cluster",
    "report: for name in": "needs Fashion-MNIST",
    "sweeps: --vary": "tests/cli/test_sweep.py runs the command, and tests/report draws a sweep",
    "serving: uvicorn --app-dir": "installs; tests/serving runs this example under uvicorn",
    "embedding: logconfig_dict": "tests/serving runs the example that it is a part of",
    "logging: class: pbbackend.Handler": "tests/log/test_dict_config.py runs it",
    "testing: pb.StubPool": "tests/testing runs it under pytest",
    "testing: through_ring": "tests/testing runs it under pytest",
    "testing: kill_writer": "tests/testing runs it under pytest",
    "dropped: '.[ray]'": "installs, and starts Ray, as tests/ray does",
    "dropped: gunicorn app:app": "tests/serving runs this example under gunicorn",
    "dropped: '.[serve]'": "installs, and serves until it is stopped, as tests/serving does",
    "dropped: pbbackend serve runs/first": "serves until it is stopped, as tests/serving does",
}
OUTPUT_LANGUAGES = {"", "text", "console"}

_run_by_a_test = []


def runs(*examples):
    """Runs the test for each example, which is a block's name or a list of them. The fixture `code` has their text."""
    groups = [[example] if isinstance(example, str) else example for example in examples]
    _run_by_a_test.extend(name for group in groups for name in group)
    return pytest.mark.parametrize("code", groups, indirect=True, ids=[group[0] for group in groups])


@pytest.fixture
def code(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [manual.find(name).text for name in request.param]


@pytest.fixture
def overrides(monkeypatch):
    """The overrides that every `Federation` of this process gets. A test may add to them."""
    from pbbackend.federation import Federation

    overrides = ["runtime.executor=inline"]
    init = Federation.__init__

    def init_with_overrides(self, config, **options):
        init(self, Config.from_dict(config.to_dict(), overrides), **options)

    monkeypatch.setattr(Federation, "__init__", init_with_overrides)
    return overrides


@pytest.fixture
def shell(code, overrides, monkeypatch, capfd):
    """Runs the pbbackend commands of a script in this process. Returns what they printed."""
    Path("examples").symlink_to(manual.ROOT / "examples")
    Path("run.toml").write_text(manual.find("config: seed = 7").text)

    def run(script):
        capfd.readouterr()
        for words in manual.commands(script):
            assert words[0] == "pbbackend"
            monkeypatch.setattr(sys, "argv", words)
            with pytest.raises(SystemExit) as ended:
                cli.main()
            assert ended.value.code == 0
        return capfd.readouterr().out

    thresholds = gc.get_threshold()  # `pbbackend run` changes them.
    yield run
    gc.set_threshold(*thresholds)


def execute(*sources, **given):
    """Runs the sources in this process as one script, and returns its variables."""
    names = {"__name__": "__main__", **given}
    for source in sources:
        if waiting := eval(compile(source, "example.py", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
            asyncio.run(waiting)
    return names


def as_a_script(box, source, **options):
    (box / "app.py").write_text(source)
    return box.command(sys.executable, "app.py", **options).finish()


def finished_runs():
    return sorted(path.parent.name for path in Path().glob("runs/*/summary.json"))


def summary(run):
    return json.loads(Path("runs", run, "summary.json").read_text())


def test_every_block_is_run_or_has_a_reason_why_not():
    known = [manual.find(name) for name in [*_run_by_a_test, *NOT_RUN]]
    examples = [block for block in manual.blocks(*manual.FILES) if block.language not in OUTPUT_LANGUAGES]
    assert [str(block) for block in examples if block not in known] == []
    assert len(set(known)) == len(known)


@runs(["tutorial: SIGKILL", "tutorial: Z INFO"])
def test_the_record_of_a_killed_worker_is_shown(code, box):
    source, shown = code
    (box / "crash.py").write_text(source)
    done = box.command(sys.executable, "crash.py").finish()
    assert done.stderr.partition(" ")[2] == shown.partition(" ")[2]


@runs(["tutorial: pbbackend report", "tutorial: --resume"])
def test_two_runs_on_a_table_are_compared_and_one_is_extended(code, shell):
    compare, extend = code
    shell(compare)
    assert finished_runs() == ["a", "b"]
    assert "fedadam" in Path("report.html").read_text()
    assert summary("a")["rounds"] == 30
    assert "round=40]" in shell(extend).splitlines()[-1]
    shell("pbbackend run examples/pumps.toml --out runs/unbroken --set train.rounds=40")
    assert summary("a")["weights_sha256"] == summary("unbroken")["weights_sha256"]


@runs("tutorial: lambda")
def test_a_model_from_a_lambda_learns_on_real_stubs(code):
    Path("examples").symlink_to(manual.ROOT / "examples")
    result = execute(*code)["result"]
    assert result.load_weights()["weight"].shape == (3, 3)
    assert result.accuracy > 0.8


@runs("logging: pb.FileSink")
def test_a_record_reaches_the_file_and_the_console(code, capfd):
    execute(*code)
    assert capfd.readouterr().err == Path("run.log").read_text()
    assert Path("run.log").read_text().endswith(" step 1 loss 0.2500\n")


@runs("standard-logging: pb.install()")
def test_a_standard_logger_reaches_the_file(code, box):
    assert as_a_script(box, *code).stderr == ""
    assert (box / "run.log").read_text().endswith(" app.py:6 [user=ann] step 1\n")


@runs("log-formats: pb.LogHub")
def test_a_record_is_written_in_a_format_and_in_a_style(code):
    execute(*code)
    assert re.fullmatch(r"[\d-]{10} [\d:]{8},\d{3} INFO     app ready\n", Path("app.log").read_text())
    resource = json.loads(Path("otel.jsonl").read_text())["resourceLogs"][0]["resource"]
    assert {"key": "service.version", "value": {"stringValue": "1.4"}} in resource["attributes"]


@runs("README: pb.LogHub")
def test_workers_log_into_one_file_and_the_console(code, box):
    done = as_a_script(box, *code)
    lines = r"(\S+ INFO \S+ app\.py:8 \[client=\d\] step 1 loss 0\.2500\n){4}"
    assert re.fullmatch(lines, done.stdout + done.stderr)
    assert re.fullmatch(lines, (box / "run.log").read_text())


@runs("README: Federation(")
def test_the_first_federation_learns(code, overrides, capsys):
    execute(*code)
    assert re.fullmatch(r"0\.[89]\d* [0-9a-f]{64}\n", capsys.readouterr().out)


@runs("federation: class Tiring")
def test_a_script_trains_its_own_model_and_client_on_real_stubs(code, box):
    from safetensors.torch import load_file

    done = as_a_script(box, *code, preloaded="torch")
    assert done.stdout + done.stderr == ""
    assert load_file("runs/own/model.safetensors")["1.weight"].shape == (10, 64)


@runs("README: pb.StubPool")
def test_the_first_pool_answers(code, box):
    done = as_a_script(box, *code)
    assert re.fullmatch(r"\d[\d.e-]+\n", done.stdout + done.stderr)


@runs(["logging: hub.set_level", "logging: pb.context", "standard-logging: pb.Handler()", "logging: pb.attach"])
def test_levels_fields_the_handler_and_attaching_shape_the_log(code, box):
    levels, fields, handler, attach = code
    guest = f"import sys, pbbackend as pb\nname = sys.argv[1]\n{attach}pb.get_logger('app').info('joined')"
    steps = [
        "import subprocess\nsinks = [pb.JsonSink('log.jsonl')]",
        levels,
        "log.debug('shown')\npb.get_logger('urllib3').info('hidden')",
        fields,
        handler,
        "logging.warning('through logging')\ndel os.environ['PBBACKEND_HUB']",
        f"subprocess.run([sys.executable, '-c', {guest!r}, hub.name], check=True)",
        "hub.close()",
    ]
    box.run("\n".join(steps))
    records = [json.loads(line) for line in (box / "log.jsonl").read_text().splitlines()]
    assert [(record["worker"], record["message"], record.get("fields")) for record in records] == [
        ("main", "shown", None),
        ("main", "slow link", {"round": 7, "client": 3, "delay_s": 1.5}),
        ("main", "through logging", None),
        ("loader", "joined", None),
    ]


@runs("ipc: Ring(capacity_bytes", "ipc: Condition()", "ipc: Arena()")
def test_a_primitive_prints_what_the_page_says(code, box):
    said = re.match(r"```\n\nIt prints (.*?)\.\s", manual.read("ipc").partition(*code)[2])
    done = as_a_script(box, *code)
    assert (done.stdout.splitlines(), done.stderr) == (manual.spans(said[1]), "")


@runs(
    ["embedding: class Scaler", "embedding: pool.submit(", "embedding: pool.acall("],
    ["streams: class Model", "streams: pool.stream(", "streams: call_batched(", "streams: class Cache"],
)
def test_hosts_print_what_their_comments_say(code, box):
    worker, *hosts = code
    (box / "worker.py").write_text(worker)
    for host in hosts:
        assert as_a_script(box, host).stdout.splitlines() == re.findall(r"print\(.*\)  # (.*)", host)


@runs(["tracking: TBWriter().add_scalar", "tracking: SummaryRecord(", "tracking: pd.read_json"])
def test_a_tracked_point_is_read_back(code, capfd):
    names = execute(*code)
    assert tuple(capfd.readouterr()) == ("[('loss', 12, 0.4)]\n", "")
    assert list(names["counted"].value) == list(names["everything"].value) == [0.4]


@runs('tracking: {"format":1')
def test_the_sample_line_is_a_point_once_its_task_is_settled(code):
    line = json.loads(*code)
    settle = {key: line[key] for key in ("format", "time", "worker", "task", "attempt")} | {"type": "settle"}
    Path("metrics.jsonl").write_text(*code)
    assert list(read_metrics("metrics.jsonl")) == []
    Path("metrics.jsonl").write_text(f"{code[0]}{json.dumps(settle)}\n")
    assert [(point.site, point.value, point.step) for point in read_metrics("metrics.jsonl")] == [("client-3", 0.4, 12)]


@runs(["config: seed = 7", "config: Config.load("])
def test_a_config_loads_with_an_override(code):
    toml, source = code
    Path("run.toml").write_text(toml)
    config = execute(source)["config"]
    assert (config.seed, config.train.lr) == (7, 0.2)


@runs(
    "callbacks: [train]",
    "strategies: [strategy]",
    "exchange: [model]",
    "exchange: [compression]",
    "validation: [data]",
    "privacy: clip",
)
def test_a_part_of_a_config_loads(code):
    assert Config.from_dict(tomllib.loads(*code)) != Config()


@runs("flower: class MeanFinder")
def test_a_flower_client_finds_the_mean(code, overrides, monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.setenv("FLWR_DISABLE_UPDATE_CHECK", "1")
    if "CI" not in os.environ:
        pytest.importorskip("flwr")
    assert execute(*code)["result"].load_weights()["0"].item() == pytest.approx(5, abs=0.2)


@runs("tables: [data]")
def test_the_csv_config_is_that_of_the_example(code):
    assert code[0] in (manual.ROOT / "examples/pumps.toml").read_text()
    assert Config.load(manual.ROOT / "examples/pumps.toml").data.label == "condition"


@runs(['data: load("digits")', "data: def make()"])
def test_data_loads(code):
    names = execute(*code)
    assert names["images"].max() == 1
    assert load(names["make"]).train_x.shape == (800, 20)


@runs("data: target_tokens")
def test_reddit_s_words_are_numbered_by_the_training_part(code):
    for part, word in ("train", "b"), ("test", "new"):
        user = {"x": [[["a", "a"], [word, "<PAD>"]]], "y": [{"target_tokens": [["a", word], ["a", "<PAD>"]]}]}
        Path("reddit/data", part).mkdir(parents=True)
        Path("reddit/data", part, "a.json").write_text(json.dumps({"user_data": {"7": user, "8": user}}))
    Path("own.py").write_text(*code)
    data = load("own.py:make")
    assert (data.train_x[:2].tolist(), data.train_y[:2].tolist()) == ([[2, 2], [3, 0]], [[2, 3], [2, -100]])
    assert (data.test_x[1].tolist(), data.owners.tolist()) == ([1, 0], [0, 0, 1, 1])


@runs("dropped: Federation(", "strategies: class Median", "callbacks: class Best", "scores: metrics=")
def test_a_federation_finishes(code, overrides):
    execute(*code)
    assert finished_runs() == sorted(re.findall(r'out="runs/(\w+)"', *code)) != []


@runs(
    "experiments: label_shards.toml",
    "experiments: client_drift.toml",
    "experiments: slow_links.toml",
    "experiments: poisoning.toml",
    "federation: --resume",
)
def test_commands_finish_their_runs(code, shell, overrides):
    overrides.append("train.rounds=2")
    shell(*code)
    asked = re.findall(r"(?:--out runs/|pbbackend (?=demo))(\w+)", *code)
    assert finished_runs() == sorted(set(asked)) != []


@runs(["report: compare.html", "troubleshooting: pbbackend logs", "run-folder: labels.safetensors"])
def test_a_run_folder_gives_a_report_a_log_and_a_label_mix(code, shell, overrides):
    overrides.append("train.rounds=2")
    report, logs, labels = code
    shell("pbbackend run run.toml --out runs/a\npbbackend run run.toml --out runs/b")
    shell(report)
    assert {str(path) for path in Path().rglob("*.html")} == {"runs/a/report.html", "compare.html"}
    assert shell(logs) == ""  # The run has no warnings.
    assert execute(labels)["table"].samples.sum() == len(load("digits").train_y)


@runs(["validation: pbbackend evaluate", "validation: Result.open"])
def test_a_saved_run_is_scored_and_opened(code, shell):
    commands, source = code
    Path("new.npz").symlink_to(manual.ROOT / "pbbackend/data/digits.npz")
    shell("pbbackend run run.toml --out runs/a --set train.rounds=2")
    assert json.loads(shell(commands).splitlines()[-1]).keys() == {"accuracy", "loss"}
    names = execute(source)
    assert names["losses"][-1] == names["scores"]["loss"] == summary("a")["loss"]


@runs(["serving: LiveModel()", "serving: class Predictor"])
def test_a_model_answers_while_it_trains(code, overrides):
    import torch

    from pbbackend.federation import Federation

    def net():
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))

    async def acall(method, *args):
        return getattr(predictor, method)(*args)

    def thread(**options):
        threads.append(threading.Thread(**options))
        return threads[-1]

    threads = []
    host, worker = code
    predictor = execute(worker, torch=torch, Net=net)["Predictor"]()
    start, ask = host.split("...\n")
    with pb.LogHub([Collector()]) as hub:
        names = execute(
            start,
            Federation=lambda *args, **options: Federation(*args, model=net, **options),
            config=Config.from_dict({"train": {"rounds": 2}}),
            hub=hub,
            threading=SimpleNamespace(Thread=thread),
        )
        until(lambda: names["live"].version is not None)
        names = execute(ask, live=names["live"], pool=SimpleNamespace(acall=acall), x=torch.ones(1, 64))
        threads[0].join()
    assert (names["version"] in range(3), names["scores"].shape, finished_runs()) == (True, (1, 10), ["live"])


@runs(["serving: app.mount(", "triton: InferenceServerClient"])
def test_tritons_client_gets_an_answer_from_the_mounted_server(code, capsys):
    from fastapi import FastAPI

    from support.serving import in_this_process

    host, client = code
    shutil.copytree(manual.ROOT / "examples/serving/models", "models")
    with pb.LogHub([Collector()]) as hub:
        app = execute(host, contextlib=contextlib, FastAPI=FastAPI, hub=hub)["app"]
        with in_this_process(app) as address:
            assert "127.0.0.1:8000" in client
            execute(client.replace("127.0.0.1:8000", f"127.0.0.1:{address.port}/models"))
    assert capsys.readouterr().out == "[[2. 2. 2. 2.]]\n"
