import base64
import functools
import json
import logging
import math
import os
import random
import re
import signal
import sys
import threading

import pytest

import pbbackend as pb
from pbbackend._util.deadline import Deadline
from pbbackend.tracking import MetricsSink, MLflowReceiver, MLflowWriter, TBWriter, read_metrics
from pbbackend.tracking.runs import scope
from support.logs import until
from support.tracking import MLflowRuns, client_processes, pixels

pytestmark = pytest.mark.timeout(300)

PASSWORD = "zq7@/#? :jx9"
LOGIN = f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}"


@pytest.fixture
def jittered_retries(proxy, monkeypatch):
    """The second retry waits for a random time. It comes after `proxy`, which turns retries off."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")


def write(steps):
    for step in steps:
        MLflowWriter().log_metric("loss", math.nan if step == 7 else step / 2, step)


def assert_has_each_once(proxy, name, count, site="server"):
    history = MLflowRuns(proxy.uri, name).history(site, "loss")
    assert [each.step for each in history] == list(range(count))
    assert all(math.isnan(each.value) if each.step == 7 else each.value == each.step / 2 for each in history)
    return history


class WaitableSink(MetricsSink):
    """A hub's own `flush` does not wait for MLflow."""

    def start_readers(self, path, report):
        self.threads = super().start_readers(path, report)
        return self.threads

    def try_to_send(self, hub):
        assert hub.flush(timeout_s=None)
        self.threads.flush(Deadline(None), closing=True)
        assert hub.flush(timeout_s=None)  # For the warning, if there was one.


def catch_up(path, receiver):
    pb.LogHub([MetricsSink(path, [receiver])]).start().close(timeout_s=None)


def test_ten_thousand_points_and_long_values_go_in_batches_with_their_times_and_not_to_the_hosts_run(
    proxy, path, name, store, tmp_path
):
    import mlflow

    params = {f"p{number}": "\N{GRINNING FACE}" * (5000 if number < 20 else 1) for number in range(250)}
    mlflow.set_tracking_uri(store)
    try:
        with mlflow.start_run() as hosts:
            hub = pb.LogHub([MetricsSink(path, [MLflowReceiver(proxy.uri, name=name, timeout_s=200)])]).start()
            write(range(10_000))
            MLflowWriter().log_params(params)
            TBWriter().add_image("picture", [[0.0, 1.0]], 1)
            hub.close(timeout_s=None)
            assert (mlflow.active_run().info.run_id, mlflow.get_tracking_uri()) == (hosts.info.run_id, store)
            untouched = mlflow.get_run(hosts.info.run_id)
            assert (untouched.info.status, untouched.data.metrics, untouched.data.params) == ("RUNNING", {}, {})
    finally:
        mlflow.set_tracking_uri(None)
    history = assert_has_each_once(proxy, name, 10_000)
    times = [int(point.time * 1000) for point in read_metrics(path) if point.type == "scalar"]
    assert [each.timestamp for each in history] == times
    assert max(len(batch.get("metrics", ())) for batch in proxy.batches) == 1000
    assert max(len(batch.get("params", ())) for batch in proxy.batches) <= 100
    runs = MLflowRuns(proxy.uri, name)
    assert (runs.runs["server"].data.params, runs.statuses()) == (params, {"server": "FINISHED"})
    assert max(len(json.dumps(batch)) for batch in proxy.batches) < 1_000_000
    assert pixels(runs.artifact("server", "images/picture/1.png", tmp_path)).tolist() == [[[0] * 3, [255] * 3]]


def test_each_outage_gets_one_warning_and_each_point_arrives_once_after_it(proxy, path, name, log):
    outages = ["down", 429, 500, "lose runs/create", "lose runs/log-batch"]
    sink = WaitableSink(path, [MLflowReceiver(proxy.uri, name=name, timeout_s=200)])
    with pb.LogHub([sink, log]) as hub:
        for client, outage in enumerate(outages):  # A new client each time, so that a run has to be created.
            proxy.outage, proxy.refused = outage, 0
            for steps in range(20), range(20, 40):
                with scope(round=1, client=client):
                    write(steps)
                sink.try_to_send(hub)
            assert proxy.refused
            proxy.outage = None
            sink.try_to_send(hub)
            assert ["pbbackend replay" in message for message in log.messages] == [True] * (client + 1)
            assert_has_each_once(proxy, name, 40, f"client-{client}")


@pytest.mark.parametrize("outage", ["lose runs/create", "lose runs/log-batch"])
def test_a_later_hub_repeats_nothing_that_arrived_without_an_answer(proxy, path, name, log, outage, capfd):
    proxy.outage = outage
    receiver = MLflowReceiver(proxy.uri.replace("//", f"//me:{PASSWORD}@"), name=name, timeout_s=200)
    with pb.LogHub([MetricsSink(path, [receiver]), log]) as hub:
        write(range(20))
        until(lambda: proxy.refused)
        assert proxy.authorization == LOGIN
        write(range(20, 40))
        assert hub.close(timeout_s=None)
    assert ["pbbackend replay" in message for message in log.messages] == [True]
    stored = [file.read_text() for file in path.parent.rglob("*") if file.is_file()]
    assert [text for text in [*log.messages, *stored] if "zq7" in text or "jx9" in text] == []
    proxy.outage = None
    catch_up(path, receiver)
    assert capfd.readouterr() == ("", "")
    assert_has_each_once(proxy, name, 40)


def test_a_server_that_hangs_holds_up_neither_writers_nor_the_close(proxy, path, name, log, box):
    proxy.outage = "hang"
    sink = MetricsSink(path, [MLflowReceiver(proxy.uri, name=name, timeout_s=0.2)])
    with pb.LogHub([sink, log], ring_bytes=4096) as hub:
        write(range(1))
        until(lambda: proxy.refused)
        write(range(1, 1500))
        assert hub.flush(timeout_s=None)
        until(lambda: log.messages)
        assert hub.close(timeout_s=None)
    assert ["no answer for 0.2 s" in message for message in log.messages] == [True]
    proxy.outage = None
    (path.parent / "config.json").write_text(json.dumps({"tracking": {"mlflow": proxy.uri.replace("//", "//me@")}}))
    replay = sys.executable, "-m", "pbbackend", "replay", "run", "--name", name
    done = box.command(*replay, env={"MLFLOW_TRACKING_PASSWORD": PASSWORD}, preloaded="mlflow").finish()
    assert proxy.authorization == LOGIN
    assert "sent 1,500 points" in done.stderr
    assert_has_each_once(proxy, name, 1500)


def test_the_close_meets_its_deadline_ends_the_request_and_says_so(proxy, path, name, capfd):
    proxy.outage = "hang"
    hub = pb.LogHub([MetricsSink(path, [MLflowReceiver(proxy.uri, name=name, timeout_s=3600)])]).start()
    write(range(1))
    until(lambda: proxy.refused)
    hub.close(timeout_s=0.3)
    assert capfd.readouterr().err.count("still behind") == 1
    until(lambda: not client_processes(os.getpid()))  # Although the server still hangs.
    until(lambda: not any(thread.name == "pbbackend-MLflowReceiver" for thread in threading.enumerate()))
    assert capfd.readouterr() == ("", "")


def test_a_killed_host_leaves_no_client_process_even_if_its_fork_lives_on(proxy, box):
    proxy.outage = "hang"
    box.isolate()
    host = box.start(f"""
        from pbbackend.tracking import MetricsSink, MLflowReceiver, TBWriter
        pb.LogHub([MetricsSink("metrics.jsonl", [MLflowReceiver({proxy.uri!r})])]).start()
        TBWriter().add_scalar("loss", 1.0, 1)
        input()
        if os.fork():
            say(os.getpid())
        signal.pause()
    """)
    until(lambda: proxy.refused)
    host.tell()
    pid = host.hear()
    assert len(client_processes(pid)) == 1
    os.kill(pid, signal.SIGKILL)
    until(lambda: not client_processes(pid))


def test_a_client_process_that_dies_in_a_request_is_reported_and_replaced(proxy, path, name, log):
    proxy.outage = "hang"
    with pb.LogHub([MetricsSink(path, [MLflowReceiver(proxy.uri, name=name, timeout_s=200)]), log]) as hub:
        write(range(10))
        until(lambda: proxy.refused)
        proxy.outage = None
        [pid] = client_processes(os.getpid())
        os.kill(pid, signal.SIGKILL)
        until(lambda: log.messages)
        hub.close(timeout_s=None)
    assert ["MLflow's process was killed by signal 9" in message for message in log.messages] == [True]
    assert client_processes(os.getpid()) == []
    assert_has_each_once(proxy, name, 10)


def test_each_request_has_the_credentials_that_the_hosts_environment_has_then(proxy, path, name, monkeypatch):
    sink, seen = WaitableSink(path, [MLflowReceiver(proxy.uri, name=name, timeout_s=200)]), []
    with pb.LogHub([sink]) as hub:
        for step, token in enumerate(["first", "renewed", None]):
            if token:
                monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", token)
            else:
                monkeypatch.delenv("MLFLOW_TRACKING_TOKEN")
            write([step])
            sink.try_to_send(hub)
            seen.append(proxy.authorization)
    assert seen == ["Bearer first", "Bearer renewed", None]


def test_a_rejected_point_is_reported_once_and_a_rejection_of_everything_is_an_outage(proxy, path, name, log, tmp_path):
    sink = WaitableSink(path, [MLflowReceiver(proxy.uri, experiment=name, name=name, timeout_s=200)])

    def warnings_after_sending():
        before = len(log.messages)
        sink.try_to_send(hub)
        return log.messages[before:]

    with pb.LogHub([sink, log]) as hub:
        proxy.rejects = lambda body: 413 if b"large" in body else 400 if b"666.5" in body else None
        for step in range(3):
            MLflowWriter().log_metrics({"mixed": 665.5 + step, "fine": step}, step)
            TBWriter().add_text("essay", "large", step)
        MLflowWriter().log_params({"a": "large", "b": "small"})
        for file in "notes.md", "notes.md/more.txt":
            MLflowWriter().log_text(file, file)
        write(range(5))
        assert sorted(re.findall(r"(?:point of|puts) '(.*?)'", " ".join(warnings_after_sending()))) == [
            "a",
            "essay",
            "mixed",
            "notes.md/more.txt",
        ]

        proxy.rejects = lambda body: 400
        write(range(5, 7))
        assert ["pbbackend replay" in message for message in warnings_after_sending()] == [True]
        proxy.rejects = lambda body: None
        assert warnings_after_sending() == []

        proxy.outage = "lose runs/log-batch"
        write(range(7, 10))
        assert len(warnings_after_sending()) == 1
        proxy.outage, proxy.rejects = None, lambda body: 400 if b"NaN" in body else None  # As older stores do.
        assert warnings_after_sending() == []

        runs = MLflowRuns(proxy.uri, name, experiment=name)
        experiment = runs.runs["server"].info.experiment_id
        runs.client.delete_experiment(experiment)
        write(range(10, 12))
        advice = f"restore it with `mlflow experiments restore --experiment-id {experiment}`"
        assert [advice in message for message in warnings_after_sending()] == [True]
        runs.client.restore_experiment(experiment)
        assert warnings_after_sending() == []
    steps = {key: [step for step, _ in points] for (_, key), points in runs.scalars().items()}
    assert steps == {"mixed": [0, 2], "fine": [0, 1, 2], "loss": list(range(12))}
    assert runs.runs["server"].data.params == {"b": "small"}
    assert runs.artifact("server", "texts/notes.md/more.txt/0.txt", tmp_path).read_text() == "notes.md/more.txt"


@pytest.mark.usefixtures("jittered_retries")
def test_mlflows_own_retries_add_no_warnings_and_leave_the_hosts_random_state_alone(proxy, path, name, log, caplog):
    proxy.outage = "down"
    generator = random.getstate()
    with pb.LogHub([MetricsSink(path, [MLflowReceiver(proxy.uri, name=name, timeout_s=0.2)]), log]):
        write(range(1))
        until(lambda: proxy.refused >= 3 and log.messages)
    assert len(log.messages) == 1
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert random.getstate() == generator


@pytest.mark.usefixtures("jittered_retries")
def test_an_outage_in_a_clients_task_leaves_the_weights_alone(proxy, tmp_path):
    # Here, so that the other tests also run on the Pythons without torch.
    from pbbackend.training import Client
    from support.federation import Runs
    from support.federation_parts import Number

    proxy.outage = 500

    class Drawer(Client):
        def train(self, reg=None):
            if self.config.tracking.mlflow and self.round == 2:  # The points of round 1 are waiting.
                enough = proxy.refused + 4
                until(lambda: proxy.refused >= enough)
                proxy.outage = None
            self.model.w.data += random.random()

    run = functools.partial(Runs(tmp_path), model=Number, client=Drawer)
    settings = {"clients.per_round": 1, "train.rounds": 2}
    assert run(settings | {"tracking.mlflow": proxy.uri}).weights_sha256 == run(settings).weights_sha256


@pytest.mark.parametrize("place", ["http://me:{}@host:1", "postgresql://me:{}@host:1", "mysql://host:1?passwd={}"])
def test_a_password_in_the_uri_is_never_shown(place):
    shown = repr(MLflowReceiver(place.format(PASSWORD)))
    assert shown == f"MLflowReceiver('{place.partition(':')[0]}://host:1')"
