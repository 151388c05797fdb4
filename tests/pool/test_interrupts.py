"""Ctrl-C at any point of a call, a submit or a close."""

import contextlib
import gc
import itertools
import os
import random
import sys

import pytest

import pbbackend as pb
from support.logs import WAIT_S, until
from support.pools import STREAM_WORKER, descendants

LARGE = bytes(200_000)


class Interrupt(KeyboardInterrupt):
    """Told apart from a real one."""


def interrupted(work, point):
    """Raises in `work` at that one of the points where Python runs signal handlers. False if it has fewer.

    Those points are the start of a Python function and the return from a built-in one.
    """
    points, has_raised = itertools.count(), False

    def count(frame, event, _):
        nonlocal has_raised
        if event in ("call", "c_return") and frame.f_code is not interrupted.__code__ and next(points) == point:
            has_raised = True
            raise Interrupt

    gc.disable()  # Python ignores what a finalizer raises.
    try:
        sys.setprofile(count)
        work()
    except Interrupt:
        pass
    except RuntimeError as error:  # What `threading.Condition.wait` can turn an interrupt into.
        if not isinstance(error.__context__, Interrupt):
            raise
    finally:
        sys.setprofile(None)
        gc.enable()
    return has_raised


def at_each_point(work):
    for point in itertools.count():
        if not interrupted(work, point):
            assert point > 10
            return
        yield point


def assert_whole(pool, token):
    """For a pool of one stub."""
    assert pool.submit("echo", token).result(WAIT_S) == token
    health = pool.health()
    assert (health.queued, health.stubs[0].state) == (0, "idle")


@pytest.mark.parametrize("way", ["call", "submit"])
@pytest.mark.parametrize("value", [1, (1,), LARGE], ids=["plain", "small", "large"])
def test_interrupt_at_any_point_of_a_call_leaves_the_pool_whole(rig, way, value):
    pool = rig.start(preload=["asyncio", "logging.handlers"], max_restarts=0)
    pool.submit("echo", LARGE).result()

    def work():
        answer = getattr(pool, way)("echo", value, timeout_s=WAIT_S)
        assert (answer if way == "call" else answer.result()) == value

    for point in at_each_point(work):
        assert_whole(pool, point)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_interrupt_at_any_point_of_a_stream_or_a_batch_costs_no_stub_and_no_seat(rig, concurrency):
    pool = rig.start(worker=STREAM_WORKER, concurrency=concurrency, max_wait_s=0)
    pid, kept = pool.call("pid"), {}

    def read():
        kept[0] = pool.stream("count", timeout_s=WAIT_S)  # Python ignores an interrupt in its finalizer.
        with kept[0] as parts:
            assert next(parts) == 0

    works = [read, lambda: pool.call_batched("echo", 1)] + [lambda: pool.call("echo")] * (concurrency > 1)
    for work in works:
        work()  # It imports, and starts threads.
        kept.clear()
        for _ in at_each_point(work):
            kept.clear()
            gc.collect(1)  # The interrupt's traceback may hold the stream.
            until(lambda: (pool.metrics().in_flight, pool.health().queued) == (0, 0))
    assert pool.call("pid") == pid


def test_interrupt_at_any_point_of_a_call_that_fails_leaves_the_pool_whole(rig):
    pool = rig.start(preload=["asyncio", "logging.handlers"], max_restarts=0)
    with pb.ipc.Arena() as closed:
        pass

    def work():
        with contextlib.suppress(pb.IpcError):
            pool.call("echo", closed)

    for point in at_each_point(work):
        assert_whole(pool, point)


def test_interrupt_while_the_stub_passes_to_a_waiting_call_loses_no_call(rig):
    pool = rig.start(preload=["asyncio", "logging.handlers"], max_restarts=0)
    waiting = []

    class SubmitsWhenSent(pb.ipc.Arena):
        """Its descriptor is asked for once its call has the stub."""

        def fileno(self):
            profile = sys.getprofile()
            sys.setprofile(None)
            if hasattr(self, "is_made"):
                waiting.extend(pool.submit("echo", value) for value in (1, LARGE))
            sys.setprofile(profile)
            return super().fileno()

    with SubmitsWhenSent() as arena:
        arena.is_made, served = True, 0
        for point in at_each_point(lambda: pool.call("evaluate", "None", arena=arena)):
            assert [future.result(WAIT_S) for future in waiting] in ([], [1, LARGE])
            served += len(waiting)
            waiting.clear()
            assert_whole(pool, point)
    assert served


def test_interrupt_at_any_point_of_queueing_or_cancelling_leaves_the_queue_whole(rig, pool):
    held = rig.occupy(pool)
    for _ in at_each_point(lambda: pool.submit("echo", timeout_s=0.001).cancel()):
        assert isinstance(pool.submit("echo", timeout_s=0.001).exception(WAIT_S), pb.StubTimeout)
    rig.release()
    assert held.result(WAIT_S) == "held"
    assert_whole(pool, 0)


def test_interrupt_at_seeded_points_of_a_close_ends_every_call_and_process(rig):
    before, interrupts = set(descendants(os.getpid())), 0
    for point in random.Random(13).sample(range(120), 6):
        pool = rig.start()
        futures = [pool.submit("echo", index) for index in range(3)]
        interrupts += interrupted(pool.close, point)
        pool.close()
        for index, future in enumerate(futures):
            assert isinstance(future.exception(WAIT_S), pb.PoolClosed | pb.StubDied) or future.result() == index
        until(lambda: set(descendants(os.getpid())) <= before)
    assert interrupts >= 3
