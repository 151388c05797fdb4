"""What each tracker makes of each kind of point. One hub sends them all, from a site for each test."""

import contextlib
import json
import random
import uuid
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import pbbackend as pb
from pbbackend.testing import Collector
from pbbackend.tracking import (
    AnalyticsDataType,
    MetricsSink,
    MLflowReceiver,
    MLflowWriter,
    TBWriter,
    TensorBoardReceiver,
    WandBReceiver,
    WandBWriter,
    read_metrics,
)
from pbbackend.tracking.runs import scope
from support.tracking import MLflowRuns, WandBRun, events, pixels, tensorboard_scalars, tensorboard_tensor

AWKWARD_TAGS = [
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


def write_each_type():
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


def write_extreme_values():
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


def write_awkward_tags():
    for number, tag in enumerate(AWKWARD_TAGS):
        TBWriter().add_scalar(tag, number, 1)
        TBWriter().add_image(f"{tag}!", np.full((2, 2), number, np.uint8), 1)


def images():
    rgba = np.random.default_rng(0).integers(0, 256, (4, 6, 4), np.uint8)
    rgb, grey = rgba[..., :3], rgba[..., :1].repeat(3, 2)
    chw = torch.from_numpy(rgb).permute(2, 0, 1)
    return {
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


def write_images():
    for tag, (image, dataformats, _) in images().items():
        TBWriter().add_image(tag, image, 3, dataformats=dataformats)


def write_one_tag_as_three_types():
    for step in range(2):
        TBWriter().add_scalar("gate", step, step)
        TBWriter().add_histogram("gate", [0, step], step)
        TBWriter().add_image("gate", [[0.5]], step)
        TBWriter().add_scalar("gate/histogram", -step, step)


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]


class Sent(NamedTuple):
    path: Path
    flow: MLflowRuns
    wandb: WandBRun
    warnings: list[str]
    has_drawn: bool


@pytest.fixture(scope="module")
def sent(tmp_path_factory, store):
    folder, name, log, before = tmp_path_factory.mktemp("every"), uuid.uuid4().hex, Collector(), generators()
    path = folder / "run" / "metrics.jsonl"
    receivers = [
        TensorBoardReceiver(path.parent / "tensorboard"),
        MLflowReceiver(store, name=name),
        WandBReceiver("tests"),
    ]
    writes = write_each_type, write_extreme_values, write_awkward_tags, write_images, write_one_tag_as_three_types
    (folder / "working").mkdir()
    with contextlib.chdir(folder / "working"), pb.LogHub([MetricsSink(path, receivers), log]) as hub:
        for client, write in enumerate(writes, 4):
            with scope(round=1, client=client):
                write()
        hub.close(timeout_s=None)
    has_drawn = generators() != before
    return Sent(path, MLflowRuns(store, name), WandBRun(path.parent), log.messages, has_drawn)


def of_site(series, site):
    return {name: points for (each, name), points in series.items() if each == site}


def test_each_type_arrives(sent, tmp_path):
    path, flow, wandb, *_ = sent
    first_time = next(read_metrics(path)).time
    board = events(path.parent / "tensorboard" / "client-4")
    assert [(each.step, each.value) for each in board.Scalars("loss")] == [(5, 1.25), (2, 0.5)]
    assert board.Scalars("loss")[0].wall_time == first_time
    histogram = board.Histograms("weights")[0].histogram_value
    assert (histogram.num, histogram.bucket_limit, histogram.bucket) == (4, [0, 2, 4], [0, 3, 1])
    assert tensorboard_tensor(board, "matrix").tolist() == [[1, 0], [0, 1]]
    texts = [tensorboard_tensor(board, tag)[0] for tag in ("note/text_summary", "parameters/lr", "tags/owner")]
    assert texts == ["é 2".encode(), b"0.1", b"me"]

    run = flow.runs["client-4"]
    assert of_site(flow.scalars(), "client-4") == {"loss": [(2, 0.5), (5, 1.25)]}
    assert run.data.params == {"lr": "0.1", "changing": "5", "long": "x" * 5000}
    assert (run.data.tags["owner"], run.data.tags["mlflow.parentRunId"]) == ("me", flow.runs["server"].info.run_id)
    assert {each.info.status for each in flow.runs.values()} == {"FINISHED"}
    assert json.loads(flow.artifact("client-4", "histograms/weights/5.json", tmp_path).read_text())["counts"] == [3, 1]
    assert flow.artifact("client-4", "texts/note/2.txt", tmp_path).read_text("utf-8") == "é 2"
    assert flow.artifact("client-4", "notes/readme.md", tmp_path).read_text() == "# Notes"
    assert np.load(flow.artifact("client-4", "tensors/matrix/5.npy", tmp_path)).tolist() == [[1, 0], [0, 1]]
    assert flow.artifact("client-4", "models/net/2.safetensors", tmp_path).is_file()

    series = wandb.series()
    assert series["client-4", "loss"] == [(5, 1.25), (2, 0.5)]
    assert wandb.rows[0]["_timestamp"] == first_time
    assert series["client-4", "weights"][0][1] == {"_type": "histogram", "values": [3, 1], "bins": [0, 2, 4]}
    assert series["client-4", "note"] == [(5, "é 5"), (2, "é 2")]
    assert (wandb.config["client-4/lr"], wandb.config["tags/client-4/owner"]) == (0.1, "me")


def test_each_type_that_a_tracker_lacks_is_reported_once_and_no_value_is(sent):
    assert sorted((message.partition("(")[0], message.split(") ")[1].split(":")[0]) for message in sent.warnings) == [
        ("MLflowReceiver", "keeps the first value of 'changing'"),
        ("TensorBoardReceiver", "does not support the type model"),
        ("WandBReceiver", "does not support the type model"),
        ("WandBReceiver", "does not support the type tensor"),
    ]
    assert sent.flow.runs["client-5"].data.params["empty"] == ""  # It follows the extreme values.


def test_no_receiver_draws_from_the_generators_that_a_run_seeds(sent):
    assert not sent.has_drawn


def test_awkward_names_stay_apart_and_inside_their_folders(sent, tmp_path):
    path, flow, wandb, *_ = sent
    expected = [[(1, number)] for number in range(len(AWKWARD_TAGS))]
    board = of_site(tensorboard_scalars(path.parent / "tensorboard"), "client-6")
    assert board == dict(zip(AWKWARD_TAGS, expected, strict=True))
    in_mlflow = of_site(flow.scalars(), "client-6")
    assert (sorted(in_mlflow.values()), in_mlflow["acc_1"]) == (expected, [(1, 1)])
    assert [
        each for each in of_site(wandb.series(), "client-6").values() if not isinstance(each[0][1], dict)
    ] == expected
    for folder in flow.artifact("client-6", "images", tmp_path), wandb.folders[0] / "files/media/images/client-6":
        assert sorted(pixels(file)[0, 0, 0] for file in folder.rglob("*.png")) == list(range(len(AWKWARD_TAGS)))
    assert sorted(each.name for each in path.parents[1].iterdir()) == ["run", "working"]
    assert list((path.parents[1] / "working").iterdir()) == []


def test_types_that_share_a_tag_are_series_of_their_own(sent):
    found = events(sent.path.parent / "tensorboard/client-8").Tags()
    names = {"scalars": ["gate", "gate/histogram/scalar"], "histograms": ["gate/histogram"], "images": ["gate/image"]}
    assert {kind: found[kind] for kind in names} == names
    in_wandb = of_site(sent.wandb.series(), "client-8")
    assert {name: len(points) for name, points in in_wandb.items()} == {
        name: 2 for each in names.values() for name in each
    }
    assert in_wandb["gate"] == of_site(sent.flow.scalars(), "client-8")["gate"] == [(0, 0), (1, 1)]


def test_every_kind_of_image_has_the_expected_pixels_in_every_tracker(sent, tmp_path):
    path, flow, wandb, *_ = sent
    board = events(path.parent / "tensorboard/client-7")
    for tag, (*_, expected) in images().items():
        [event], [(_, media)] = board.Images(tag), wandb.series()["client-7", tag]
        assert (event.height, event.width) == expected.shape[:2]
        for png in (
            event.encoded_image_string,
            flow.artifact("client-7", f"images/{tag}/3.png", tmp_path),
            wandb.file(media),
        ):
            np.testing.assert_array_equal(pixels(png), expected, tag)
