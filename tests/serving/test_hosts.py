"""The examples, under real uvicorn and gunicorn."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.logs import generations, lines, until
from support.serving import EXAMPLES, WAIT_S, Host

SWAPS = 50
PIXELS = [index / 64 for index in range(64)]

# Saves every version, and lets training go on only once a request has been answered from it.
PACER = """
import pathlib, time
from safetensors.torch import save_file
from pbbackend.training import Callback

class Pacer(Callback):
    def on_round_end(self, context):
        here = pathlib.Path(__file__).parent
        weights = {name: tensor.clone() for name, tensor in context.model.state_dict().items()}
        save_file(weights, here / f"{context.round}.safetensors")
        while not (here / f"{context.round}.seen").exists():
            time.sleep(0.002)
"""


def scores_of(path):
    import torch
    from safetensors.torch import load_file

    weights = load_file(path)
    hidden = torch.relu(weights["1.weight"] @ torch.tensor(PIXELS) + weights["1.bias"])
    return weights["3.weight"] @ hidden + weights["3.bias"]


def test_fastapi_answers_every_request_from_the_version_it_names_while_it_trains(tmp_path):
    import torch

    example = shutil.copytree(EXAMPLES / "train_while_serving", tmp_path / "example")
    (example / "pacer.py").write_text(PACER)
    config = (example / "run.toml").read_text()
    (example / "run.toml").write_text(config.replace("[train]", '[train]\ncallbacks = ["pacer.py:Pacer"]'))
    with Host(tmp_path, "uvicorn", "--app-dir", example, "--port", 0, "app:app", env={"RUN_OUT": "run"}) as host:
        host.port = int(host.shows(r"running on http://127\.0\.0\.1:(\d+)")[1])
        until(lambda: host.ask("/health").status == 200)

        def load():
            answers = []
            while not answers or answers[-1]["version"] <= SWAPS:
                answer = host.ask("/predict", {"pixels": PIXELS})
                assert answer.status == 200, answer.body
                answers.append(answer.json)
                (example / f"{answers[-1]['version']}.seen").touch()
            return answers

        with ThreadPoolExecutor() as threads:
            answers = [answer for each in [threads.submit(load) for _ in range(3)] for answer in each.result()]
        assert host.ask("/health").json["training"]
        address = f"http://127.0.0.1:{host.port}"
        asked = subprocess.check_output(
            [sys.executable, example / "ask.py", address], text=True, env=os.environ | {"no_proxy": "*"}, timeout=WAIT_S
        )
        assert re.fullmatch(r"version \d+ sees a \d\n", asked)
        for round in range(301):
            (example / f"{round}.seen").touch()
        host.stop(signal.SIGINT)
    assert "Application shutdown complete" in host.console
    assert (tmp_path / "run" / "model.safetensors").exists()
    expected = {version: scores_of(example / f"{version}.safetensors") for version in range(1, SWAPS + 1)}
    assert {answer["version"] for answer in answers} >= expected.keys()
    for answer in answers:
        if answer["version"] in expected:
            torch.testing.assert_close(torch.tensor(answer["scores"]), expected[answer["version"]])


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["plain", "preload"])
def test_gunicorns_recycled_workers_write_one_rotated_log(tmp_path, options):
    example, log = EXAMPLES / "gunicorn_hub", tmp_path / "logs" / "app.log"
    env = {"LOG_FILE": str(log), "LOG_MAX_BYTES": "4000", "PYTHONPATH": str(example), "HOME": str(tmp_path)}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        argv = ["-c", example / "gunicorn.conf.py", "--bind", f"fd://{fd}", "--max-requests", 20, *options, "app:app"]
        host = Host(tmp_path, "gunicorn", *argv, port=port, env=env | {"XDG_RUNTIME_DIR": str(tmp_path)}, pass_fds=[fd])
    with host, ThreadPoolExecutor(6) as threads:
        pids = list(threads.map(lambda number: int(host.ask(f"/{number}").body), range(300)))
        assert host.stop() == 0
    files = generations(log)
    assert len(set(pids)) >= 12
    assert len(files) > 3
    assert all(file.stat().st_size <= 4000 for file in files)
    written = [
        re.fullmatch(r"\S+ INFO +pid-(\d+) app\.py:\d+ GET /(\d+)", line) for file in files for line in lines(file)
    ]
    assert sorted((int(found[2]), int(found[1])) for found in written) == list(enumerate(pids))
    assert "GET /" not in host.console
