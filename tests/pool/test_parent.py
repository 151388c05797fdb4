"""Calls from a stub to its parent, and what the model server uses of a ManagedPool."""

import asyncio
import concurrent.futures
import itertools
import queue
import threading

import numpy as np
import pytest

import pbbackend as pb
from pbbackend.log.fields import current_fields
from pbbackend.pool.managed import ManagedPool, NotStarted, calling_stub
from support.logs import WAIT_S, until
from support.pools import STREAM_WORKER


class Host:
    def __init__(self):
        self.events = queue.SimpleQueue()

    def double(self, value):
        return value * 2

    async def adouble(self, value):
        await asyncio.sleep(0)
        return value * 2

    def fields(self):
        return current_fields()

    def fail(self):
        raise KeyError("no such user")

    def count(self, stop=None):
        try:
            yield from itertools.islice(itertools.count(), stop)
        finally:
            self.events.put("closed")

    async def acount(self, stop=None):
        for part in self.count(stop):
            yield part

    async def hang(self):
        self.events.put("hanging")
        try:
            await asyncio.Event().wait()
        finally:
            self.events.put("cancelled")

    async def thread(self):
        return threading.current_thread().name

    def greet(self, when):
        self.events.put((when, calling_stub()))

    def hear(self, value):
        self.events.put(value)

    def _secret(self):
        return "secret"

    @property
    def computed(self):
        raise AssertionError("a property was read")


@pytest.fixture(scope="module")
def hosted(shared_rig):
    host = Host()
    return host, shared_rig.start(worker=STREAM_WORKER, parent=host)


def test_worker_calls_plain_and_async_methods_with_its_callers_fields(hosted):
    _, pool = hosted
    for method, size in itertools.product(["double", "adouble"], [3, 100_000]):
        assert np.array_equal(pool.call("ask", method, np.ones(size)), np.full(size, 2))
        assert pool.call("aask", method, list(range(20))) == list(range(0, 40, 2))
    with pb.context(request=7):
        assert pool.call("ask", "fields") == {"request": 7}


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("fail", r"fail\(\) on the parent raised KeyError: 'no such user' \(.*test_parent.py"),
        ("double", "missing 1 required positional argument"),
        *((name, f"no method '{name}'. It has acount, ") for name in ("_secret", "computed", "events", "__init__")),
    ],
)
def test_failure_in_the_parent_reaches_the_worker_and_only_public_methods_can_be_called(hosted, method, words):
    with pytest.raises(pb.StubError, match=words):
        hosted[1].call("ask", method)


@pytest.mark.parametrize("relay", ["relay", "arelay"])
@pytest.mark.parametrize("method", ["count", "acount"])
def test_parents_generator_streams_to_the_worker_and_is_closed_with_the_stream(hosted, relay, method):
    host, pool = hosted
    assert list(pool.stream(relay, method, 100)) == list(range(100))
    assert next(pool.stream(relay, method)) == 0
    assert [host.events.get(timeout=WAIT_S) for _ in range(2)] == ["closed"] * 2


def test_parents_method_is_cancelled_by_a_timeout_and_by_the_stubs_death(hosted):
    host, pool = hosted
    with pytest.raises(pb.StubError, match=r"hang\(\) in the parent passed its deadline"):
        pool.call("evaluate", "pb.parent.call('hang', timeout_s=0.3)")
    with pytest.raises(pb.StubError, match="timeout_s is '5', but must be a number"):
        pool.call("evaluate", "pb.parent.call('hang', timeout_s='5')")
    future = pool.submit("evaluate", "pb.parent.stream('count'), pb.parent.call('hang')")
    assert [host.events.get(timeout=WAIT_S) for _ in range(3)] == ["hanging", "cancelled", "hanging"]
    pool.close(timeout_s=0)
    assert isinstance(future.exception(), pb.StubDied)
    assert {host.events.get(timeout=WAIT_S) for _ in range(2)} == {"cancelled", "closed"}
    until(lambda: not any(thread.name == "pbbackend-parent" for thread in threading.enumerate()))


def test_what_has_no_parent_says_so(rig):
    with pytest.raises(pb.Error, match="only a stub has a parent"):
        pb.parent.call("double", 1)
    for parent in Host, pb, object(), {"double": 2}:
        with pytest.raises(TypeError, match="parent must be an object with public methods"):
            rig.make(parent=parent)


def test_async_methods_run_on_the_loop_that_opened_the_pool(rig):
    async def main():
        async with rig.make(worker=STREAM_WORKER, parent={"thread": Host().thread}) as pool:
            return await pool.acall("ask", "thread")

    assert asyncio.run(main()) == "MainThread"


def test_blocking_the_loop_that_runs_the_parents_methods_is_refused(rig):
    async def main():
        async with rig.make(worker=STREAM_WORKER, parent=Host()) as pool:
            for instead, block in (
                ("acall", lambda: pool.call("ask", "adouble", 1)),
                ("acall", lambda: pool.submit("ask", "adouble", 1).result()),
                ("acall_batched", lambda: pool.call_batched("batch", [["ask", "adouble", 1]])),
                ("astream", lambda: next(pool.stream("relay", "acount"))),
                ("wait=False", lambda: pool.resize(2)),
            ):
                with pytest.raises(pb.Error, match=f"would block the event loop .* use {instead}"):
                    block()
            assert await asyncio.to_thread(list, pool.stream("relay", "acount", 2)) == [0, 1]
            assert await asyncio.to_thread(pool.call, "ask", "adouble", 2) == 4
            assert len(pool.health().stubs) == 1

    asyncio.run(main())


def test_managed_pool_pins_calls_passes_messages_and_reports_deaths_in_order(rig):
    host = Host()
    args = {"folder": rig.folder, "greets": True}
    pool = ManagedPool(STREAM_WORKER, stubs=2, hub=rig.hub, args=args, preload=[], parent=host)

    async def events(count):
        return [await asyncio.to_thread(host.events.get, timeout=WAIT_S) for _ in range(count)]

    def record(name):
        return lambda first, second=None: host.events.put((name, first, type(second)))

    async def main():
        pool.attach(asyncio.get_running_loop(), on_ready=record("ready"), on_death=record("dead"))
        pool.launch()
        started = await events(4)
        first, second = stubs = [event[1] for event in started if event[0] == "ready"]
        assert {event[1] for event in started if event[0] == "initialize"} == set(stubs)
        pids = await asyncio.gather(*(pool.arun("pid", stub=stubs[index % 3 // 2]) for index in range(30)))
        assert pids == [first.pid, first.pid, second.pid] * 10

        listening = asyncio.create_task(pool.arun("until_noted", stub=second))
        await asyncio.to_thread(rig.announced, "listening")
        pool.tell(second, "note", ["during the call"])
        assert await listening == ["during the call"]

        values = [*range(200), bytes(300_000), "last"]
        await pool.arun("tell_later", [values, "SIGKILL"], stub=first)
        pool.begin_on_loop("hold", [], record("running"), stub=first)
        pool.begin_on_loop("pid", [], record("withdrawn"), stub=first).cancel()
        pool.begin_on_loop("pid", [], record("waiting"), stub=first)
        await asyncio.to_thread(rig.announced, "held")
        rig.release("tell")
        ending = [("waiting", None, NotStarted), ("running", None, pb.StubDied), ("dead", first, pb.StubDied)]
        assert await events(len(values) + 3) == [*values, *ending]
        with pytest.raises(NotStarted, match="SIGKILL"):
            await pool.arun("pid", stub=first)

        await events(2)
        pool.kill(second, "the test says so")
        assert (await events(3))[0] == ("dead", second, pb.StubDied)
        await asyncio.to_thread(pool.close)
        assert sorted(event[0] for event in await events(4)) == ["dead", "dead", "finalize", "finalize"]

    try:
        asyncio.run(main())
    finally:
        pool.close(timeout_s=0)
    assert any("killed because the test says so" in message for message in rig.messages())


def test_tell_waits_once_it_is_far_ahead_of_the_parent(rig):
    heard, may_hear = [], threading.Event()
    pool = rig.start(worker=STREAM_WORKER, parent={"hear": lambda value: may_hear.wait() and heard.append(value)})
    telling = pool.submit("evaluate", "[pb.parent.tell('hear', value) for value in range(1000)]")
    try:
        assert not concurrent.futures.wait([telling], 0.5).done
    finally:
        may_hear.set()
    until(lambda: len(heard) == 1000)
    assert heard == list(range(1000))


def test_death_is_reported_before_the_replacement_even_during_a_long_copy(rig):
    events, is_copying, may_copy = [], threading.Event(), threading.Event()

    class SlowArena(pb.ipc.Arena):
        def fileno(self):
            if threading.current_thread().name == "pbbackend-copy":
                is_copying.set()
                may_copy.wait()
            return super().fileno()

    async def main():
        pool.attach(asyncio.get_running_loop(), on_ready=events.append, on_death=lambda *_: events.append("dead"))
        await asyncio.to_thread(until, lambda: events)
        pool.begin_on_loop("echo", [[arena, bytes(200_000)]], lambda *_: events.append("ended"), stub=events[0])
        is_copying.wait(WAIT_S)
        pool.kill(events[0], "the test says so")
        assert await pool.arun("pid") != events[0].pid
        may_copy.set()
        await asyncio.to_thread(until, lambda: len(events) == 4)

    args = {"folder": rig.folder}
    with SlowArena() as arena, ManagedPool(STREAM_WORKER, stubs=1, hub=rig.hub, args=args, preload=[]) as pool:
        asyncio.run(main())
    assert events[1:3] == ["ended", "dead"]
