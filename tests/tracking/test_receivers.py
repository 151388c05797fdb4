import contextlib
import json
import os
import shutil
import sys
import threading

import pytest

import pbbackend as pb
from pbbackend.tracking import (
    MetricsSink,
    SummaryRecord,
    TBWriter,
    TensorBoardReceiver,
    WandBReceiver,
    read_metrics,
)
from support.logs import until
from support.tracking import (
    MLflowRuns,
    WandBRun,
    client_processes,
    events,
    tensorboard_scalars,
)


@contextlib.contextmanager
def sending(path, receivers, *sinks):
    hub = pb.LogHub([MetricsSink(path, receivers), *sinks]).start()
    try:
        yield hub
    finally:
        hub.close(timeout_s=None)


def start_many_clients(box, count, *, descriptors=256, tensorboard=False, mlflow=None, wandb=None, name="run"):
    """It may open only `descriptors`. After 10 clients and after all, it says its number of threads and waits."""
    return box.start(
        f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, ({descriptors}, {descriptors}))
        from pathlib import Path
        from pbbackend.tracking import MetricsSink, TBWriter, runs
        from pbbackend._runfolder.logs import receivers_for
        receivers = receivers_for(
            Path.cwd(), tensorboard={tensorboard}, mlflow={mlflow!r}, wandb={wandb!r}, name={name!r}
        )
        hub = pb.LogHub([MetricsSink("metrics.jsonl", receivers)]).start()
        def delivered():
            return [json.loads(cursor.read_text())["delivered"] for cursor in Path().glob("*/*.json")]
        for clients in range(10), range(10, {count}):
            for client in clients:
                with runs.scope(round=1, client=client):
                    TBWriter().add_scalar("loss", client, 1)
            while delivered() != [client + 1] * len(receivers):
                time.sleep(0.05)
            say(threading.active_count()), input()
        hub.close(timeout_s=None)
    """,
        preloaded="mlflow" if mlflow else None,
    )


def test_a_thousand_clients_need_few_descriptors_and_no_more_threads(box):
    program, threads = start_many_clients(box, 1000, tensorboard=True, wandb="tests"), []
    for _ in range(2):
        threads.append(program.hear())
        program.tell()
    assert program.finish().stderr == ""
    assert threads[1] <= threads[0]
    expected = {(f"client-{client}", "loss"): [(1, client)] for client in range(1000)}
    assert tensorboard_scalars(box / "tensorboard") == WandBRun(box.folder).series() == expected


@pytest.mark.timeout(600)
def test_mlflow_needs_no_more_descriptors_or_threads_for_more_clients(box, store, name):
    """A client costs MLflow three slow requests, so there are just more of them than descriptors."""
    program, counts = start_many_clients(box, 80, descriptors=64, mlflow=store, name=name), []
    for _ in range(2):
        host_threads = program.hear()
        [child] = client_processes(program.pid)
        counts.append([host_threads, *(len(os.listdir(f"/proc/{child}/{what}")) for what in ("task", "fd"))])
        program.tell()
    assert program.finish().stderr == ""
    assert all(many <= few for few, many in zip(*counts, strict=True)), counts
    latest = {site: run.data.metrics for site, run in MLflowRuns(store, name).runs.items()}
    assert latest == {"server": {}} | {f"client-{client}": {"loss": client} for client in range(80)}


def test_tensorboard_follows_a_live_run_and_a_flush_waits_for_it(path, tmp_path):
    threads = threading.active_count()
    with sending(path, [TensorBoardReceiver(tmp_path / "tb")]) as hub:
        TBWriter().add_scalar("a", 1, 1)
        until(lambda: list(tmp_path.glob("tb/*.json")))
        TBWriter().add_scalar("a", 2, 2)
        hub.flush(timeout_s=None)
        assert tensorboard_scalars(tmp_path / "tb") == {("server", "a"): [(1, 1), (2, 2)]}
    assert threading.active_count() <= threads


def test_a_kill_between_sending_and_saving_the_cursor_repeats_nothing(path, tmp_path):
    receivers = [TensorBoardReceiver(tmp_path / "tb")]
    with sending(path, receivers):
        TBWriter().add_scalar("a", 1, 1)
    [cursor] = tmp_path.glob("tb/*.json")
    saved = cursor.read_bytes()
    with sending(path, receivers):
        TBWriter().add_scalar("a", 2, 2)
    cursor.write_bytes(saved)
    with sending(path, receivers):
        TBWriter().add_scalar("a", 3, 3)
    assert tensorboard_scalars(tmp_path / "tb") == {("server", "a"): [(1, 1), (2, 2), (3, 3)]}


def test_a_new_metrics_file_at_the_same_path_is_sent_from_its_start(path, tmp_path):
    for tag in "old", "new":
        path.unlink(missing_ok=True)
        with sending(path, [TensorBoardReceiver(tmp_path / "tb")]):
            TBWriter().add_scalar(tag, 1, 1)
    assert tensorboard_scalars(tmp_path / "tb").keys() == {("server", "old"), ("server", "new")}


def test_a_receiver_that_fails_is_reported_on_standard_error_if_the_hub_has_no_log(path, tmp_path, capfd):
    (tmp_path / "tb").write_text("in the way")
    with sending(path, [TensorBoardReceiver(tmp_path / "tb"), TensorBoardReceiver(tmp_path / "other")]):
        TBWriter().add_scalar("a", 1, 1)
    assert capfd.readouterr().err.count("FileExistsError") == 1
    assert tensorboard_scalars(tmp_path / "other") == {("server", "a"): [(1, 1)]}


def test_a_hub_that_is_left_open_sends_to_mlflow_at_exit_and_the_host_never_imports_it(box, store, name):
    relative = os.path.relpath(store.removeprefix("sqlite:///"), box.folder)
    assert not box.ask(f"""
        import atexit
        from pbbackend.tracking import MetricsSink, MLflowReceiver, TBWriter
        atexit.register(lambda: say("mlflow" in sys.modules))
        receiver = MLflowReceiver("sqlite:///{relative}", name={name!r})
        os.makedirs("some/where/else")
        os.chdir("some/where/else")
        pb.LogHub([MetricsSink("metrics.jsonl", [receiver])]).start()
        TBWriter().add_scalar("loss", 0.5, 1)
        while not os.path.exists("metrics.cursors"):
            time.sleep(0.01)
        TBWriter().add_scalar("loss", 0.25, 2)
    """)
    runs = MLflowRuns(store, name)
    assert runs.scalars() == {("server", "loss"): [(1, 0.5), (2, 0.25)]}
    assert runs.runs["server"].info.status == "FINISHED"


def test_an_mlflow_that_cannot_be_imported_is_reported_with_the_cause(box):
    (box / "mlflow.py").write_text("raise ImportError('this one is broken')")
    done = box.run("""
        from pbbackend.tracking import MetricsSink, MLflowReceiver, TBWriter
        with pb.LogHub([MetricsSink("metrics.jsonl", [MLflowReceiver("sqlite:///unused.db")])]):
            TBWriter().add_scalar("loss", 0.5, 1)
    """)
    assert ["failed: ImportError: this one is broken" in line for line in done.stderr.splitlines()] == [True]


def test_a_damaged_file_is_reported_once_and_holds_up_no_other_point(path, tmp_path, log):
    with sending(path, []):
        for step in range(2):
            TBWriter().add_image("picture", [[0.5]], step)
            TBWriter().add_scalar("a", 1, step)
    next(read_metrics(path)).value.write_bytes(b"damaged")
    with sending(path, [TensorBoardReceiver(tmp_path / "tb")], log):
        pass
    assert ["skips a point of 'picture'" in message for message in log.messages] == [True]
    assert tensorboard_scalars(tmp_path / "tb") == {("server", "a"): [(0, 1), (1, 1)]}


def test_a_type_keeps_its_name_for_a_shared_tag_in_a_later_hub(path, tmp_path):
    with sending(path, [TensorBoardReceiver(tmp_path / "tb")]):
        TBWriter().add_scalar("gate", 1, 1)
    with sending(path, [TensorBoardReceiver(tmp_path / "tb")]):
        TBWriter().add_histogram("gate", [1], 2)
    with SummaryRecord(tmp_path / "direct") as summary:
        summary.add_values([{"name": "gate[:Scalar]", "data": 1}, {"name": "gate[:Histogram]", "data": [1]}])
        summary.record(1)
    for found in (events(tmp_path / each).Tags() for each in ("tb/server", "direct")):
        assert (found["scalars"], found["histograms"]) == (["gate"], ["gate/histogram"])


def test_a_project_that_wandb_would_refuse_is_refused_at_once():
    with pytest.raises(ValueError, match="'team/project'"):
        WandBReceiver("team/project")


def replay(box, *arguments, status=0):
    return box.command(sys.executable, "-m", "pbbackend", "replay", *arguments, preloaded="typer").finish(status).stderr


def test_replay_shares_its_cursor_with_the_live_run(box, path):
    board = path.parent / "tensorboard"
    with sending(path, [TensorBoardReceiver(board)]) as hub:
        TBWriter().add_scalar("a", 1, 1)
        hub.flush(timeout_s=None)
        assert "already sending" in replay(box, "run", "--tensorboard", status=1)
    with sending(path, []):
        TBWriter().add_scalar("a", 2, 2)
        TBWriter().add_tensor("deleted", [1], 2)
    shutil.rmtree(path.with_suffix(".files"))
    (path.parent / "config.json").write_text(json.dumps({"tracking": {"tensorboard": True, "mlflow": None}}))
    missing, sent = replay(box, "run").splitlines()
    assert ("files are missing" in missing, sent.endswith("sent 1 points")) == (True, True)
    assert tensorboard_scalars(board) == {("server", "a"): [(1, 1), (2, 2)]}
    shutil.rmtree(board)
    assert "sent 2 points" in replay(box, path)


def test_replay_says_what_is_missing(box):
    assert "metrics.jsonl does not exist" in replay(box, ".", "--tensorboard", status=1)
    (box / "metrics.jsonl").touch()
    assert "name a tracker" in replay(box, ".", status=1)
    assert "add --mlflow" in replay(box, ".", "--tensorboard", "--experiment", "a", status=1)
    assert "sent 0 points" in replay(box, ".", "--tensorboard")
