"""Starting, mounting and stopping the server, and its stubs' failures."""

import contextlib
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fastapi import FastAPI

import pbbackend as pb
from pbbackend.serving import ModelServer
from pbbackend.testing import Collector
from support.logs import until
from support.serving import WAIT_S, children, in_this_process, serving, write_model
from support.serving_models import ECHO, SCRIPT, SCRIPT_CONFIG, result_of, script


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "models", "script", SCRIPT_CONFIG, SCRIPT)


def command(*argv, before=""):
    program = f"{before}\nimport pbbackend.cli\npbbackend.cli.main()"
    argv = [sys.executable, "-c", program, "serve", *map(str, argv)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=WAIT_S)


def test_health_is_also_in_the_body(server):
    assert server.ask("/v2/health/live").json == {"live": True}
    assert server.ask("/v2/health/ready").json == {"live": True, "ready": True}
    assert server.ask("/v2/models/script/ready").json == {"name": "script", "ready": True}


def test_a_dead_stub_gives_503_then_recovers(server):
    pid = result_of(script(server, "result = os.getpid()"))
    answer = script(server, "import ctypes; print('a secret'); ctypes.string_at(0)")
    assert answer.status == 503
    assert "SIGSEGV" in answer.error
    assert "secret" not in answer.error
    assert result_of(script(server, "result = os.getpid()")) != pid


def test_a_model_is_unready_while_it_cannot_restart_and_restarts_are_tried_without_limit(server, repository):
    broken = repository / "script" / "broken"
    broken.touch()
    assert script(server, "os._exit(0)").status == 503
    server.shows(r"(?s)(could not start: OSError: it cannot start.*?){5}")
    unready = server.ask("/v2/models/script/ready")
    assert (unready.status, unready.json["name"], unready.json["ready"]) == (400, "script", False)
    assert server.ask("/v2/health/live").status == 200
    broken.unlink()
    assert result_of(script(server, "result = 1")) == 1


def test_a_hung_model_gives_504_and_is_replaced(folder):
    with in_this_process(ModelServer(folder.parent, timeout_s=1)) as address:
        answer = script(address, "time.sleep(1000)")
        assert (answer.status, answer.error) == (504, "model 'script' version 1 did not answer in 1 s")
        until(lambda: script(address, "pass").status == 200)


def test_mounted_in_a_host_it_logs_to_the_hosts_hub_and_refuses_what_it_cannot_queue(folder):
    sink = Collector()
    with pb.LogHub([sink], export=False) as hub:
        models = ModelServer(folder.parent, hub=hub, max_queue=0)

        @contextlib.asynccontextmanager
        async def lifespan(_):
            with models:
                yield

        app = FastAPI(lifespan=lifespan)
        app.mount("/models", models)
        app.mount("/forgotten", ModelServer(folder.parent))
        with in_this_process(app) as address, ThreadPoolExecutor() as threads:
            held = threads.submit(script, address, "self.hold('a'); self.speak('mounted')", prefix="/models")
            until((folder / "a.held").exists)
            refused = script(address, "pass", prefix="/models")
            (folder / "a.released").touch()
            assert (held.result().status, refused.status) == (200, 503)
            assert "must start it" in address.ask("/forgotten/v2").error
    record = next(record for record in sink.records if record.message == "info mounted")
    assert (Path(record.file).name, record.fields) == ("model.py", {"model": "script"})
    assert "finalized script_0" in sink.messages


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_requests_and_finalizes_the_models(tmp_path, folder, number):
    with (
        serving(tmp_path, folder.parent, "--verbose", "--log-style", "triton") as host,
        ThreadPoolExecutor() as threads,
    ):
        held = threads.submit(script, host, "self.hold('a'); self.speak('last'); result = os.getpid()")
        until((folder / "a.held").exists)
        host.process.send_signal(number)

        def has_stopped_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", host.port)) != 0

        until(has_stopped_listening)
        (folder / "a.released").touch()
        pid = result_of(held.result())
        assert host.process.wait(WAIT_S) == 0
        host.shows(rf'(?m)^I\d{{4}} [\d:.]+ {pid} model\.py:\d+\] "\[model=script\] verbose last"')
        host.shows("finalized script_0")
        assert not Path(f"/proc/{pid}").exists()


def test_every_model_that_cannot_start_is_named_and_nothing_is_left_running(folder):
    repository = folder.parent
    completing = ECHO + "\n        @staticmethod\n        def auto_complete_config(config):\n            "
    write_model(repository, "importing", SCRIPT_CONFIG, "import absent_library")
    write_model(repository, "classless", SCRIPT_CONFIG, "")
    for name, code in {
        "streaming": "config.set_model_transaction_policy({'streams': True}); return config",
        "conflicting": "config.add_input({'name': 'code', 'data_type': 'TYPE_STRING', 'dims': [2]})",
    }.items():
        write_model(repository, name, SCRIPT_CONFIG, completing + code)
    sink = Collector()
    with pb.LogHub([sink], export=False) as hub:
        before = children()
        with pytest.raises(pb.ConfigError) as caught:
            ModelServer(repository, hub=hub).start()
        assert children() <= before
    faults = dict(fault.split(" version 1 cannot be served: ") for fault in str(caught.value).split("; "))
    assert "No module named 'absent_library'" in faults["model 'importing'"]
    assert "model.py:4)" in faults["model 'importing'"]
    assert "must define a class TritonPythonModel" in faults["model 'classless'"]
    assert "the transaction policy has 'streams'" in faults["model 'streaming'"]
    assert "input 'code' has dims [1] in config.pbtxt, but [2] in the model" in faults["model 'conflicting'"]
    assert "finalized script_0" in sink.messages


def test_a_port_in_use_gives_a_one_line_error(server, folder):
    done = command(folder.parent, "--port", server.port)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"cannot listen on 127.0.0.1 port {server.port}" in done.stderr


def test_a_refused_model_gives_a_one_line_error(tmp_path):
    write_model(tmp_path, "chain", 'backend: "onnxruntime"')
    done = command(tmp_path, "--port", 0)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "model 'chain' cannot be served: backend 'onnxruntime' is not supported" in done.stderr


def test_a_missing_extra_gives_the_install_command(tmp_path):
    done = command(tmp_path, "--port", 0, before="import sys; sys.modules['prometheus_client'] = None")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "pip install '.[serve]'" in done.stderr


def test_a_protobuf_that_is_too_old_for_tritons_schemas_gives_the_install_command(tmp_path):
    before = "import google.protobuf.runtime_version as version; version.MAJOR = 5"
    done = command(tmp_path, "--port", 0, before=before)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "tritonclient.grpc cannot be imported (VersionError: " in done.stderr
    assert "pip install '.[serve]', with all your extras" in done.stderr


@pytest.mark.parametrize("option", [{"max_body_bytes": 0}, {"max_queue": -1}, {"timeout_s": 0}, {"timeout_s": "1"}])
def test_a_wrong_limit_is_named(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        ModelServer(tmp_path, **option)
