"""Carrying one hub's records and points to another."""

import threading

import pbbackend as pb
from pbbackend.log import outbox, points
from pbbackend.log.fields import pack_fields
from pbbackend.testing import Collector
from support.logs import WAIT_S, counts_in_order, records


def test_a_flood_waits_for_take_and_arrives_whole_and_in_order():
    full, collector, lines = threading.Event(), Collector(), 60_000
    box = outbox.Outbox("INFO", on_full=full.set)
    with box.hub.start(attach=False), pb.LogHub([collector], export=False) as run:
        log = box.hub.get_logger("flood" * 40)
        flood = threading.Thread(target=lambda: [log.info("a %d", number) for number in range(lines)])
        flood.start()
        assert full.wait(WAIT_S)
        flood.join(0.3)
        assert flood.is_alive()
        is_last = False
        while not is_last:
            is_last = not flood.is_alive()
            outbox.deliver(box.take(), run.route, node="far", root=b"/copies")
    assert counts_in_order(collector.messages) == {"a": lines}
    assert {(record.worker, record.file) for record in collector.records} == {("far/main", __file__)}


def test_points_travel_with_their_files_and_only_log_records_lose_the_root(tmp_path):
    collector, box = Collector(), outbox.Outbox("INFO", on_full=lambda: None)
    sinks = [collector, points.PointFileSink(tmp_path / "metrics.jsonl")]
    with box.hub.start(attach=False), pb.LogHub(sinks, export=False) as run:
        box.hub.get_logger("app").info("see /copies/src/a.py")
        points.send(box.hub.route, pack_fields({"tag": "t"}), points.attachment(".npy", b"\xff/copies"))
        outbox.deliver(box.take(), run.route, node="far", root=b"/copies")
    (point,) = records(tmp_path / "metrics.jsonl")
    assert collector.messages == ["see /src/a.py"]
    assert (point["worker"], point["tag"]) == ("far/main", "t")
    assert (tmp_path / point["file"]).read_bytes() == b"\xff/copies"
