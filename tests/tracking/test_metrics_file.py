import io
import json
import os
import re
import signal
import sys
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import pbbackend as pb
from pbbackend.tracking import MetricsSink, TBWriter, read_metrics
from pbbackend.tracking.reader import Reader
from pbbackend.tracking.runs import scope
from support.logs import records, until


def test_a_line_has_the_documented_keys(hub, path):
    before = time.time()
    with scope(round=2, client=3, task=7):
        TBWriter().add_scalar("loss", 0.25, 12)
        TBWriter().add_scalar("loss", 0.25, 12, walltime=5)
    TBWriter().add_tensor("t", [1, 2], 1)
    hub.flush()
    fast, general, tensor = records(path)
    assert before - 1e-3 <= pd.Timestamp(fast.pop("time")).timestamp() <= time.time()
    labels = {"format": 1, "worker": "main", "client": 3, "round": 2, "task": 7, "attempt": 1}
    assert fast == labels | {"tag": "loss", "type": "scalar", "value": 0.25, "step": 12}
    assert general == fast | {"walltime": 5, "time": general["time"]}
    assert re.fullmatch(r"metrics\.files/[0-9a-f]{32}\.npy", tensor["file"])
    assert np.load(path.parent / tensor["file"]).tolist() == [1, 2]


def test_pandas_reads_values_as_floats_among_other_types(hub, path):
    for value in 0.5, float("nan"), float("-inf"):
        TBWriter().add_scalar("loss", value, 1)
    TBWriter().add_text('a "b"\n\0é', "line\u2028two \ud800", 1)
    hub.flush()
    frame = pd.read_json(path, lines=True)
    assert frame.value.dtype == np.float64
    np.testing.assert_array_equal(frame.value, [0.5, np.nan, -np.inf, np.nan])
    assert (frame.tag[3], frame.data[3]) == ('a "b"\n\0é', "line\u2028two \\ud800")


def test_points_reach_only_the_metrics_file_and_log_records_only_the_other_sinks(path, log, tmp_path):
    with pb.LogHub([MetricsSink(path), pb.JsonSink(tmp_path / "log.jsonl"), log], level="CRITICAL") as hub:
        pb.get_logger("app").critical("a record")
        for step in range(100):
            TBWriter().add_scalar("a", 1.0, step)
        assert hub.recent_lines(os.getpid(), timeout_s=60).endswith("a record\n")
    assert log.messages == [record["message"] for record in records(tmp_path / "log.jsonl")] == ["a record"]
    assert [record["tag"] for record in records(path)] == ["a"] * 100
    assert hub.stats().delivered == 1


def test_a_hub_that_drops_records_drops_no_point(box):
    hub, environment = box.start_hub(
        "[__import__('pbbackend.tracking').tracking.MetricsSink('metrics.jsonl')], when_full='drop', ring_bytes=4096"
    )
    writer = box.start(
        """
        from pbbackend.tracking import TBWriter
        log.info("attached")
        say(None), input()
        for _ in range(1000):
            log.info("filling the ring")
        say(None)
        for step in range(5000):
            TBWriter().add_scalar("a", 1.0, step)
        """,
        env=environment,
    )
    writer.hear()
    hub.freeze()
    writer.tell()
    writer.hear()
    hub.thaw()
    writer.finish()
    hub.tell()
    assert hub.hear()["dropped"] > 0
    assert [point.step for point in read_metrics(box / "metrics.jsonl")] == list(range(5000))


def test_a_tensor_larger_than_the_ring_arrives_whole(points):
    values = np.random.default_rng(0).random(1 << 20)
    TBWriter().add_tensor("big", values, 1)
    assert np.array_equal(np.load(points()[0].value), values)


def test_a_file_that_cannot_be_saved_is_reported_and_gets_no_line(hub, path, log):
    path.with_suffix(".files").write_text("in the way")
    TBWriter().add_tensor("lost", [1], 1)
    assert hub.flush().unwritten == {str(path): 1}
    TBWriter().add_scalar("kept", 1.0, 1)
    hub.flush()
    assert [record["tag"] for record in records(path)] == ["kept"]
    assert ["Not a directory" in message for message in log.messages] == [True]


def test_each_point_is_in_the_file_once_after_the_parent_is_killed(box):
    box.isolate()
    program = box.start("""
        from pbbackend.tracking import MetricsSink, TBWriter
        returned, writer = counters(), TBWriter()
        pb.LogHub([MetricsSink("metrics.jsonl")]).start()
        for step in range(10**9):
            writer.add_tensor("a", [step], step) if step % 50 == 0 else writer.add_scalar("a", 1.0, step)
            returned[0] = step + 1
    """)
    until(lambda: box.counters[0] > 20_000)
    program.kill()
    program.finish(-signal.SIGKILL)
    done = box.command(sys.executable, "-m", "pbbackend", "replay", ".", "--tensorboard").finish()
    found = list(read_metrics(box / "metrics.jsonl"))
    assert len(found) - box.counters[0] in (0, 1)
    assert [point.step for point in found] == list(range(len(found)))
    assert all(np.load(point.value).tolist() == [point.step] for point in found[::50])
    assert f"sent {len(found):,} points" in done.stderr


WORKER = """
from pbbackend.tracking import TBWriter
class Worker:
    def work(self):
        for step in range(300):
            TBWriter().add_scalar("loss", 0.5, step)
        TBWriter().add_tensor("big", list(range(100_000)), 1)
"""
POOL = """
    with pb.StubPool("worker.py:Worker", stubs=1) as pool:
        pool.call("work")
"""


def test_a_pools_own_hub_passes_points_on_to_the_outer_hub(box, points, log):
    box.write(WORKER, "worker.py")
    box.run(POOL)
    *scalars, tensor = points()
    assert [point.step for point in scalars] == list(range(300))
    assert np.load(tensor.value).tolist() == list(range(100_000))
    assert {point.worker for point in points()} == {"stub-0"}
    assert not [record for record in log.records if record.level >= 30]


@pytest.mark.parametrize("setup", ["pass", "logging.basicConfig()"])
def test_a_pool_with_no_outer_hub_says_once_that_points_are_discarded(box, setup):
    box.write(WORKER, "worker.py")
    assert box.run(f"\n    {setup}{POOL}").stderr.count("metrics are discarded") == 1


def line(**keys):
    start = {"format": 1, "time": "2026-01-01T00:00:00.000000Z", "worker": "main", "tag": "a", "type": "scalar"}
    return json.dumps(start | {"value": 1.0} | keys) + "\n"


def test_damaged_lines_are_skipped_and_reported_once(tmp_path, caplog):
    damaged = ["not json\n", "[]\n", line(client="../x"), line(step=-1), line(type="image", file="../other.png")]
    lines = [line(step=1), *damaged, line(type="audio"), line(step=2, later_key=1), line(step=3)[:-9]]
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    assert [point.step for point in read_metrics(tmp_path / "metrics.jsonl")] == [1, 2]
    assert ["metrics.jsonl:2 is damaged" in message for message in caplog.messages] == [True]


def test_a_later_format_and_a_missing_file_are_refused(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(line(format=2))
    with pytest.raises(pb.DataError, match="has format 2, and this pbbackend reads format 1"):
        list(read_metrics(tmp_path / "metrics.jsonl"))
    with pytest.raises(pb.DataError, match="No such file"):
        list(read_metrics(tmp_path / "other.jsonl"))


def test_a_sink_refuses_a_pipe_and_what_is_not_a_receiver(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="regular file"):
        MetricsSink(tmp_path / "pipe")
    with pytest.raises(TypeError, match="'tb' is not a TensorBoardReceiver"):
        MetricsSink(tmp_path / "metrics.jsonl", receivers=["tb"])


def test_a_line_that_is_finished_during_a_read_is_read_once_and_whole(hub, path):
    for step, tag in enumerate(["a", "b" * 60, "c"]):
        TBWriter().add_scalar(tag, 0.5, step)
    hub.flush()
    whole, growing = path.read_bytes(), path.with_name("growing.jsonl")
    growing.write_bytes(whole[: whole.index(b"\n", whole.index(b"bbb")) - 5])

    class GrowsAtItsEnd(io.FileIO):
        def readinto(self, buffer):
            if not (count := super().readinto(buffer)):
                growing.write_bytes(whole)
            return count

    reader = Reader(SimpleNamespace(open=lambda _: io.BufferedReader(GrowsAtItsEnd(growing))), pytest.fail)
    assert [point.step for points in iter(reader.read, None) for point in points] == [0, 1, 2]
