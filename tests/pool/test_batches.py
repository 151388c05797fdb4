import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pbbackend as pb
from support.logs import until
from support.pools import STREAM_WORKER, taking_at_least

FOR_EVER_S = 600


@pytest.fixture(scope="module", params=[1, 8], ids=["one at a time", "concurrent"])
def pool(shared_rig, request):
    """Only a full batch is ever due in it."""
    options = {"max_batch": 4, "max_wait_s": FOR_EVER_S, "concurrency": request.param}
    with shared_rig.make(worker=STREAM_WORKER, **options) as pool:
        yield pool


def together(pool, method, items, **options):
    async def main():
        calls = (pool.acall_batched(method, item, **options) for item in items)
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(main())


@pytest.mark.parametrize("method", ["batch", "abatch"])
def test_each_caller_gets_its_own_result_of_a_full_batch(pool, method):
    assert together(pool, method, range(40)) == [(item, 4) for item in range(40)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda item: pool.call_batched(method, item), range(4))) == [(i, 4) for i in range(4)]


def test_rows_of_an_array_are_results_and_methods_share_no_batch(pool):
    async def main():
        rows = [pool.acall_batched("stack", np.full(50_000, index)) for index in range(4)]
        others = [pool.acall_batched("batch", index) for index in range(4)]
        return await asyncio.gather(*(call for pair in zip(rows, others, strict=True) for call in pair))

    results = asyncio.run(main())
    assert [(row.shape, row[-1]) for row in results[::2]] == [((50_000,), 2 * index) for index in range(4)]
    assert results[1::2] == [(index, 4) for index in range(4)]


def test_one_items_fault_fails_no_other(pool):
    first, unsendable, bad, *rest = together(pool, "batch", [0, object(), "bad", 3, 4])
    assert [first, *rest] == [(0, 4), (3, 4), (4, 4)]
    assert isinstance(unsendable, TypeError)
    assert (type(bad), bad.type_name, bad.stub) == (pb.StubError, "KeyError", "stub-0")


@pytest.mark.parametrize(
    ("method", "item", "kind", "words"),
    [
        ("batch", ["fail"], pb.StubError, "ValueError: outer"),
        ("batch", ["end", "exit"], pb.StubDied, "exited with status 0"),
        ("arguments", 0, pb.StubError, "returned 2 results for a batch of 4"),
        ("release", 0, pb.StubError, "takes 1 positional argument"),
    ],
)
def test_batchs_fault_fails_each_of_its_calls(pool, method, item, kind, words):
    errors = together(pool, method, [item, 1, 2, 3])
    assert len({id(error) for error in errors}) == 4
    assert all(type(error) is kind and words in str(error) and error.stub == "stub-0" for error in errors)


def test_item_that_is_late_or_cancelled_never_runs_and_the_last_to_leave_cancels_the_batch(shared_rig, pool):
    with taking_at_least(0.05), pytest.raises(pb.StubTimeout, match="before a stub could start it"):
        pool.call_batched("batch", ["note", "late"], timeout_s=0.05)
    name = f"batch-{pool.call('pid')}"

    async def main():
        withdrawn = asyncio.create_task(pool.acall_batched("batch", ["note", "withdrawn"]))
        await asyncio.sleep(0)
        assert pool.health().queued == 1
        withdrawn.cancel()
        hurried = asyncio.create_task(pool.acall_batched("batch", ["until_cancelled", name], timeout_s=0.3))
        others = [asyncio.create_task(pool.acall_batched("batch", index)) for index in range(3)]
        with pytest.raises(pb.StubTimeout):
            await hurried
        await asyncio.to_thread(shared_rig.announced, name)
        assert pool.metrics().in_flight == 1
        for task in others:
            task.cancel()

    asyncio.run(main())
    assert pool.call("take_notes") == [name]


def test_batches_grow_while_the_stub_is_busy_and_closing_runs_what_is_left(rig):
    pool = rig.start(worker=STREAM_WORKER, max_batch=3, max_wait_s=0.05, max_queue=5)
    with taking_at_least(0.05):
        assert pool.call_batched("batch", "alone") == ("alone", 1)
    rig.occupy(pool)

    def call(item):
        with pb.context(service="ranker", request=item):
            return pool.call_batched("batch", item)

    with ThreadPoolExecutor(6) as threads:
        calls = []
        for item in range(5):
            calls.append(threads.submit(call, item))
            until(lambda: pool.health().queued == len(calls))
        with pytest.raises(pb.PoolFull, match="5 calls are waiting"):
            call(5)
        threads.submit(pool.close)
        until(lambda: not pool.health().is_open)
        rig.release()
    assert [call.result() for call in calls] == [(0, 3), (1, 3), (2, 3), (3, 2), (4, 2)]
    assert [record.fields for record in rig.logged()][1:] == [{"service": "ranker"}] * 2
    outcomes = pool.metrics().methods["batch"].outcomes
    assert (outcomes["ok"], outcomes["refused"], pool.metrics().total.count) == (6, 1, 8)


def test_items_wait_for_no_stub_that_will_never_come(rig):
    pool = rig.start(worker=STREAM_WORKER, max_restarts=0, max_batch=2)
    errors = together(pool, "batch", [["end", "exit"]] * 5)
    assert all(isinstance(error, pb.StubDied) for error in errors)
    assert "used up its restarts" in str(errors[-1])
    for options in {"max_batch": 0}, {"max_wait_s": -1}, {"max_wait_s": float("nan")}, {"concurrency": 0}:
        with pytest.raises(ValueError, match=next(iter(options))):
            rig.make(**options)


def test_callers_of_one_batch_share_no_array(pool):
    array = np.zeros(3)
    results = together(pool, "increment", [[array, array]] * 4)
    assert ([result.max() for result in results], len(set(map(id, results)))) == ([1] * 4, 4)
