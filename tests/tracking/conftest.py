import contextlib
import threading
import uuid

import pytest

import pbbackend as pb
from pbbackend.tracking import MetricsSink, MLflowReceiver, TensorBoardReceiver, WandBReceiver, read_metrics
from support.logs import Collector, until
from support.tracking import offline_environment
from support.tracking_server import Gate, mlflow_server


@pytest.fixture(scope="session", autouse=True)
def _offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in offline_environment(tmp_path_factory.mktemp("trackers")).items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "metrics.jsonl"


@pytest.fixture
def log():
    return Collector()


@pytest.fixture
def hub(path, log):
    with pb.LogHub([MetricsSink(path), log]) as hub:
        yield hub


@pytest.fixture
def points(hub, path):
    """Returns the points that count so far."""

    def flushed():
        assert hub.flush()
        return list(read_metrics(path))

    return flushed


@pytest.fixture
def name():
    """Of a run, in stores that the tests share."""
    return uuid.uuid4().hex


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def everywhere(path, store, name):
    return [TensorBoardReceiver(path.parent / "tensorboard"), MLflowReceiver(store, name=name), WandBReceiver("tests")]


@pytest.fixture(scope="module")
def server_port(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("server")) as port:
        yield port


@pytest.fixture
def gate(server_port, monkeypatch):
    """A receiver that a hub leaves behind ends with the test: MLflow's own retries would keep it for minutes."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with contextlib.closing(Gate(server_port)) as gate:
        yield gate
    until(lambda: not any(thread.name == "pbbackend-MLflowReceiver" for thread in threading.enumerate()))
