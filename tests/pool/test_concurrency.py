import asyncio
import os
import signal
import time
from collections import Counter

import numpy as np
import pytest

import pbbackend as pb
from pbbackend.pool import _call_queue
from support.logs import until
from support.pools import STREAM_WORKER


def test_calls_spread_over_the_stubs_up_to_the_limit_and_a_death_fails_only_its_own(rig):
    pool = rig.start(worker=STREAM_WORKER, stubs=2, concurrency=3)
    futures = [pool.submit("sleep", f"call{index}") for index in range(7)]
    pids = [rig.announced(f"call{index}") for index in range(6)]
    assert list(Counter(pids).values()) == [3, 3]
    assert (pool.metrics().in_flight, pool.health().queued) == (6, 1)
    os.kill(pids[0], signal.SIGKILL)
    assert rig.announced("call6") not in pids
    assert [future.done() for future in futures] == [*(pid == pids[0] for pid in pids), False]
    assert all(isinstance(future.exception(), pb.StubDied) for future in futures if future.done())


def test_each_caller_gets_its_own_answer_fields_and_deadline(rig, monkeypatch):
    monkeypatch.setattr(_call_queue, "_GRACE_S", 1.0)
    pool = rig.start(worker=STREAM_WORKER, concurrency=50)

    async def request(number):
        with pb.context(request=number):
            assert await pool.acall("say", number) == number
        array = np.full([1, 3000, 50_000][number % 3], number)
        assert np.array_equal(await pool.acall("later", array), array)

    async def main():
        await asyncio.gather(*map(request, range(120)))

    asyncio.run(main())
    said = {record.message: record.fields for record in rig.logged() if record.message != "later"}
    assert said == {str(number): {"request": number} for number in range(120)}

    patient = pool.submit("sleep", "patient")
    with pytest.raises(pb.StubTimeout, match="is cancelled"):
        pool.call("sleep", "late", timeout_s=0.2)
    until(lambda: pool.metrics().in_flight == 1)
    pool.call("release")
    pid = pool.call("pid")
    assert patient.result() == ("patient", pid, False)

    with pytest.raises(pb.StubTimeout):
        pool.call("hold", timeout_s=0.2)  # It blocks the stub's loop, so it cannot heed its cancellation.
    until(lambda: pool.health() and pool.health().stubs[0].pid != pid)
    with pb.ipc.Arena() as closed:
        pass
    with pytest.raises(pb.IpcError, match="closed"):
        pool.call("echo", closed)
    assert pool.metrics().in_flight == 0


def test_calls_that_a_stuck_stub_never_read_hold_up_nothing_and_go_to_its_replacement(rig):
    pool = rig.start(worker=STREAM_WORKER, concurrency=40)
    pid = pool.call("pid")
    holding = pool.submit("hold_gil", 600)
    rig.announced("held")
    futures = [pool.submit("note", [index, bytes(30_000)]) for index in range(30)]
    assert pool.health().stubs[0].state == "busy"
    os.kill(pid, signal.SIGKILL)
    assert isinstance(holding.exception(), pb.StubDied)
    errors = [future.exception() for future in futures]
    taken = errors.index(None)
    assert all(isinstance(error, pb.StubDied) for error in errors[:taken])
    assert [note[0] for note in futures[-1].result()] == list(range(taken, 30))


def test_result_is_copied_before_the_next_call_can_change_it(rig):
    buffer = np.zeros(50_000)

    async def fill(number):
        buffer[:] = number
        return buffer

    pool = rig.start(worker=STREAM_WORKER, concurrency=40, parent={"fill": fill})
    for size in 3000, 50_000:  # The first fills the socket, and the second needs an arena.
        futures = [pool.submit("reuse", np.full(size, number)) for number in range(40)]
        assert [set(np.unique(future.result())) for future in futures] == [{number} for number in range(40)]
    assert [set(np.unique(each)) for each in pool.call("aask", "fill", [*range(20)])] == [{n} for n in range(20)]


def test_deadline_of_a_call_that_never_began_kills_no_other(rig, monkeypatch):
    monkeypatch.setattr(_call_queue, "_GRACE_S", 1.0)
    pool = rig.start(worker=STREAM_WORKER, concurrency=4)
    holding = rig.occupy(pool)  # It blocks the stub's loop.
    with pytest.raises(pb.StubTimeout, match="is cancelled"):
        pool.call("note", "late", timeout_s=0.2)
    time.sleep(1.1)  # That the grace passes is what is being tested.
    rig.release()
    assert (holding.result(), pool.call("take_notes")) == ("held", [])
