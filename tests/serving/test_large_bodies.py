"""Large JSON, which is converted in stubs of its own so that the host's event loop stays free."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support.logs import until
from support.serving import children, serving, write_model

COUNT = 50_000
INFER = "/v2/models/m/infer"
CONFIG = """
    input { name: "x" data_type: TYPE_INT32 dims: -1 }
    output { name: "y" data_type: TYPE_INT32 dims: 2 }
    output { name: "all" data_type: TYPE_INT32 dims: -1 }
    output { name: "not_text" data_type: TYPE_STRING dims: 1 }
"""
MODEL = f"""
    class TritonPythonModel:
        def execute(self, requests):
            x = requests[0].inputs()[0].as_numpy()
            x += 1
            arrays = dict(
                y=np.array([x.sum(), os.getpid()], np.int32),
                all=np.arange({COUNT}, dtype=np.int32),
                not_text=np.array([bytes([255]) * 100_000], object),
            )
            return [pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in arrays.items()])]
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    with serving(folder, write_model(folder / "models", "m", CONFIG, MODEL).parent) as host:
        yield host


def infer(host, data, output):
    inputs = [{"name": "x", "datatype": "INT32", "shape": [len(data)], "data": data}]
    return host.ask(INFER, {"id": "r", "inputs": inputs, "outputs": [{"name": output}]})


def codec_stub(host):
    """The host has two fork servers, each with one stub: the model's, and this."""
    model_pid = infer(host, [0], "y").json["outputs"][0]["data"][1]
    [pid] = {stub for fork_server in children(host.process.pid) for stub in children(fork_server)} - {model_pid}
    return pid


def is_stopped(pid):
    return "State:\tT" in Path(f"/proc/{pid}/status").read_text()


@pytest.mark.parametrize(
    ("data", "output", "expected"),
    [([1] * COUNT, "y", [2 * COUNT]), ([0], "all", list(range(COUNT)))],
    ids=["request", "response"],
)
def test_health_checks_and_small_requests_are_answered_while_large_json_is_converted(host, data, output, expected):
    pid = codec_stub(host)
    with ThreadPoolExecutor() as threads:
        os.kill(pid, signal.SIGSTOP)
        try:
            until(lambda: is_stopped(pid))
            large = threads.submit(infer, host, data, output)
            for _ in range(20):
                assert host.ask("/v2/health/ready").status == 200
                assert infer(host, [5], "y").json["outputs"][0]["data"][0] == 6
            assert not large.done()
        finally:
            os.kill(pid, signal.SIGCONT)
        answer = large.result().json
    assert (answer["id"], answer["outputs"][0]["data"][: len(expected)]) == ("r", expected)


def test_a_fault_in_large_json_names_its_tensor(host):
    answer = infer(host, [1] * COUNT + [1.5], "y")
    assert (answer.status, answer.error) == (400, "input 'x' holds 1.5, which is not INT32")
    answer = infer(host, [1], "not_text")
    assert answer.status == 400
    assert answer.error.startswith("output 'not_text' holds bytes that are not UTF-8")


@pytest.mark.parametrize("count", [3, COUNT])
def test_a_model_can_write_to_a_binary_input(host, count):
    entry = {"name": "x", "datatype": "INT32", "shape": [count], "parameters": {"binary_data_size": 4 * count}}
    head = json.dumps({"inputs": [entry], "outputs": [{"name": "y"}]}).encode()
    body = head + np.ones(count, np.int32).tobytes()
    answer = host.ask(INFER, body, {"Inference-Header-Content-Length": str(len(head))})
    assert answer.json["outputs"][0]["data"][0] == 2 * count


def test_large_json_is_served_again_after_its_stub_is_killed(host):
    pid = codec_stub(host)
    os.kill(pid, signal.SIGKILL)
    until(lambda: not Path(f"/proc/{pid}").exists())
    assert infer(host, [1] * COUNT, "y").json["outputs"][0]["data"][0] == 2 * COUNT
