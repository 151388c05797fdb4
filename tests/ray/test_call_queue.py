"""When a node answers. This needs no Ray."""

import pbbackend as pb
from pbbackend.federation.executors.ray import _call_queue, _messages
from pbbackend.pool.managed import ManagedPool
from support.logs import until


def test_a_sum_waits_for_the_other_sums_of_its_node_and_a_single_update_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(_call_queue, "_SUM_WAIT_S", 1000)
    queue = _call_queue.CallQueue()

    def ask(method, *paths):
        requests = [(at, method, bytes(path), None, False, None, None) for at, path in enumerate(paths)]
        queue.add(_messages.RequestBatch(requests, []), [])

    with pb.LogHub([]) as hub, ManagedPool("support.pool_workers:WaitsForFile", stubs=2, hub=hub, preload=()) as pool:
        queue.begin(pool, tmp_path)
        ask(_messages.SUM, tmp_path, tmp_path / "late")
        until(lambda: queue._done)
        assert queue.take(0.05) == []
        (tmp_path / "late").touch()
        assert len(until(lambda: queue.take(1))) == 2

        ask("train", tmp_path, tmp_path / "later")
        assert len(until(lambda: queue.take(1))) == 1
        (tmp_path / "later").touch()
        assert len(until(lambda: queue.take(1))) == 1
