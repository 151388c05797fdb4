"""Every kind of call at once, while stubs are killed, calls cancelled and the pool resized."""

import asyncio
import contextlib
import gc
import itertools
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

import pbbackend as pb
from support.logs import until
from support.pools import STREAM_WORKER, descendants

DISTURBANCES = 15
SIZES = [1, 1, 1, 1000, 10_000, 40_000]


def blocking_step(pool, chance, value):
    """Returns what must equal `value`."""
    match chance.randrange(6):
        case 0:
            return pool.call("echo", value, timeout_s=chance.choice([None, 600]))
        case 1:
            future = pool.submit(chance.choice(["echo", "later"]), value)
            if chance.random() < 0.5:
                pool.cancel(future)
            return future.result()
        case 2:
            return pool.call_batched("echo", value)
        case 3:
            return pool.call("ask", chance.choice(["same", "asame"]), value)
        case 4:
            assert list(pool.stream(chance.choice(["count", "acount"]), 40)) == list(range(40))
            return value
        case _:
            return list(itertools.islice(pool.stream("count", value=value), chance.randint(1, 6)))[-1]


async def async_step(pool, chance, value):
    match chance.randrange(4):
        case 0 | 1:
            return await pool.acall(chance.choice(["echo", "later"]), value, timeout_s=chance.choice([None, 600]))
        case 2:
            return await pool.acall_batched("later", value)
        case _:
            return [part async for part in pool.astream("acount", 6, value)][-1]


@pytest.mark.parametrize(("concurrency", "seed"), [(1, 1), (4, 2)])
def test_each_call_ends_with_its_own_answer_or_its_own_cause_and_nothing_is_left(rig, concurrency, seed):
    async def asame(value):
        return value

    def leftovers():
        gc.collect()
        threads = {thread for thread in threading.enumerate() if thread.name.startswith("pbbackend")}
        with os.scandir("/proc/self/fd") as entries:
            files = [os.path.realpath(entry) for entry in entries]
        return threads, set(descendants(os.getpid())), Counter(file for file in files if "/dev/shm/" not in file)

    before, outcomes, killed = leftovers(), Counter(), set()
    parent = {"same": lambda value: value, "asame": asame}
    options = {"concurrency": concurrency, "parent": parent, "max_restarts": 1000, "max_batch": 4}
    pool = rig.start(worker=STREAM_WORKER, stubs=2, preload=["numpy", "asyncio"], **options)
    is_done = threading.Event()

    def values(chance):
        while not is_done.is_set():
            yield np.full(chance.choice(SIZES), chance.random())

    @contextlib.contextmanager
    def counting():
        try:
            yield
            outcomes["ok"] += 1
        except (CancelledError, asyncio.CancelledError):
            outcomes["cancelled"] += 1
        except pb.StubDied as error:
            outcomes["died" if any(f"(pid {pid})" in str(error) for pid in killed.copy()) else str(error)] += 1

    def use_from_a_thread(chance):
        for value in values(chance):
            with counting():
                assert np.array_equal(blocking_step(pool, chance, value), value)

    async def use_from_a_task(chance):
        for value in values(chance):
            task = asyncio.create_task(async_step(pool, chance, value))
            if chance.random() < 0.3:
                asyncio.get_running_loop().call_later(chance.uniform(0, 0.003), task.cancel)
            with counting():
                assert np.array_equal(await task, value)

    async def use_from_a_loop(first_seed):
        await asyncio.gather(*(use_from_a_task(random.Random(first_seed + index)) for index in range(3)))

    def disturb(chance):
        try:
            for _ in range(DISTURBANCES):
                target = outcomes["ok"] + 30
                until(lambda target=target: outcomes["ok"] >= target or any(user.done() for user in users))
                if chance.random() < 0.4:
                    pool.resize(chance.randint(1, 3), wait=False)
                elif pids := [stub.pid for stub in pool.health().stubs if stub.state == "busy"]:
                    killed.add(pid := chance.choice(pids))
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
        finally:
            is_done.set()

    with ThreadPoolExecutor(5) as threads:
        users = [threads.submit(use_from_a_thread, random.Random(100 * seed + index)) for index in range(3)]
        users.append(threads.submit(asyncio.run, use_from_a_loop(100 * seed + 10)))
        disturbing = threads.submit(disturb, random.Random(seed))
        asyncio.run(use_from_a_loop(100 * seed + 20))  # The main thread's calls take a path of their own.
        for each in *users, disturbing:
            each.result()
    assert killed
    assert {"ok", "cancelled"} <= set(outcomes) <= {"ok", "cancelled", "died"}
    until(lambda: pool.health() and (pool.metrics().in_flight, pool.metrics().queued) == (0, 0))
    assert pool.metrics().total.outcomes["error"] == 0
    pool.close()
    deaths = [record.message for record in rig.logged() if record.level > 20]
    assert all("was killed by SIGKILL" in death for death in deaths)
    until(lambda: all(now <= earlier for now, earlier in zip(leftovers(), before, strict=True)))
