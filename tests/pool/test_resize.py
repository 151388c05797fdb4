from pathlib import Path

import pytest

import pbbackend as pb
from support.logs import until


def states(pool):
    return {stub.name: stub.state for stub in pool.health().stubs}


def sockets():
    return sum(path.is_socket() for path in Path("/proc/self/fd").iterdir())


def test_new_stubs_take_waiting_calls_and_retired_ones_finish_theirs_first(rig, pool):
    rig.occupy(pool, "first")
    held = [pool.submit("hold", name) for name in ("second", "third")]
    before = sockets()
    pool.resize(3, wait=False)
    pool.resize(3)
    assert "starting" not in states(pool).values()
    pids = rig.watch([rig.announced("second"), rig.announced("third")])
    pool.resize(1)
    assert states(pool) == {"stub-0": "busy", "stub-1": "retiring", "stub-2": "retiring"}
    assert pool.health()
    pool.resize(2)
    assert states(pool) == {"stub-0": "busy", "stub-1": "busy", "stub-2": "retiring"}
    pool.resize(1)
    waiting = pool.submit("pid")
    rig.release("second")
    rig.release("third")
    assert [future.result() for future in held] == ["second", "third"]
    assert pids.end_within()
    until(lambda: states(pool) == {"stub-0": "busy"} and sockets() == before)
    assert (rig.has("finalized.stub-1"), rig.has("finalized.stub-2"), waiting.done()) == (True, True, False)
    rig.release("first")
    assert waiting.result() == rig.announced("first")
    assert (rig.messages(), pool.metrics().restarts) == ([], 0)


def test_failure_to_grow_leaves_the_pool_as_it_was_and_resizing_replaces_what_was_given_up(rig):
    pool = rig.make(max_restarts=0)
    with pytest.raises(pb.PoolClosed):
        pool.resize(2)
    pid = pool.start().call("pid")
    with pytest.raises(ValueError, match="stubs is 0"):
        pool.resize(0)
    rig.create("fail-start", "import")
    with pytest.raises(pb.StubDied, match="no_such_module"):
        pool.resize(3)
    until(lambda: states(pool) == {"stub-0": "idle"})
    assert pool.call("pid") == pid
    (rig.folder / "fail-start").unlink()
    with pytest.raises(pb.StubDied):
        pool.call("end", "exit")
    assert states(pool) == {"stub-0": "failed"}
    pool.resize(1)
    assert states(pool) == {"stub-0": "idle"}
    pool.close()
    with pytest.raises(pb.PoolClosed):
        pool.resize(2)
