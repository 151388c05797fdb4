"""How a run that failed, was resumed or was killed shows in MLflow and W&B."""

import json
import signal
import sys

import pytest

import pbbackend as pb
from pbbackend.log.routing import process_route
from pbbackend.tracking import MetricsSink, MLflowReceiver, TBWriter, WandBReceiver, runs
from support.logs import until
from support.tracking import MLflowRuns, WandBRun

pytestmark = pytest.mark.timeout(300)


def write(round, client):
    with runs.scope(round=round, client=client):
        TBWriter().add_scalar("loss", 1 / round, round)


def test_a_failed_run_shows_as_that_and_as_running_and_then_finished_after_a_resume(path, store, name):
    sink = MetricsSink(path, [MLflowReceiver(store, name=name), WandBReceiver("tests")])
    with pb.LogHub([sink]) as hub:
        write(1, client=1)
        runs.ended(process_route, state="failed")
        hub.close(timeout_s=None)
    assert MLflowRuns(store, name).statuses() == {"server": "FAILED", "client-1": "FAILED"}
    with pb.LogHub([sink]) as hub:
        runs.resumed(process_route, round=1)
        until(lambda: MLflowRuns(store, name).statuses()["server"] == "RUNNING")
        write(2, client=2)
        runs.ended(process_route, state="finished")
        hub.close(timeout_s=None)
    assert MLflowRuns(store, name).statuses() == dict.fromkeys(["server", "client-1", "client-2"], "FINISHED")
    assert WandBRun(path.parent).exit_codes == [1, 0]


def test_a_replay_of_a_killed_run_goes_to_its_experiment_and_does_not_show_it_as_finished(box, path, store, name):
    with pb.LogHub([MetricsSink(path)]):
        write(1, client=1)
        runs.ended(process_route, state="failed")
        runs.resumed(process_route, round=1)
    (path.parent / "config.json").write_text(json.dumps({"tracking": {"mlflow_experiment": name}}))
    (path.parent / "log.jsonl").touch()
    box.command(sys.executable, "-m", "pbbackend", "replay", "run", "--mlflow", store, preloaded="mlflow").finish()
    assert MLflowRuns(store, "run", experiment=name).statuses() == {"server": "KILLED", "client-1": "KILLED"}


def test_an_unknown_state_is_refused():
    with pytest.raises(ValueError, match="'done', but must be one of finished, stopped, failed"):
        runs.ended(process_route, state="done")


def test_a_replay_shows_a_hub_that_was_killed_as_killed(box, store, name):
    box.isolate()
    box.start(f"""
        from pbbackend.tracking import MetricsSink, MLflowReceiver, TBWriter
        pb.LogHub([MetricsSink("metrics.jsonl", [MLflowReceiver({store!r})])]).start()
        TBWriter().add_scalar("loss", 1.0, 1)
        os.kill(os.getpid(), signal.SIGKILL)
    """).finish(-signal.SIGKILL)
    options = "--mlflow", store, "--experiment", name, "--name", name
    box.command(sys.executable, "-m", "pbbackend", "replay", "metrics.jsonl", *options, preloaded="mlflow").finish()
    assert MLflowRuns(store, name, experiment=name).statuses() == {"server": "KILLED"}
