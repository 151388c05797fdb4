import re

import numpy as np
import pytest

from pbbackend.tracking import SummaryRecord, read_metrics
from support.logs import lines
from support.tracking import events, pixels, tensorboard_tensor


def test_with_a_folder_it_writes_tensorboard_files_and_needs_no_hub(tmp_path):
    import torch

    with SummaryRecord(tmp_path / "new", file_prefix="mine", file_suffix="_x") as summary:
        for step, count in (1, 2), (2, 9):
            summary.add_values([{"name": "x1[:Image]", "data": torch.rand(count, 3, 8, 8)}])
            summary.add_value("scalar", "loss", torch.tensor(step / 2))
            summary.add_value("tensor", "t[:Tensor]", torch.tensor([step, 0]))
            summary.add_value("histogram", "h", torch.arange(5.0))
            assert summary.record(step)
        assert summary.flush()
        read = events(tmp_path / "new")
    assert [pixels(each.encoded_image_string).shape for each in read.Images("x1")] == [(8, 16, 3), (16, 64, 3)]
    assert [(each.step, each.value) for each in read.Scalars("loss")] == [(1, 0.5), (2, 1.0)]
    assert tensorboard_tensor(read, "t").tolist() == [2, 0]
    assert read.Histograms("h")[0].histogram_value.num == 5
    [file] = (tmp_path / "new").iterdir()
    assert re.fullmatch(r"mine\.out\.tfevents\..*_x", file.name)
    assert summary.record(3) is False


def test_with_a_folder_it_leaves_the_hub_alone(points, tmp_path):
    with SummaryRecord(tmp_path / "own") as summary:
        summary.add_value("scalar", "a", 1)
        summary.record(1)
    assert (len(events(tmp_path / "own").Scalars("a")), points()) == (1, [])


@pytest.mark.usefixtures("hub")
def test_without_a_folder_a_step_goes_to_the_hub_as_it_was_when_added(path):
    import torch

    value = torch.tensor(1.0)
    with SummaryRecord() as summary:
        summary.add_value("scalar", "a", 0)
        summary.add_value("scalar", "a", value)
        value += 1
        summary.record(4)
        summary.record(5)
        summary.add_value("scalar", "never recorded", 0)
    assert [(point.tag, point.value, point.step) for point in read_metrics(path)] == [("a", 1.0, 4)]


def test_a_flush_in_another_process_waits_for_the_hub(box):
    hub, environment = box.start_hub("[__import__('pbbackend.tracking').tracking.MetricsSink('metrics.jsonl')]")
    hub.freeze()
    writer = box.start(
        """
        from pbbackend.tracking import SummaryRecord
        summary = SummaryRecord()
        summary.add_value("scalar", "a", 1)
        summary.record(1)
        say(summary.flush(timeout_s=0.05))
        say(summary.flush(timeout_s=None))
        """,
        env=environment,
    )
    assert writer.hear() is False
    hub.thaw()
    assert writer.hear() is True
    assert len(lines(box / "metrics.jsonl")) == 1
    hub.tell()
    hub.finish()


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda s: s.add_value("image", "a", np.ones((2, 5, 8, 8))), "shape (2, 5, 8, 8) as NCHW has 5 channels"),
        (lambda s: s.add_value("audio", "a", 1), "the plugin is 'audio'"),
        (lambda s: s.add_value("scalar", "a[:Image]", 1), "does not match"),
        (lambda s: s.add_values([{"name": "a", "data": 1}]), "must end in [:Scalar]"),
        (lambda s: s.record(-1), "the step is -1"),
        (lambda s: SummaryRecord(file_prefix="../x"), "file_prefix is '../x'"),
    ],
)
def test_a_bad_value_raises_in_the_caller(call, says):
    with pytest.raises(ValueError, match=re.escape(says)):
        call(SummaryRecord())
