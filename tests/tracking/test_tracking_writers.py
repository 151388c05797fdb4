import logging
import math
import os
import re

import numpy as np
import pytest
import safetensors.numpy

import pbbackend as pb
from pbbackend.tracking import (
    AnalyticsDataType,
    LogWriter,
    LogWriterName,
    MetricsSink,
    MLflowWriter,
    TBWriter,
    WandBWriter,
    read_metrics,
)
from support.tracking import pixels


def brief(points):
    return [(point.type, point.tag, point.value, point.step) for point in points]


def test_each_writer_has_the_methods_of_its_tracker(points):
    with TBWriter("ignored") as board:
        board.add_scalars("loss", {"train": 1, "test": 2}, 3)
        board.add_text("note", "hi", 4)
    flow = MLflowWriter()
    flow.log_metric("a", 1, 5)
    flow.log_metrics({"b": 2}, 6)
    flow.log_param("lr", 0.1)
    flow.log_params({"layers": (2, np.int64(3))})
    flow.set_tag("owner", "me")
    flow.set_tags({"team": "us"})
    flow.log_text("text", "notes/a.md")
    WandBWriter().log({"c": 3, "val": {"acc": 0.5}}, step=7)
    assert brief(points()) == [
        ("scalar", "loss/train", 1.0, 3),
        ("scalar", "loss/test", 2.0, 3),
        ("text", "note", "hi", 4),
        ("scalar", "a", 1.0, 5),
        ("scalar", "b", 2.0, 6),
        ("parameter", "lr", 0.1, None),
        ("parameter", "layers", [2, 3], None),
        ("tag", "owner", "me", None),
        ("tag", "team", "us", None),
        ("text", "notes/a.md", "text", 0),
        ("scalar", "c", 3.0, 7),
        ("scalar", "val.acc", 0.5, 7),
    ]


def test_a_custom_writer_needs_only_a_name(points):
    import torch

    class Mine(LogWriter):
        def get_writer_name(self):
            return LogWriterName.MLFLOW

    with pytest.raises(TypeError, match="abstract"):
        LogWriter()
    writer, layer = Mine(), torch.nn.Linear(2, 1)
    assert writer.get_default_metric_data_type() is AnalyticsDataType.METRICS
    assert TBWriter().get_default_metric_data_type() is AnalyticsDataType.SCALARS
    writer.write("init", {"seed": 1}, AnalyticsDataType.INIT_DATA)
    record = logging.makeLogRecord({"msg": "n=%d", "args": (3,), "levelname": "INFO"})
    writer.write("log", record, AnalyticsDataType.LOG_RECORD, 2)
    writer.write("net", layer, AnalyticsDataType.MODEL, 1)
    *others, model = points()
    assert brief(others) == [("parameter", "seed", 1, None), ("text", "log", "INFO n=3", 2)]
    assert safetensors.numpy.load_file(model.value)["weight"].tolist() == layer.weight.tolist()


def test_a_scalar_is_any_one_number(points):
    import torch

    values = [2, True, np.float32(0.5), np.array(3), torch.tensor(0.25, requires_grad=True), torch.ones(1).bfloat16()]
    for value in [*values, math.inf, -math.inf, 0.1 + 0.2, math.nan]:
        TBWriter().add_scalar("x", value, np.int64(1))
    *found, last = (point.value for point in points())
    assert found == [2, 1, 0.5, 3, 0.25, 1, math.inf, -math.inf, 0.1 + 0.2]
    assert math.isnan(last)
    with pytest.raises(ValueError, match=re.escape("shape (2, 3)")):
        TBWriter().add_scalar("x", torch.ones(2, 3), 1)


def test_a_missing_step_follows_the_last_of_its_series(points):
    for tag, step in ("a", None), ("a", None), ("b", None), ("a", 10), ("a", None), ("b", 2**63 - 1):
        TBWriter().add_scalar(tag, 1.0, step)
    assert [point.step for point in points()] == [0, 1, 0, 10, 11, 2**63 - 1]


def test_walltime_replaces_the_time_of_the_call(points):
    TBWriter().add_scalar("a", 1.0, 1, walltime=1234.5)
    assert points()[0].time == 1234.5


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda w: w.add_scalar(3, 1.0, 1), TypeError, "tag must be text, not int"),
        (lambda w: w.add_scalar(["a"], 1.0, 1), TypeError, "tag must be text, not list"),
        (lambda w: w.add_scalar("", 1.0, 1), ValueError, "tag must have 1 to"),
        (lambda w: w.add_scalar("a\ud800", 1.0, 1), ValueError, "not valid Unicode"),
        (lambda w: w.add_scalar("a", 1.0, 1.5), TypeError, "'a': the step must be an integer or None, not float"),
        (lambda w: w.add_scalar("a", 1.0, True), TypeError, "not bool"),
        (lambda w: w.add_scalar("a", 1.0, -1), ValueError, "the step is -1"),
        (lambda w: w.add_scalar("a", 1.0, 2**63), ValueError, "the step is 9223372036854775808"),
        (lambda w: w.add_scalar("a", "1.0", 1), TypeError, "must be a number, not str"),
        (lambda w: w.add_scalar("a", 1j, 1), TypeError, "not complex"),
        (lambda w: w.add_scalar("a", np.ones((2, 3)), 1), ValueError, "shape (2, 3)"),
        (lambda w: w.add_scalar("a", np.ones(0), 1), ValueError, "shape (0,)"),
        (lambda w: w.add_scalar("a", 1.0, 1, walltime=-5), ValueError, "walltime is -5"),
        (lambda w: w.add_scalars("a", {"good": 1, "bad": None}, 1), TypeError, "'a/bad'"),
        (lambda w: w.add_scalars("a", [1], 1), TypeError, "expected a mapping"),
        (lambda w: w.add_text("a", 5), TypeError, "expected text, not int"),
        (lambda w: w.add_image("a", np.ones((2, 8, 8))), ValueError, "shape (2, 8, 8) as CHW has 2 channels"),
        (lambda w: w.add_image("a", np.ones((8, 8, 3))), ValueError, "shape (8, 8, 3)"),
        (lambda w: w.add_image("a", np.ones((2, 3, 8, 8))), ValueError, "shape (2, 3, 8, 8)"),
        (lambda w: w.add_images("a", np.ones((0, 3, 8, 8))), ValueError, "shape (0, 3, 8, 8)"),
        (lambda w: w.add_image("a", np.ones((8, 8)), dataformats="XY"), ValueError, "dataformats is 'XY'"),
        (lambda w: w.add_image("a", "cat.png"), TypeError, "not str"),
        (lambda w: w.add_histogram("a", []), ValueError, "shape is (0,)"),
        (lambda w: w.add_histogram("a", [1, 2], bins="some"), ValueError, "bins='some'"),
        (lambda w: w.add_histogram("a", [1, 2], bins=0), ValueError, "bins=0"),
        (lambda w: w.add_tensor("a", [[1], [1, 2]]), TypeError, "cannot read the list"),
        (lambda w: w.add_tensor("a", np.zeros(64 << 20, np.uint8)), ValueError, "takes 67,108,992 bytes"),
        (lambda w: w.write("a", 1, "SCALAR"), TypeError, "AnalyticsDataType, not str"),
    ],
)
def test_a_bad_call_raises_in_the_caller_and_sends_nothing(points, call, error, says):
    with pytest.raises(error, match=re.escape(says)) as raised:
        call(TBWriter())
    assert isinstance(raised.value, pb.Error)
    assert points() == []


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.0, 0.5, 1.0], [0, 127, 255]),
        ([-1.0, 0.0, 3.0], [0, 63, 255]),
        ([math.nan, 0.5, math.inf], [0, 127, 255]),
        ([math.nan, 10.0, 20.0], [0, 0, 255]),
        ([-1e308, 0.0, 1e308], [0, 127, 255]),
        ([7.0, 7.0, 7.0], [255, 255, 255]),
        ([False, True, False], [0, 255, 0]),
        (np.array([0, 1, 9], np.uint8), [0, 1, 9]),
    ],
)
def test_pixels_are_scaled_by_their_finite_range(points, values, expected):
    TBWriter().add_image("a", np.array([values]), dataformats="HW")
    assert pixels(points()[0].value).tolist() == [[[level] * 3 for level in expected]]


def test_a_batch_has_eight_columns_and_spare_cells_do_not_shift_the_scale(points):
    import torch

    TBWriter().add_images("a", torch.arange(10.0, 20.0).view(10, 1, 1, 1).expand(10, 1, 2, 3))
    grid = pixels(points()[0].value)
    assert grid.shape == (4, 24, 3)
    assert grid[::2, ::3, 0].ravel().tolist() == [int(i / 9 * 255) for i in range(10)] + [0] * 6


def test_a_histogram_counts_nan_and_infinities_apart(points):
    import torch

    TBWriter().add_histogram("a", torch.tensor([0, 1, 1, 4, math.nan, math.inf, math.inf, -math.inf]), bins=2)
    TBWriter().add_histogram("same", np.full(3, 1e20))
    TBWriter().add_histogram("none", [math.nan])
    TBWriter().add_histogram("merged", range(100), bins=100, max_bins=4)
    mixed, same, none, merged = (point.value for point in points())
    finite = {"edges": [0, 2, 4], "counts": [3, 1], "min": 0, "max": 4, "sum": 6, "sum_squares": 18}
    assert mixed == finite | {"nan": 1, "posinf": 2, "neginf": 1}
    assert (same["counts"], sum(none["counts"]), none["nan"], merged["counts"]) == ([3], 0, 1, [25] * 4)


def test_a_named_sender_gets_the_points_whichever_hub_is_current(hub, points, tmp_path):
    with pb.LogHub([MetricsSink(tmp_path / "newer.jsonl")]):
        MLflowWriter(metrics_sender_id=hub.name).log_metric("named", 1)
        MLflowWriter().log_metric("default", 1)
    assert [point.tag for point in points()] == ["named"]
    assert [point.tag for point in read_metrics(tmp_path / "newer.jsonl")] == ["default"]


def test_a_sender_can_be_the_name_that_its_hub_was_given(tmp_path):
    name = f"sender-{os.urandom(8).hex()}"
    with pb.LogHub([MetricsSink(tmp_path / "named.jsonl")], name=name), pb.LogHub([pb.FileSink(tmp_path / "new.log")]):
        MLflowWriter(metrics_sender_id=name).log_metric("named", 1)
    assert [point.tag for point in read_metrics(tmp_path / "named.jsonl")] == ["named"]


def test_a_sender_that_does_not_exist_is_an_error_that_names_it():
    with pytest.raises(pb.HubError, match="'my-sender'"):
        TBWriter(metrics_sender_id="my-sender")


def test_with_nowhere_to_write_a_writer_says_so_once(box):
    done = box.run("""
        from pbbackend.tracking import MetricsSink, TBWriter
        def write():
            for step in range(3):
                TBWriter().add_scalar("a", 1.0, step)
                TBWriter().add_text("b", "text", step)
        write()
        with pb.LogHub([pb.ConsoleSink()]):
            write()
        with pb.LogHub([MetricsSink("metrics.jsonl")]):
            write()
        assert not {"numpy", "torch", "PIL", "tensorboard", "mlflow", "wandb"} & sys.modules.keys()
    """)
    no_hub, no_sink = done.stderr.splitlines()
    assert "there is no hub" in no_hub
    assert "the hub has no MetricsSink" in no_sink
    assert len(list(read_metrics(box / "metrics.jsonl"))) == 6


@pytest.mark.parametrize(
    ("extra", "call"),
    [
        ("tensorboard", "TensorBoardReceiver('made')"),
        ("tensorboard", "SummaryRecord('made')"),
        ("mlflow", "MLflowReceiver('sqlite:///made')"),
        ("wandb", "WandBReceiver('made')"),
    ],
)
def test_a_missing_extra_gives_the_install_command(box, extra, call):
    message = box.ask(f"""
        sys.modules[{extra!r}] = None
        from pbbackend.tracking import *
        try:
            {call}
        except pb.ConfigError as error:
            say(str(error))
    """)
    assert message.endswith(f"pip install '.[{extra}]'")
    assert not (box / "made").exists()
