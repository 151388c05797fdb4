"""TBWriter in the place of torch's SummaryWriter."""

import inspect
import io
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.tensorboard import SummaryWriter

import pbbackend as pb
from pbbackend.tracking import MetricsSink, TBWriter, TensorBoardReceiver, read_metrics
from support.tracking import events, pixels


@pytest.mark.parametrize("method", ["__init__", *(name for name in vars(SummaryWriter) if not name.startswith("_"))])
def test_it_has_each_method_with_its_signature(method):
    ours, theirs = (inspect.signature(getattr(kind, method)).parameters.values() for kind in (TBWriter, SummaryWriter))
    positional = [(each.name, each.default) for each in ours if each.kind != each.KEYWORD_ONLY]
    assert positional == [(each.name, each.default) for each in theirs]


def write_what_only_tensorboard_shows(writer):
    labels, scores = torch.tensor([0, 1, 1]), torch.tensor([0.2, 0.9, 0.4])
    writer.add_audio("sound", torch.linspace(-1, 1, 50), 3, sample_rate=8000)
    writer.add_pr_curve("pr", labels, scores, 4, num_thresholds=5)
    writer.add_pr_curve_raw("raw", *[np.arange(3)] * 6, 5, num_thresholds=3)
    writer.add_mesh("mesh", torch.eye(3)[None], faces=torch.tensor([[[0, 1, 2]]]), global_step=6)
    writer.add_custom_scalars_marginchart(["a", "b", "c"], title="margin")
    for step in 1, 2:
        writer.add_embedding(torch.eye(3) * step, ["a", "b", "c"], torch.ones(3, 1, 2, 2), step, tag="words")
    writer.add_hparams({"lr": 0.1}, {"accuracy": 0.5}, run_name="trial", global_step=7)


def summaries(run):
    found = (event for file in run.glob("events.*") for event in LegacyEventFileLoader(str(file)).Load())
    return [(event.step, value) for event in found for value in event.summary.value]


def test_tensorboard_gets_what_torchs_writer_gives_it(path, tmp_path, log):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours/server"
    with SummaryWriter(theirs) as writer:
        write_what_only_tensorboard_shows(writer)
    with pb.LogHub([MetricsSink(path, [TensorBoardReceiver(ours.parent)]), log]):
        write_what_only_tensorboard_shows(TBWriter())
        TBWriter().add_graph(torch.nn.Linear(2, 2), torch.ones(1, 2))
        TBWriter().add_video("sound", torch.arange(3.0).view(1, 3, 1, 1, 1).expand(2, 3, 3, 4, 5), 8)
    *same, parameter, scalar, (_, video) = summaries(ours)
    assert same == summaries(theirs)
    assert (parameter[1].tag, scalar[1].tag) == ("parameters/trial/lr", "trial/accuracy")
    assert summaries(ours / "trial") == summaries(theirs / "trial")
    files = [each.relative_to(theirs) for each in theirs.rglob("*.*") if not each.name.startswith("events.")]
    assert len(files) == 7
    assert [(ours / each).read_bytes() for each in files] == [(theirs / each).read_bytes() for each in files]
    assert any("Linear" in node.name for node in events(ours).Graph().node)
    with Image.open(io.BytesIO(video.image.encoded_image_string)) as gif:
        assert (video.tag, gif.n_frames, gif.size) == ("sound/video", 3, (10, 4))
    assert log.messages == []


def test_figures_and_boxes_are_images(points):
    figure = Figure(figsize=(2, 1), dpi=10, facecolor="blue")
    TBWriter().add_figure("one", figure, 1)
    TBWriter().add_figure("two", [figure, figure], 1)
    TBWriter().add_image_with_boxes("boxes", torch.zeros(3, 40, 40), torch.tensor([[5, 5, 35, 35]]), labels="a")
    one, two, boxes = (pixels(point.value) for point in points())
    assert (one.shape, two.shape, one[0, 0].tolist()) == ((10, 20, 3), (10, 40, 3), [0, 0, 255])
    assert (boxes[5, 20].tolist(), boxes[30, 30].tolist()) == ([255, 0, 0], [0, 0, 0])


def test_a_raw_histogram_keeps_its_buckets_unless_they_are_too_many(points):
    TBWriter().add_histogram_raw("few", 0, 3, 4, 5, 11, [1, math.inf], [3, 1])
    TBWriter().add_histogram_raw("many", 0, 999, 1000, 0, 0, range(1000), [1] * 1000)
    few, many = (point.value for point in points())
    assert (few["edges"], few["counts"], few["sum_squares"]) == ([0, 1, 1e300], [3, 1], 11)
    assert many["counts"] == [2] * 500


def test_log_dir_is_a_folder_once_it_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    named, unnamed = TBWriter(Path("a/b")), TBWriter(comment="-mine")
    assert list(tmp_path.iterdir()) == []
    assert (named.log_dir, Path("a/b").is_dir()) == ("a/b", True)
    assert Path(unnamed.get_logdir()).match("runs/*-mine")


def test_writers_for_different_folders_keep_their_curves_apart(hub, path):
    for step in range(2):
        for folder in "runs/train", "runs/val":
            TBWriter(folder).add_scalar("loss", step)
    TBWriter("runs/val").add_text("note", "only here")
    assert hub.flush()
    found = [(point.tag, point.step) for point in read_metrics(path)]
    assert found == [("loss", 0), ("loss/val", 0), ("loss", 1), ("loss/val", 1), ("note", 0)]


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda w: w.add_figure("a", "plot.png"), "expected a figure of matplotlib's, not str"),
        (lambda w: w.add_video("a", np.ones((2, 3, 4, 4))), "shape (2, 3, 4, 4) is not a video"),
        (lambda w: w.add_image_with_boxes("a", np.ones((3, 4, 4)), np.ones((1, 4)), labels=[]), "but 0 labels"),
        (lambda w: w.add_histogram_raw("a", 0, 1, 1, 1, 1, [1, 2], [1]), "a count for each limit"),
        (lambda w: w.add_hparams({"lr": 1}, {"accuracy": "high"}), "'hparams/accuracy'"),
    ],
)
def test_a_bad_call_is_refused_by_name_and_sends_nothing(points, call, says):
    with pytest.raises(pb.Error, match=re.escape(says)):
        call(TBWriter())
    assert points() == []
