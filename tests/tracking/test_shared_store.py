import fcntl
import os

import mlflow
import pytest

from pbbackend.tracking._mlflow_client import Client


def test_runs_that_start_together_take_turns_at_a_store_and_share_a_new_experiment(store, monkeypatch):
    folder, real = os.open(os.path.dirname(store.removeprefix("sqlite:///")), os.O_RDONLY), mlflow.MlflowClient

    def making_tables(**arguments):
        with pytest.raises(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return real(**arguments)

    monkeypatch.setattr(mlflow, "MlflowClient", making_tables)
    monkeypatch.setenv("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    client = Client()
    client.connect(store)
    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(folder)
    assert client.create_experiment("together", None) == client.create_experiment("together", None)
