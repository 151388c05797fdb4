import contextlib
import json
import os
import random
import shutil
import sys
import threading

import numpy as np
import pytest

import pbbackend as pb
from pbbackend.tracking import (
    AnalyticsDataType,
    MetricsSink,
    MLflowWriter,
    TBWriter,
    TensorBoardReceiver,
    WandBReceiver,
    WandBWriter,
    read_metrics,
)
from pbbackend.tracking.runs import scope
from support.logs import until
from support.tracking import (
    MLflowRuns,
    WandBRun,
    client_processes,
    events,
    pixels,
    tensorboard_scalars,
    tensorboard_tensor,
)


@contextlib.contextmanager
def sending(path, receivers, *sinks):
    hub = pb.LogHub([MetricsSink(path, receivers), *sinks]).start()
    try:
        yield hub
    finally:
        hub.close(timeout_s=None)


def test_each_type_arrives_or_is_reported_once(path, all_receivers, store, name, log, tmp_path):
    import torch

    generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    with sending(path, all_receivers, log), scope(round=1, client=4):
        for step in 5, 2:
            WandBWriter().log({"loss": step / 4}, step)
            TBWriter().add_histogram("weights", [0, 1, 1, 4], step, bins=2)
            TBWriter().add_text("note", f"é {step}", step)
            TBWriter().add_tensor("matrix", torch.eye(2, dtype=torch.float16), step)
            TBWriter().write("net", {"w": torch.ones(2)}, AnalyticsDataType.MODEL, step)
            MLflowWriter().log_params({"lr": 0.1, "changing": step, "long": "x" * 10_000})
        TBWriter().add_image("picture", [[0.0, 1.0]], 1)
        MLflowWriter().set_tag("owner", "me")
        MLflowWriter().log_text("# Notes", "notes/readme.md")
    # A run seeds these for users' code, so a draw by a receiver would change its weights.
    assert (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]) == generators
    first_time = next(read_metrics(path)).time

    board = events(path.parent / "tensorboard" / "client-4")
    assert [(each.step, each.value) for each in board.Scalars("loss")] == [(5, 1.25), (2, 0.5)]
    assert board.Scalars("loss")[0].wall_time == first_time
    histogram = board.Histograms("weights")[0].histogram_value
    assert (histogram.num, histogram.bucket_limit, histogram.bucket) == (4, [0, 2, 4], [0, 3, 1])
    assert tensorboard_tensor(board, "matrix").tolist() == [[1, 0], [0, 1]]
    texts = [tensorboard_tensor(board, tag)[0] for tag in ("note/text_summary", "parameters/lr", "tags/owner")]
    assert texts == ["é 2".encode(), b"0.1", b"me"]

    flow = MLflowRuns(store, name)
    run = flow.runs["client-4"]
    assert flow.scalars() == {("client-4", "loss"): [(2, 0.5), (5, 1.25)]}
    assert run.data.params == {"lr": "0.1", "changing": "5", "long": "x" * 5000}
    assert (run.data.tags["owner"], run.data.tags["mlflow.parentRunId"]) == ("me", flow.runs["server"].info.run_id)
    assert {each.info.status for each in flow.runs.values()} == {"FINISHED"}
    assert json.loads(flow.artifact("client-4", "histograms/weights/5.json", tmp_path).read_text())["counts"] == [3, 1]
    assert flow.artifact("client-4", "texts/note/2.txt", tmp_path).read_text("utf-8") == "é 2"
    assert flow.artifact("client-4", "notes/readme.md", tmp_path).read_text() == "# Notes"
    assert np.load(flow.artifact("client-4", "tensors/matrix/5.npy", tmp_path)).tolist() == [[1, 0], [0, 1]]
    assert flow.artifact("client-4", "models/net/2.safetensors", tmp_path).is_file()

    wandb = WandBRun(path.parent)
    series = wandb.series()
    assert series["client-4", "loss"] == [(5, 1.25), (2, 0.5)]
    assert wandb.rows[0]["_timestamp"] == first_time
    assert series["client-4", "weights"][0][1] == {"_type": "histogram", "values": [3, 1], "bins": [0, 2, 4]}
    assert series["client-4", "note"] == [(5, "é 5"), (2, "é 2")]
    assert (wandb.config["client-4/lr"], wandb.config["tags/client-4/owner"]) == (0.1, "me")
    assert sys.modules["wandb"].run is None

    assert sorted((message.partition("(")[0], message.split(") ")[1].split(":")[0]) for message in log.messages) == [
        ("MLflowReceiver", "keeps the first value of 'changing'"),
        ("TensorBoardReceiver", "does not support the type model"),
        ("WandBReceiver", "does not support the type model"),
        ("WandBReceiver", "does not support the type tensor"),
    ]


def test_no_value_that_a_writer_accepts_blocks_a_receiver(path, all_receivers, log):
    with sending(path, all_receivers, log):
        for value in 1e308, -np.inf, np.nan, 5e-324:
            TBWriter().add_scalar("scalar", value, 2**63 - 1)
            TBWriter().add_scalar("scalar", value)
            TBWriter().add_histogram("histogram", [value, -value, 1])
            MLflowWriter().set_tag("tag", {"nested": [value, None, "\ud800\0"]})
        for dtype in bool, np.int8, np.uint16, np.uint64, ">f4", np.longdouble:
            TBWriter().add_tensor("tensor", np.ones((2, 3), dtype).T)
        TBWriter().add_tensor("empty", np.ones((0, 3)), walltime=0)
        TBWriter().add_tensor("0-d", 1.0)
        TBWriter().add_text("\0\n", "")
        MLflowWriter().log_params({"none": None, "empty": "", "set": {1}, "object": object()})
    assert ["does not support the type tensor" in message for message in log.messages] == [True]


def test_awkward_names_stay_apart_and_inside_their_folders(
    path, all_receivers, store, name, log, tmp_path, monkeypatch
):
    tags = [
        "acc@1",
        "acc_1",
        "time(s)",
        "../x",
        "n" * 300,
        "n" * 301,
        "../../../../../../../x",
        "a//b/",
        ".",
        "é*" * 200,
    ]
    (working := tmp_path / "working").mkdir()
    monkeypatch.chdir(working)
    with sending(path, all_receivers, log):
        for number, tag in enumerate(tags):
            TBWriter().add_scalar(tag, number, 1)
            TBWriter().add_image(f"{tag}!", np.full((2, 2), number, np.uint8), 1)
    expected = [[(1, number)] for number in range(len(tags))]
    flow, wandb = MLflowRuns(store, name), WandBRun(path.parent)
    assert tensorboard_scalars(path.parent / "tensorboard") == {
        ("server", tag): each for tag, each in zip(tags, expected, strict=True)
    }
    assert sorted(flow.scalars().values()) == expected
    assert flow.scalars()["server", "acc_1"] == [(1, 1)]
    assert [each for each in wandb.series().values() if not isinstance(each[0][1], dict)] == expected
    for folder in flow.artifact("server", "images", path.parent), wandb.folders[0] / "files/media/images/server":
        assert sorted(pixels(file)[0, 0, 0] for file in folder.rglob("*.png")) == list(range(len(tags)))
    assert (sorted(each.name for each in tmp_path.iterdir()), list(working.iterdir())) == (["run", "working"], [])
    assert log.messages == []


def test_every_kind_of_image_has_the_expected_pixels_in_every_tracker(path, all_receivers, store, name, tmp_path):
    import torch

    rgba = np.random.default_rng(0).integers(0, 256, (4, 6, 4), np.uint8)
    rgb, grey = rgba[..., :3], rgba[..., :1].repeat(3, 2)
    chw = torch.from_numpy(rgb).permute(2, 0, 1)
    cases = {
        "hw": (rgba[..., 0], "HW", grey),
        "hwc": (rgb, "HWC", rgb),
        "chw": (chw, "CHW", rgb),
        "one-channel": (chw[:1], "CHW", grey),
        "rgba": (rgba, "HWC", rgba),
        "nchw": (torch.stack([chw, 255 - chw]), "NCHW", np.hstack([rgb, 255 - rgb])),
        "nhwc": (np.stack([rgb, grey]), "NHWC", np.hstack([rgb, grey])),
        "float": (chw / 255, "CHW", rgb),
        "requires-grad": ((chw / 255).requires_grad_(), "CHW", rgb),
        "bf16": (((chw > 99) * 0.5).bfloat16(), "CHW", (rgb > 99) * 127),
    }
    with sending(path, all_receivers):
        for tag, (image, dataformats, _) in cases.items():
            TBWriter().add_image(tag, image, 3, dataformats=dataformats)
    board, flow, wandb = events(path.parent / "tensorboard/server"), MLflowRuns(store, name), WandBRun(path.parent)
    for tag, (*_, expected) in cases.items():
        [event], [(_, media)] = board.Images(tag), wandb.series()["server", tag]
        assert (event.height, event.width) == expected.shape[:2]
        for png in (
            event.encoded_image_string,
            flow.artifact("server", f"images/{tag}/3.png", tmp_path),
            wandb.file(media),
        ):
            np.testing.assert_array_equal(pixels(png), expected, tag)


def start_many_clients(box, count, *, tensorboard=False, mlflow=None, wandb=None, name="run"):
    """It may open 256 descriptors. After 10 clients and after all, it says its number of threads and waits."""
    return box.start(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        from pathlib import Path
        from pbbackend.tracking import MetricsSink, TBWriter, runs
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
    """)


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
    program, counts = start_many_clients(box, 300, mlflow=store, name=name), []
    for _ in range(2):
        host_threads = program.hear()
        [child] = client_processes(program.pid)
        counts.append([host_threads, *(len(os.listdir(f"/proc/{child}/{what}")) for what in ("task", "fd"))])
        program.tell()
    assert program.finish().stderr == ""
    assert all(many <= few for few, many in zip(*counts, strict=True)), counts
    latest = {site: run.data.metrics for site, run in MLflowRuns(store, name).runs.items()}
    assert latest == {"server": {}} | {f"client-{client}": {"loss": client} for client in range(300)}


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


def test_a_project_that_wandb_would_refuse_is_refused_at_once():
    with pytest.raises(ValueError, match="'team/project'"):
        WandBReceiver("team/project")


def replay(box, *arguments, status=0):
    return box.command(sys.executable, "-m", "pbbackend", "replay", *arguments).finish(status).stderr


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
    assert "sent 0 points" in replay(box, ".", "--tensorboard")
