"""A config's [tracking] section, through a real run."""

import functools
import logging

import pytest

import pbbackend as pb
from support.federation import Runs, column
from support.tracking import MLflowRuns, WandBRun


@pytest.mark.timeout(300)
def test_a_run_feeds_mlflow_and_wandb_and_making_the_store_says_nothing(tmp_path, capfd, caplog, monkeypatch):
    import mlflow  # Which gives its logger a handler of its own.

    monkeypatch.setattr(logging.getLogger(mlflow.__name__), "handlers", [caplog.handler])
    monkeypatch.setattr(pb.LogHub, "close", functools.partialmethod(pb.LogHub.close, timeout_s=None))
    store, out = f"sqlite:///{tmp_path}/new.db", tmp_path / "first"
    Runs(tmp_path)({"tracking.mlflow": store, "tracking.wandb": "tests"}, out=out)
    assert (caplog.messages, capfd.readouterr()) == ([], ("", ""))

    flow, wandb = MLflowRuns(store, "first"), WandBRun(out)
    assert flow.scalars() == wandb.series()
    losses = list(enumerate(column(out, "history", "loss"), 1))
    assert flow.scalars()["server", "server/loss"] == losses
    assert flow.runs.keys() == {"server", *(f"client-{client}" for client in column(out, "clients", "client"))}
    assert {run.info.status for run in flow.runs.values()} == {"FINISHED"}
