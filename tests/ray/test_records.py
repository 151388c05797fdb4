"""A node's records on their way to the run's hub."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pbbackend as pb
from pbbackend.federation._ray import outbox, wire
from pbbackend.federation._ray.inbox import Inbox
from support.logs import Collector, counts_in_order, until


def test_a_flood_waits_for_the_parent_and_arrives_whole_and_in_order():
    box, collector, lines = outbox.Outbox(), Collector(), 60_000
    node = box.make_hub("INFO")
    with node._start(for_process=False), pb.LogHub([collector], export=False) as run:
        log = node._get_logger("flood" * 40)
        flood = threading.Thread(target=lambda: [log.info("a %d", number) for number in range(lines)])
        flood.start()
        until(lambda: box._bytes >= outbox._FULL_BYTES)
        flood.join(0.3)
        assert flood.is_alive()

        def take_until_the_end():
            taken = [box.take(node)]
            while flood.is_alive():
                taken.append(box.take(node))
            return [*taken, box.take(node)]

        with ThreadPoolExecutor(3) as threads:
            takers = [threads.submit(take_until_the_end) for _ in range(3)]
        takings = sorted(each for taker in takers for each in taker.result())
        assert [number for number, _, _ in takings] == list(range(len(takings)))
        inbox = Inbox("far", run._route)
        for taking in takings:
            asyncio.run(inbox.receive(wire.Reply(*taking, None, None)))
    assert counts_in_order(collector.messages) == {"a": lines}
    assert {(record.worker, record.file) for record in collector.records} == {("far/main", __file__)}


def replies(*messages):
    """One for each message, as a node would make them."""
    with (box := outbox.Outbox()).make_hub("INFO")._start(for_process=False) as node:
        made = []
        for message in messages:
            node._get_logger("app").info(message)
            made.append(wire.Reply(*box.take(node), None, None))
        return made


def test_a_reply_counts_only_once_every_earlier_record_is_in_the_log():
    first, second, _, fourth = replies("one", "two", "lost", "four")

    async def receive(hub):
        inbox = Inbox("far", hub._route)
        early, after_the_gap = (asyncio.create_task(inbox.receive(reply)) for reply in (second, fourth))
        await asyncio.sleep(0)
        assert not early.done()
        await inbox.receive(first)
        await early
        assert not after_the_gap.done()
        assert inbox.complete_until_s == second.until_s
        inbox.close()

    with pb.LogHub([collector := Collector()], export=False) as hub:
        asyncio.run(receive(hub))
    assert collector.messages == ["one", "two", "four"]
