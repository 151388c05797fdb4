import functools
import json
import logging
import math
import random
import sys

import pytest

import pbbackend as pb
from pbbackend._util.deadline import Deadline
from pbbackend.tracking import MetricsSink, MLflowReceiver, MLflowWriter, TBWriter, read_metrics
from support.logs import until
from support.tracking import MLflowRuns, pixels

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def jittered_retries(gate, monkeypatch):
    """The second retry waits for a random time. It comes after `gate`, which turns retries off."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")


def write(steps):
    for step in steps:
        MLflowWriter().log_metric("loss", math.nan if step == 7 else step / 2, step)


def assert_has_each_once(gate, name, count):
    history = MLflowRuns(gate.uri, name).history("server", "loss")
    assert [each.step for each in history] == list(range(count))
    assert all(math.isnan(each.value) if each.step == 7 else each.value == each.step / 2 for each in history)
    return history


def catch_up(path, receiver):
    pb.LogHub([MetricsSink(path, [receiver])]).start().close(timeout_s=None)


def test_ten_thousand_points_go_in_batches_with_their_own_times_past_the_hosts_run(gate, path, name, store, tmp_path):
    import mlflow

    mlflow.set_tracking_uri(store)
    try:
        with mlflow.start_run() as hosts:
            hub = pb.LogHub([MetricsSink(path, [MLflowReceiver(gate.uri, name=name, timeout_s=200)])]).start()
            write(range(10_000))
            MLflowWriter().log_params({f"p{number}": number for number in range(250)})
            TBWriter().add_image("picture", [[0.0, 1.0]], 1)
            hub.close(timeout_s=None)
            assert (mlflow.active_run().info.run_id, mlflow.get_tracking_uri()) == (hosts.info.run_id, store)
            untouched = mlflow.get_run(hosts.info.run_id)
            assert (untouched.info.status, untouched.data.metrics, untouched.data.params) == ("RUNNING", {}, {})
    finally:
        mlflow.set_tracking_uri(None)
    history = assert_has_each_once(gate, name, 10_000)
    times = [int(point.time * 1000) for point in read_metrics(path) if point.type == "scalar"]
    assert [each.timestamp for each in history] == times
    assert max(len(batch.get("metrics", ())) for batch in gate.batches) == 1000
    assert max(len(batch.get("params", ())) for batch in gate.batches) <= 100
    runs = MLflowRuns(gate.uri, name)
    assert len(runs.runs["server"].data.params) == 250
    assert pixels(runs.artifact("server", "images/picture/1.png", tmp_path)).tolist() == [[[0] * 3, [255] * 3]]


@pytest.mark.parametrize("outage", ["down", 429, 500, "mute runs/create", "mute runs/log-batch"])
def test_an_outage_gets_one_warning_and_each_point_arrives_once_later(gate, path, name, log, outage):
    gate.outage = outage
    receiver = MLflowReceiver(gate.uri, name=name, timeout_s=200)
    with pb.LogHub([MetricsSink(path, [receiver]), log]) as hub:
        write(range(20))
        until(lambda: gate.refused)
        write(range(20, 40))
        assert hub.close(timeout_s=None)
    assert ["pbbackend replay" in message for message in log.messages] == [True]
    gate.outage = None
    catch_up(path, receiver)
    assert_has_each_once(gate, name, 40)


def test_a_receiver_catches_up_by_itself_and_warns_again_at_the_next_outage(gate, path, name, log):
    with pb.LogHub([MetricsSink(path, [MLflowReceiver(gate.uri, name=name, timeout_s=200)]), log]) as hub:
        for outages in 1, 2:
            gate.outage = 500
            write(range(10 * outages - 10, 10 * outages))
            until(lambda outages=outages: len(log.messages) == outages)
            gate.outage = None
            hub._companions[0].flush(Deadline(None), closing=True)
    assert len(log.messages) == 2
    assert_has_each_once(gate, name, 20)


def test_a_server_that_hangs_holds_up_neither_writers_nor_the_close(gate, path, name, log, box):
    gate.outage = "hang"
    sink = MetricsSink(path, [MLflowReceiver(gate.uri, name=name, timeout_s=0.2)])
    with pb.LogHub([sink, log], ring_bytes=4096) as hub:
        write(range(1))
        until(lambda: gate.refused)
        write(range(1, 1500))
        assert hub.flush(timeout_s=None)
        until(lambda: log.messages)
        assert hub.close(timeout_s=None)
    assert ["no answer for 0.2 s" in message for message in log.messages] == [True]
    gate.outage = None
    done = box.command(
        sys.executable, "-m", "pbbackend", "replay", "run", "--mlflow", gate.uri, "--name", name
    ).finish()
    assert "sent 1,500 points" in done.stderr
    assert_has_each_once(gate, name, 1500)


def test_the_close_meets_its_deadline_and_says_that_a_receiver_is_behind(gate, path, name, capfd):
    gate.outage = "hang"
    hub = pb.LogHub([MetricsSink(path, [MLflowReceiver(gate.uri, name=name, timeout_s=3600)])]).start()
    write(range(1))
    until(lambda: gate.refused)
    hub.close(timeout_s=0.3)
    assert capfd.readouterr().err.count("still behind") == 1


@pytest.mark.usefixtures("jittered_retries")
def test_mlflows_own_retries_add_no_warnings_and_take_no_seeded_draws(gate, path, name, log, caplog):
    gate.outage = "down"
    generator = random.getstate()
    with pb.LogHub([MetricsSink(path, [MLflowReceiver(gate.uri, name=name, timeout_s=0.2)]), log]):
        write(range(1))
        until(lambda: gate.refused >= 3 and log.messages)
    assert len(log.messages) == 1
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert random.getstate() == generator


@pytest.mark.usefixtures("jittered_retries")
def test_an_outage_in_a_clients_task_leaves_the_weights_alone(gate, tmp_path):
    # Here, so that the other tests also run on the Pythons without torch.
    from pbbackend.training import Client
    from support.federation import Runs
    from support.federation_parts import Number

    gate.outage = 500

    class Drawer(Client):
        def train(self, reg=None):
            if self.config.tracking.mlflow and self.round == 2:  # The points of round 1 are waiting.
                enough = gate.refused + 4
                until(lambda: gate.refused >= enough)
                gate.outage = None
            self.model.w.data += random.random()

    run = functools.partial(Runs(tmp_path), model=Number, client=Drawer)
    settings = {"clients.per_round": 1, "train.rounds": 2}
    assert run(settings | {"tracking.mlflow": gate.uri}).weights_sha256 == run(settings).weights_sha256


def test_long_values_keep_a_request_under_a_megabyte_and_nothing_is_printed(gate, path, name, capfd):
    values = {f"p{number}": "\N{GRINNING FACE}" * 5000 for number in range(20)}
    with pb.LogHub([MetricsSink(path)]):
        MLflowWriter().log_params(values)
    catch_up(path, MLflowReceiver(gate.uri, name=name, timeout_s=200))
    assert capfd.readouterr() == ("", "")
    run = MLflowRuns(gate.uri, name).runs["server"]
    assert (run.data.params, run.info.status) == (values, "FINISHED")
    assert max(len(json.dumps(batch)) for batch in gate.batches) < 1_000_000


def test_a_password_in_the_uri_is_never_shown():
    assert repr(MLflowReceiver("http://me:secret@127.0.0.1:1")) == "MLflowReceiver('http://127.0.0.1:1')"
