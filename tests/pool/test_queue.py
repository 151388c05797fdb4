import asyncio
import concurrent.futures
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pbbackend as pb
from support.logs import WAIT_S, until
from support.pools import WORKER_FILE, line_of, taking_at_least


def test_calls_of_every_kind_start_in_the_order_made(rig, pool):
    rig.occupy(pool)
    ways = [
        lambda index: pool.call("note", index),
        lambda index: pool.submit("note", index).result(),
        lambda index: asyncio.run(pool.acall("note", index)),
    ]
    with ThreadPoolExecutor(12) as threads:
        for index in range(12):
            threads.submit(ways[index % 3], index)
            until(lambda waiting=index + 1: pool.health().queued == waiting)
        rig.release()
        assert pool.call("note", 12) == list(range(13))


def test_full_queue_refuses_every_kind_of_call_until_there_is_room(rig):
    pool = rig.start(max_queue=2)
    rig.occupy(pool)
    first, second = pool.submit("echo", 1), pool.submit("echo", 2)
    for make in pool.call, pool.submit, lambda method: asyncio.run(pool.acall(method)):
        with pytest.raises(pb.PoolFull, match="2 calls are waiting, with max_queue=2"):
            make("echo")
    assert first.cancel()
    third = pool.submit("echo", 3)
    rig.release()
    assert [second.result(), third.result()] == [2, 3]


def test_with_no_queue_a_call_is_taken_only_if_a_stub_is_free(rig):
    pool = rig.start(max_queue=0)
    assert [pool.submit("echo", index).result() for index in range(200)] == list(range(200))
    rig.occupy(pool)
    with pytest.raises(pb.PoolFull):
        pool.call("echo")


def test_queue_can_be_without_bound(rig):
    pool = rig.start(max_queue=None)
    rig.occupy(pool)
    for _ in range(10_001):
        pool.submit("echo")
    assert pool.health().queued == 10_001


def test_waiting_call_meets_its_deadline_and_never_runs(rig, pool):
    held = rig.occupy(pool)
    unhurried = pool.submit("note", "unhurried", timeout_s=WAIT_S * 10)
    for make in (
        lambda: pool.call("note", "late", timeout_s=0.1),
        lambda: pool.submit("note", "late", timeout_s=0.1).result(WAIT_S),
        lambda: asyncio.run(pool.acall("note", "late", timeout_s=0.1)),
    ):
        with taking_at_least(0.1), pytest.raises(pb.StubTimeout, match="before a stub could start it"):
            make()
    assert pool.health().queued == 1
    rig.release()
    assert (held.result(), unhurried.result()) == ("held", ["unhurried"])


def test_call_with_no_time_left_costs_no_stub(pool):
    with pytest.raises(pb.StubTimeout):
        pool.call("note", "late", timeout_s=0)
    assert pool.call("note", 1) == [1]
    assert pool.health().stubs[0].restarts == 0


def test_stub_that_holds_the_gil_is_left_alone_and_one_past_its_deadline_is_replaced(rig):
    pool = rig.start(stubs=2)
    unhurried = pool.submit("hold_gil", 4, "unhurried")  # Longer than any wait of the pool's own.
    unhurried_pid = rig.announced("unhurried")
    with taking_at_least(1), pytest.raises(pb.StubTimeout, match="deadline of 1 s") as caught:
        pool.call("hold_gil", 600, "late", timeout_s=1)
    stack = f'File "{WORKER_FILE}", line {line_of("holds")} in hold_gil'
    assert stack in str(caught.value)
    assert any(stack in (record.exception or "") for record in rig.logged())
    assert unhurried.result() == unhurried_pid
    until(pool.health)
    pids = {stub.pid for stub in pool.health().stubs}
    assert unhurried_pid in pids
    assert rig.announced("late") not in pids


def test_stub_that_ignores_signals_is_replaced_too(rig, pool):
    with pytest.raises(pb.StubTimeout):
        pool.call("hold_deaf", timeout_s=0.5)
    assert pool.call("pid") != rig.announced("held")


def test_deadlines_do_not_use_up_the_restarts(rig):
    pool = rig.start(max_restarts=0)
    for _ in range(3):
        until(pool.health)
        with pytest.raises(pb.StubTimeout):
            pool.call("hold", timeout_s=0.05)
    assert pool.call("echo", 1) == 1


def start_late(rig, pool, call, *, queued_s):
    """Keeps the call queued for that long, and at work until it has timed out. Returns its stub's pid."""
    rig.occupy(pool)
    with ThreadPoolExecutor(1) as thread:
        late = thread.submit(call)
        until(lambda: pool.health().queued == 1)
        time.sleep(queued_s)  # The time in the queue is what is being tested.
        rig.release()
        with pytest.raises(pb.StubTimeout, match="part of which it spent waiting"):
            late.result()
    return rig.announced("late")


def test_time_spent_waiting_is_not_held_against_the_stub(rig, pool):
    pid = start_late(rig, pool, lambda: pool.call("hold", "late", timeout_s=2), queued_s=1)
    rig.release("late")
    assert pool.call("pid") == pid


def test_stub_that_hangs_after_its_caller_left_is_still_replaced(rig, pool):
    pid = start_late(rig, pool, lambda: pool.submit("hold", "late", timeout_s=1.2).result(), queued_s=0.15)
    assert pool.call("pid") != pid


def test_cancelled_future_leaves_the_queue_and_never_runs(rig, pool):
    held = rig.occupy(pool)
    waiting = pool.submit("note", "cancelled")
    assert waiting.cancel()
    assert waiting.cancel()
    assert pool.health().queued == 0
    assert concurrent.futures.wait([waiting], WAIT_S).done == {waiting}
    assert held.running()
    assert not held.cancel()
    rig.release()
    assert (held.result(), pool.call("note", 1)) == ("held", [1])


def test_cancel_that_races_with_the_start_returns_whether_the_call_was_withdrawn(pool):
    ran = []
    for index in range(0, 600, 3):
        futures = {each: pool.submit("note", each) for each in range(index, index + 3)}
        ran += [each for each, future in futures.items() if each == index or not future.cancel()]
        futures[index].result()
    assert pool.call("evaluate", "self.notes") == ran


def test_callback_can_use_the_pool_and_holds_up_no_other_call(rig, pool):
    answers, may_return = [], threading.Event()

    def callback(_):
        answers.extend([pool.call("echo", 1), pool.submit("echo", 2).result()])
        may_return.wait(WAIT_S)

    rig.occupy(pool).add_done_callback(callback)
    behind = pool.submit("echo", 0)
    rig.release()
    until(lambda: answers)
    assert [behind.result(), *answers, asyncio.run(pool.acall("echo", 3))] == [0, 1, 2, 3]
    may_return.set()


def test_callback_that_raises_does_not_stop_the_next_which_closes_the_pool(rig, pool, caplog):
    held, closed = rig.occupy(pool), threading.Event()
    held.add_done_callback(lambda _: 1 / 0)
    held.add_done_callback(lambda _: (pool.close(), closed.set()))
    rig.release()
    assert closed.wait(WAIT_S)
    assert "ZeroDivisionError" in caplog.text
    assert rig.has("finalized.stub-0")
