"""A config's [tracking] section, through a real run."""

import functools

import pytest

import pbbackend as pb
from support.federation import Runs, column
from support.logs import records
from support.tracking import MLflowRuns, WandBRun


@pytest.mark.timeout(300)
def test_a_run_feeds_mlflow_and_wandb_and_making_the_store_prints_nothing(tmp_path, capfd, caplog, monkeypatch):
    monkeypatch.setattr(pb.LogHub, "close", functools.partialmethod(pb.LogHub.close, timeout_s=None))
    store, out = f"sqlite:///{tmp_path}/new.db", tmp_path / "first"
    Runs(tmp_path)({"tracking.mlflow": store, "tracking.wandb": "tests"}, out=out)
    assert (caplog.messages, capfd.readouterr()) == ([], ("", ""))
    assert "mlflow" not in {record["logger"].partition(".")[0] for record in records(out / "log.jsonl")}

    flow, wandb = MLflowRuns(store, "first"), WandBRun(out)
    assert flow.scalars() == wandb.series()
    losses = list(enumerate(column(out, "history", "loss"), 1))
    assert flow.scalars()["server", "server/loss"] == losses
    assert flow.runs.keys() == {"server", *(f"client-{client}" for client in column(out, "clients", "client"))}
    assert {run.info.status for run in flow.runs.values()} == {"FINISHED"}
