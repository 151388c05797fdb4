import asyncio
import itertools
import os
import signal
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

import pbbackend as pb
from support.logs import WAIT_S, until
from support.pools import STREAM_WORKER, descriptors

GENERATORS = ["count", "acount"]


@pytest.fixture
def pool(streaming):
    notes_of(streaming)
    return streaming


def notes_of(pool):
    until(lambda: pool.health().stubs[0].state == "idle")
    return pool.call("take_notes")


@pytest.mark.parametrize("method", GENERATORS)
def test_parts_arrive_whole_and_in_order(pool, method):
    async def read():
        return [part async for part in pool.astream(method, 300)]

    assert list(pool.stream(method, stop=300)) == asyncio.run(read()) == list(range(300))
    assert list(pool.stream(method, 0)) == []


@pytest.mark.parametrize("method", ["refill", "arefill"])
@pytest.mark.parametrize("size", [10, 5000, 100_000])
def test_array_is_copied_before_the_generator_changes_it(pool, method, size):
    parts = list(pool.stream(method, np.zeros(size), 40))
    assert [(part.min(), part.max(), len(part)) for part in parts] == [(index, index, size) for index in range(40)]


@pytest.mark.parametrize("method", GENERATORS)
@pytest.mark.parametrize(("value", "most"), [(1, 32), (bytes(100_000), 4)], ids=["small", "large"])
def test_generator_waits_for_a_slow_reader_and_its_deadline_waits_too(pool, method, value, most):
    pid = pool.call("pid")
    with pool.stream(method, value=value, timeout_s=WAIT_S) as parts:
        next(parts)
        time.sleep(0.05)  # In which it would make thousands.
    assert 1 <= notes_of(pool)[0] <= most
    assert pool.call("pid") == pid


def test_deadline_is_for_each_part_and_not_for_the_reader(pool):
    with pool.stream("count", 100, timeout_s=0.5) as parts:
        time.sleep(0.6)  # The time unread is what is being tested.
        assert list(parts) == list(range(100))
    parts = pool.stream("count", 2, then=["until_cancelled", "slow"], timeout_s=0.5)
    assert [next(parts), next(parts)] == [0, 1]
    with pytest.raises(pb.StubTimeout, match=r"count\(\) passed its deadline of 0.5 s"):
        next(parts)


@pytest.mark.parametrize("method", GENERATORS)
def test_leaving_a_stream_in_any_way_closes_its_generator(pool, method):
    pid = pool.call("pid")
    for _ in pool.stream(method):
        break
    assert len(notes_of(pool)) == 1

    async def read(started):
        async for _ in pool.astream(method):
            started.set()

    async def cancel():
        task = asyncio.create_task(read(started := asyncio.Event()))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        return task

    kept = asyncio.run(cancel())
    assert (kept.cancelled(), len(notes_of(pool)), pool.call("pid")) == (True, 1, pid)


@pytest.mark.parametrize("method", GENERATORS)
@pytest.mark.parametrize(
    ("then", "error", "words"),
    [
        (["fail"], pb.StubError, r"ValueError: outer \(.*pool_workers.py"),
        (["evaluate", "object()"], pb.StubError, "a part: cannot send a builtins.object"),
        (["end", "SIGKILL"], pb.StubDied, "killed by SIGKILL"),
    ],
    ids=["raises", "unsendable", "dies"],
)
def test_error_comes_after_the_parts_before_it(pool, method, then, error, words):
    parts = pool.stream(method, 50, then=then)
    assert list(itertools.islice(parts, 50)) == list(range(50))
    with pytest.raises(error, match=words):
        next(parts)
    assert list(parts) == []


def test_mixing_up_calls_and_streams_is_explained(pool):
    with pytest.raises(pb.StubError, match=r"it is a generator: read it with stream\(\)"):
        pool.call("count")
    with pytest.raises(pb.StubError, match="returned a str, but a stream needs a generator"):
        list(pool.stream("echo", "text"))
    with pytest.raises(pb.StubError, match="has no method 'missing'"):
        list(pool.stream("missing"))


def test_streams_leave_no_descriptor_open(pool):
    def run():
        for _ in itertools.islice(pool.stream("count", value=bytes(50_000)), 20):
            pass
        notes_of(pool)
        return descriptors(), descriptors(pool.call("pid"))

    before = run()
    assert run() <= before


def test_cancelling_reaches_a_plain_method_and_an_async_one(shared_rig, pool):
    pid = pool.call("pid")
    for method in "until_cancelled", "sleep":
        future = pool.submit(method, name := f"{method}-{pid}")
        shared_rig.announced(name)
        assert (future.cancel(), pool.cancel(future), pool.cancel(future)) == (False, True, False)
        with pytest.raises(CancelledError):
            future.result()
        assert notes_of(pool) == [name if method == "until_cancelled" else (name, True)]

    async def main():
        task = asyncio.create_task(pool.acall("until_cancelled", f"task-{pid}"))
        await asyncio.to_thread(shared_rig.announced, f"task-{pid}")
        task.cancel()

    asyncio.run(main())
    assert notes_of(pool) == [f"task-{pid}"]
    assert pool.call("evaluate", "pb.is_cancelled(), os.getpid()") == (False, pid)
    assert not pb.is_cancelled()


def test_death_ends_its_own_stream_and_no_other_and_closing_ends_an_unread_one(rig):
    pool = rig.start(worker=STREAM_WORKER, stubs=2)
    doomed, other, waiting = pool.stream("pids"), pool.stream("count"), pool.stream("count", 3)
    assert next(other) == 0
    os.kill(next(doomed), signal.SIGKILL)
    with pytest.raises(pb.StubDied, match="SIGKILL"):
        list(doomed)
    assert list(itertools.islice(other, 200)) == list(range(1, 201))
    assert list(waiting) == [0, 1, 2]
    pool.close(timeout_s=None)
    with pytest.raises(pb.PoolClosed, match=r"count\(\) was unread"):
        list(other)
    assert rig.has("finalized.stub-0")
    assert rig.has("finalized.stub-1")


def test_closing_lets_a_slow_reader_finish(rig):
    pool = rig.start(worker=STREAM_WORKER)
    parts = pool.stream("count", 40)
    read = [next(parts)]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(pool.close)
        for part in parts:
            read.append(part)
            time.sleep(0.1 if part < 13 else 0)  # Together, longer than closing waits for a reader that has stopped.
    assert read == list(range(40))
