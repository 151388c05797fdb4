import contextlib
import fcntl
import os
import shutil
import uuid

import pytest

import pbbackend as pb
from pbbackend.testing import Collector
from pbbackend.tracking import MetricsSink, MLflowReceiver, TensorBoardReceiver, WandBReceiver, read_metrics
from support.tracking import offline_environment
from support.tracking_server import Proxy, mlflow_server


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
    """Returns the points that receivers would have by now."""

    def flushed():
        assert hub.flush()
        return list(read_metrics(path))

    return flushed


@pytest.fixture
def name():
    """Of a run, in stores that the tests share."""
    return uuid.uuid4().hex


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """A file to copy. Making its tables takes seconds, so the first of xdist's workers does that for all."""
    folder = tmp_path_factory.getbasetemp()
    made = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "empty-store.db"
    with made.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not made.exists():
            import mlflow

            mlflow.MlflowClient(f"sqlite:///{folder}/new-store.db")
            os.replace(shutil.copy(folder / "new-store.db", made.with_suffix(".part")), made)
    return made


@pytest.fixture(scope="session")
def store(empty_store, tmp_path_factory):
    return f"sqlite:///{shutil.copy(empty_store, tmp_path_factory.mktemp('store') / 'mlflow.db')}"


@pytest.fixture
def all_receivers(path, store, name):
    return [TensorBoardReceiver(path.parent / "tensorboard"), MLflowReceiver(store, name=name), WandBReceiver("tests")]


@pytest.fixture(scope="module")
def server_port(empty_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(empty_store, folder / "server.db")
    with mlflow_server(folder) as port:
        yield port


@pytest.fixture
def proxy(server_port, monkeypatch):
    """MLflow's own retries are off: they would hide an outage for minutes."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with contextlib.closing(Proxy(server_port)) as proxy:
        yield proxy
