"""Where a worker is held, only the event loop releases it: a call that blocked the loop would never return."""

import asyncio
import os

import numpy as np
import pytest

import pbbackend as pb
from support.logs import WAIT_S
from support.pools import cpu_s, descendants, descriptors


async def until(condition):
    async with asyncio.timeout(WAIT_S):
        while not condition():
            await asyncio.sleep(0.001)


def test_loop_runs_during_the_start_a_call_and_the_close(rig):
    rig.create("hold-start")
    rig.create("hold-finalize")

    async def release():
        for marker_file, name in ("starting", "starting"), ("held", "held"), ("finalized.stub-0", "finalize"):
            await until(lambda marker_file=marker_file: rig.has(marker_file))
            rig.release(name)

    async def main():
        releasing = asyncio.create_task(release())
        async with rig.make() as pool:
            assert await pool.acall("hold") == "held"
        assert releasing.done()

    asyncio.run(main())
    assert rig.messages() == []


@pytest.mark.parametrize("source", ["len(array)", "sys.modules['numpy'].ones(1 << 23)"], ids=["argument", "result"])
def test_large_arrays_are_copied_by_neither_the_event_loop_nor_the_pools_io_loop(rig, source):
    pool = rig.start(preload=["numpy"])
    array = np.ones(1 << 23) if "array" in source else None
    loops = "MainThread", "pbbackend-pool"

    async def main():
        before_s = sum(map(cpu_s, loops))
        for _ in range(3):
            await pool.acall("evaluate", source, array=array)
        assert sum(map(cpu_s, loops)) - before_s < cpu_s("pbbackend-copy") / 2

    asyncio.run(main())


def test_errors_arrive_as_themselves(rig):
    async def main():
        async with rig.make() as pool:
            with pytest.raises(pb.StubError, match="outer"):
                await pool.acall("fail")
            with pytest.raises(pb.StubDied):
                await pool.acall("end", "exit")
            with pytest.raises(pb.StubTimeout):
                await pool.acall("hold", timeout_s=0.1)
            rig.release()
        rig.create("fail-start", "exit")
        with pytest.raises(pb.StubDied):
            async with pool:
                pass

    asyncio.run(main())


def test_stream_of_cancelled_calls_restarts_nothing(rig, pool):
    async def main():
        for index in range(20):
            running = asyncio.create_task(pool.acall("hold", f"call{index}"))
            waiting = asyncio.create_task(pool.acall("note", index))
            await until(lambda index=index: rig.has(f"call{index}"))
            for task in running, waiting:
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task
            assert (pool.health().stubs[0].state, pool.health().queued) == ("busy", 0)
            rig.release(f"call{index}")
        assert await pool.acall("note", "last") == ["last"]

    asyncio.run(main())
    assert pool.health().stubs[0].restarts == 0


def test_cancelled_call_keeps_its_deadline_after_its_loop_has_gone(rig, pool, caplog):
    async def main():
        task = asyncio.create_task(pool.acall("hold", timeout_s=1))
        await until(lambda: rig.has("held"))
        task.cancel()

    asyncio.run(main())
    assert pool.call("pid") != rig.announced("held")
    assert caplog.records == []


@pytest.mark.parametrize("moment", ["at once", "starting", "closing"])
def test_cancelled_block_leaves_no_process(rig, moment):
    before = set(descendants(os.getpid()))
    pool = rig.make()
    if moment != "closing":
        rig.create("hold-start")

    async def use():
        async with pool:
            pool.submit("hold")

    async def main():
        task = asyncio.create_task(use())
        await asyncio.sleep(0)
        if moment == "starting":
            await until(lambda: rig.has("starting"))
        if moment == "closing":
            await until(lambda: rig.has("held") and not pool.health().is_open)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await asyncio.wait_for(task, WAIT_S)
        assert set(descendants(os.getpid())) <= before

    asyncio.run(main())


def test_each_tasks_fields_come_back_on_its_records(rig):
    async def request(pool, number):
        with pb.context(request=number):
            await pool.acall("evaluate", "log.info('%d', number)", number=number)

    async def main():
        async with rig.make(stubs=2) as pool:
            await asyncio.gather(*(request(pool, number) for number in range(50)))

    asyncio.run(main())
    assert {record.message: record.fields for record in rig.logged()} == {str(n): {"request": n} for n in range(50)}


def test_calls_go_on_while_their_event_loop_is_blocked(pool):
    async def main():
        tasks = [asyncio.create_task(pool.acall("note", index)) for index in range(5)]
        await asyncio.sleep(0)
        assert pool.call("note", 5, timeout_s=WAIT_S) == list(range(6))
        assert [len(notes) for notes in await asyncio.gather(*tasks)] == [1, 2, 3, 4, 5]

    asyncio.run(main())
    before = descriptors()
    assert asyncio.run(pool.acall("echo", 1)) == 1
    assert descriptors() == before
