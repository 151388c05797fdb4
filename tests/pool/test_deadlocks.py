import asyncio
import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pbbackend as pb
from pbbackend.pool import _deadlocks
from support.logs import WAIT_S, until
from support.pools import STREAM_WORKER

left = []


@pytest.fixture(scope="module")
def pool(shared_rig):
    def leave_work():
        left.extend([pool.submit("echo", 1), pool.stream("count", 2)])
        time.sleep(0.1)  # The time for which they wait is what is being tested.

    async def start_task(timeout_s):
        left.append(asyncio.create_task(pool.acall("echo", 1, timeout_s=timeout_s)))
        await asyncio.sleep(0.1)

    async def join_task():
        return await left.pop()

    async def gather():
        await asyncio.gather(pool.acall("echo", 1))

    parent = {
        "start_task": start_task,
        "join_task": join_task,
        "gather": gather,
        "awaited": lambda: pool.acall("echo", 1),
        "again": lambda: pool.call("echo", 1),
        "submit": lambda: pool.submit("echo", 1).result(),
        "stream": lambda: list(pool.stream("echo", 1)),
        "batched": lambda: pool.call_batched("echo", 1),
        "leave_work": leave_work,
    }
    with shared_rig.make(worker=STREAM_WORKER, parent=parent) as pool:
        yield pool


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(_deadlocks, "_PATIENCE_S", 0.01)


def test_call_that_waits_for_its_own_callers_stream_is_refused(pool):
    async def main():
        async for _ in pool.astream("count"):
            await pool.acall("echo")

    for work in (
        lambda: [pool.call("echo") for _ in pool.stream("count")],
        lambda: [pool.call_batched("echo", part) for part in pool.stream("count")],
        lambda: [pool.submit("echo").result() for _ in pool.stream("count")],
        lambda: list(zip(pool.stream("count"), pool.stream("count"), strict=True)),
        lambda: asyncio.run(main()),
    ):
        with pytest.raises(pb.PoolFull, match=r"can never start: every stub is held by a stream") as caught:
            work()
        caught.value.__traceback__ = None  # It holds the stream.
        del caught
    assert [pool.call("echo", part) for part in pool.stream("count", 5)] == list(range(5))


def test_call_from_a_task_of_the_streams_reader_is_refused(pool, monkeypatch):
    async def read():
        return [part async for part in pool.astream("count", 2)]

    async def main(inner):
        async with pool.astream("count") as parts:
            async for _ in parts:
                await asyncio.gather(inner(), inner())

    monkeypatch.setattr(_deadlocks, "_TASK_PATIENCE_S", 0.02)
    for inner in (
        lambda: pool.acall("echo"),
        lambda: pool.acall_batched("batch", 1),
        lambda: asyncio.to_thread(pool.call, "echo"),
        read,
    ):
        with pytest.raises(pb.PoolFull, match=r"cannot start: .* who started this call's task, has taken no part"):
            asyncio.run(main(inner))


@pytest.mark.parametrize(("patience_s", "timeout_s"), [(WAIT_S, None), (0.02, WAIT_S)])
def test_task_that_a_slow_reader_does_not_wait_for_is_left_alone(pool, monkeypatch, patience_s, timeout_s):
    async def main():
        async with pool.astream("count"):
            task = asyncio.create_task(pool.acall("echo", 1, timeout_s=timeout_s))
            await asyncio.sleep(0.15)  # The time for which it waits is what is being tested.
        return await task

    monkeypatch.setattr(_deadlocks, "_TASK_PATIENCE_S", patience_s)
    assert asyncio.run(main()) == 1


@pytest.mark.parametrize("way", ["again", "submit", "stream", "batched", "awaited"])
def test_parents_call_to_its_own_busy_pool_is_refused(pool, way):
    with pytest.raises(pb.StubError, match=r"echo\(\) can never start: every stub is held by a call whose `parent`"):
        pool.call("ask", way)


def test_call_from_a_task_of_the_parents_method_is_refused(pool, monkeypatch):
    monkeypatch.setattr(_deadlocks, "_TASK_PATIENCE_S", 0.02)
    with pytest.raises(pb.StubError, match=r"cannot start: .* that started this call's task has not returned"):
        pool.call("ask", "gather")


@pytest.mark.parametrize(("patience_s", "timeout_s"), [(WAIT_S, None), (0.02, WAIT_S)])
def test_task_that_the_parents_method_does_not_wait_for_is_left_alone(pool, monkeypatch, patience_s, timeout_s):
    monkeypatch.setattr(_deadlocks, "_TASK_PATIENCE_S", patience_s)
    pool.call("ask", "start_task", timeout_s)
    assert pool.call("ask", "join_task") == 1


def test_calls_that_only_wait_for_a_slow_reader_are_left_alone(pool):
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(contextvars.Context().run, pool.stream, "count", 100).result()
        other_job = thread.submit(contextvars.Context().run, pool.call, "echo", 1)
        until(lambda: pool.health().queued)
        assert next(first) == 0
        submitted, second = pool.submit("echo", 2), pool.stream("count", 2)
        time.sleep(0.1)  # The time for which they wait is what is being tested.
        assert (len(list(first)), other_job.result(), submitted.result(), list(second)) == (99, 1, 2, [0, 1])


def test_calls_that_the_parent_does_not_wait_for_are_left_alone(pool):
    pool.call("ask", "leave_work")
    assert (list(left.pop()), left.pop().result()) == ([0, 1], 1)


def test_item_that_can_never_start_fails_no_other(pool):
    with ThreadPoolExecutor(1) as thread:
        with pool.stream("count"):
            other = thread.submit(pool.call_batched, "batch", "other")
            until(lambda: pool.health().queued)
            with pytest.raises(pb.PoolFull, match="can never start"):
                pool.call_batched("batch", "nested")
        assert other.result() == ("other", 1)


def test_one_call_that_asks_the_parent_many_times_holds_only_its_own_place(rig, monkeypatch):
    monkeypatch.setattr(_deadlocks, "_PATIENCE_S", 0.5)
    pool = rig.start(worker=STREAM_WORKER, concurrency=2, parent={"again": lambda value: pool.call("echo", value)})
    slow = pool.submit("evaluate", "__import__('asyncio').sleep(0.7)")
    assert (pool.call("aask", "again", [1, 2, 3]), slow.result()) == ([1, 2, 3], None)


@pytest.fixture(scope="module")
def concurrent(shared_rig):
    async def awaited():
        return await pool.acall("echo", 1)

    async def leave_task():
        left.append(asyncio.create_task(pool.acall("echo", 1)))
        await asyncio.sleep(0.1)  # The time for which it waits is what is being tested.

    async def join_task():
        return await left.pop()

    def when_full():
        left.append(pool.submit("echo", 2))
        return pool.call("echo", 1)

    parent = {
        "again": lambda: pool.call("echo", 1),
        "submit": lambda: pool.submit("echo", 1).result(),
        "stream": lambda: list(pool.stream("count", 1)),
        "batched": lambda: pool.call_batched("echo", 1),
        "same": lambda value: pool.call("echo", value),
    } | {each.__name__: each for each in (awaited, leave_task, join_task, when_full)}
    with shared_rig.make(worker=STREAM_WORKER, parent=parent, concurrency=2) as pool:
        yield pool


@pytest.mark.parametrize("way", ["again", "submit", "stream", "batched", "awaited"])
def test_parents_call_to_the_stub_whose_loop_it_blocks_is_refused(concurrent, way):
    with pytest.raises(pb.StubError, match=r"can never run: the loop of stub-0 is blocked in pb\.parent\.call"):
        concurrent.call("ask", way)
    assert concurrent.call("aask", "same", [1]) == [1]


def test_blocked_loop_holds_all_of_its_stubs_places(concurrent):
    until(lambda: not concurrent.metrics().in_flight)
    with pytest.raises(pb.StubError, match=r"echo\(\) can never start: every stub is held by a call whose `parent`"):
        concurrent.call("ask", "when_full")
    assert left.pop().result() == 2


def test_task_that_a_loops_blocker_does_not_wait_for_is_left_alone(concurrent):
    concurrent.call("ask", "leave_task")
    assert concurrent.call("evaluate", "__import__('pbbackend').parent.acall('join_task')") == 1


def test_two_blocked_loops_do_not_wait_for_each_other_for_ever(rig):
    def meet(name):
        both.wait(WAIT_S)
        return pool.call("echo", name)

    both = threading.Barrier(2)
    pool = rig.start(worker=STREAM_WORKER, stubs=2, concurrency=2, parent={"meet": meet})
    futures = [pool.submit("ask", "meet", name) for name in "ab"]
    errors = [error for future in futures if (error := future.exception(WAIT_S)) is not None]
    assert errors
    assert all("can never run" in str(error) for error in errors)
