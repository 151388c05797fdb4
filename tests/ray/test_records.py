"""A node's records on their way to the run's hub."""

import threading

import pbbackend as pb
from pbbackend.log import outbox
from support.logs import WAIT_S, Collector, counts_in_order


def test_a_flood_waits_for_the_parent_and_arrives_whole_and_in_order():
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
            outbox.deliver(box.take(), run._route, node="far", root=b"/copies")
    assert counts_in_order(collector.messages) == {"a": lines}
    assert {(record.worker, record.file) for record in collector.records} == {("far/main", __file__)}
