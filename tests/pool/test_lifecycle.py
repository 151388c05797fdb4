import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pbbackend as pb
from support.logs import WAIT_S, until
from support.pools import descendants, parent_of, taking_at_least


def states(pool):
    return [stub.state for stub in pool.health().stubs]


def test_health_follows_a_pool_from_before_its_start_to_after_its_close(rig):
    pool = rig.make(stubs=2)
    assert (bool(pool.health()), states(pool)) == (False, ["stopped"] * 2)
    pool.start()
    assert (bool(pool.health()), states(pool)) == (True, ["idle"] * 2)
    rig.occupy(pool)
    (busy,) = (stub for stub in pool.health().stubs if stub.state == "busy")
    assert busy.pid == rig.announced("held")
    assert busy.busy_s > 0
    rig.release()
    pool.close()
    assert (bool(pool.health()), states(pool)) == (False, ["stopped"] * 2)
    assert [stub.pid for stub in pool.health().stubs] == [None, None]


def test_stub_that_hangs_in_initialize_shows_in_health_and_close_ends_it(rig):
    rig.create("hold-start")
    pool = rig.make()
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(pool.start)
        stub = rig.watch([pid := rig.announced("starting")])
        until(lambda: pool.health().stubs[0].pid == pid and pool.health().stubs[0].busy_s > 0.1)
        assert (bool(pool.health()), pool.health().ready, states(pool)) == (False, 0, ["starting"])
        pool.close(timeout_s=None)
        assert isinstance(starting.exception(), pb.PoolClosed)
    assert stub.end_within(0)


def test_replacement_that_hangs_in_initialize_shows_in_health_and_calls_wait_for_it(rig, pool):
    rig.create("hold-start")
    with pytest.raises(pb.StubDied):
        pool.call("end", "exit")
    waiting = pool.submit("pid")
    pid = rig.announced("starting")
    with pytest.raises(pb.StubTimeout):
        pool.call("echo", timeout_s=0.1)
    health = pool.health()
    assert (bool(health), health.queued, states(pool)) == (False, 1, ["restarting"])
    assert health.stubs[0].busy_s >= 0.1
    rig.release("starting")
    assert waiting.result() == pid


def test_close_refuses_new_calls_and_finishes_those_made_even_across_a_death(rig, pool):
    held, dying = rig.occupy(pool), pool.submit("end", "exit")
    with ThreadPoolExecutor(2) as threads:
        waiting = [pool.submit("echo", 1), threads.submit(pool.call, "echo", 2)]
        until(lambda: pool.health().queued == 3)
        closing = threads.submit(pool.close)
        until(lambda: not pool.health())
        for make in pool.call, pool.submit:
            with pytest.raises(pb.PoolClosed):
                make("echo")
        rig.release()
        closing.result()
    assert [future.result(0) for future in [held, *waiting]] == ["held", 1, 2]
    assert isinstance(dying.exception(0), pb.StubDied)
    assert rig.has("finalized.stub-0")


def test_close_ends_stuck_stubs_under_one_deadline_and_fails_their_calls(rig):
    pool = rig.start(stubs=4)
    running = [pool.submit("hold_deaf", f"deaf{index}") for index in range(4)]
    stubs = rig.watch([rig.announced(f"deaf{index}") for index in range(4)])
    waiting = pool.submit("echo")
    with taking_at_least(1):
        pool.close(timeout_s=1)
    assert stubs.end_within(0)
    assert all("the pool closed" in str(future.exception(0)) for future in running)
    assert isinstance(waiting.exception(0), pb.PoolClosed)


def test_finalize_that_hangs_is_ended_and_reported(rig, pool):
    rig.create("hold-finalize")
    with taking_at_least(0.3):
        pool.close(timeout_s=0.3)
    assert "was killed because the pool closed" in rig.messages()[-1]


def test_second_close_can_cut_the_first_short(rig, pool):
    rig.occupy(pool)
    pool.submit("echo")
    with ThreadPoolExecutor(1) as thread:
        first_close = thread.submit(pool.close, timeout_s=None)
        until(lambda: not pool.health())
        pool.close(timeout_s=0)
        first_close.result(WAIT_S)


def test_close_ends_every_descendant_and_writes_the_workers_open_files(rig, pool):
    fork_server = parent_of(pool.call("pid"))
    pool.call("start_children")
    pool.call("leave_a_file_open")
    processes = rig.watch([fork_server, *descendants(fork_server)])
    pool.close()
    assert processes.end_within(0)
    assert (rig.folder / "open-file").read_text() == "buffered"
    assert rig.messages() == []


@pytest.mark.parametrize("preload", [[], ["multiprocessing.util"]], ids=["imported in the stub", "preloaded"])
def test_stub_runs_its_own_exit_functions_and_not_a_preloaded_modules(rig, monkeypatch, preload):
    rig.create("shared")
    rig.create("owner.py", f"import atexit, os; atexit.register(os.remove, {str(rig.folder / 'shared')!r})")
    monkeypatch.syspath_prepend(rig.folder)
    pool = rig.start(preload=[*preload, "owner"])
    pool.call("leave_cleanup_for_the_exit")
    pool.close(timeout_s=None)
    assert [name for name in ("shared", "own-exit-function", "daemon-terminated") if not rig.has(name)] == []
    assert (rig.folder / "buffered.log").read_text() == "buffered\n"
    assert rig.messages() == []


def test_pool_can_be_closed_twice_and_started_again(rig):
    pool = rig.make()
    pool.close()
    with pytest.raises(pb.PoolClosed, match="has not been started"):
        pool.call("echo")
    for _ in range(2):
        with pool:
            assert pool.start().call("note", 1) == [1]
        pool.close()
        with pytest.raises(pb.PoolClosed, match="is closed"):
            pool.call("echo")


def test_pool_outlives_the_thread_that_started_it(rig):
    pool = rig.make()
    fork_servers = []
    thread = threading.Thread(target=lambda: fork_servers.append(parent_of(pool.start().call("pid"))))
    thread.start()
    thread.join()
    until(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"))
    assert pool.health().stubs[0].restarts == 0
    with pytest.raises(pb.StubDied, match=r"\) exited with status 0"):
        pool.call("end", "exit")
    assert [parent_of(pool.call("pid"))] == fork_servers  # It has forked again, so no signal was on its way to it.


def test_hub_that_is_not_open_is_refused(rig):
    with pytest.raises(pb.HubError, match="not open"):
        rig.start(hub=pb.LogHub([]))


def test_a_drain_gives_a_call_that_its_dead_stub_never_took_to_another(rig):
    pool = rig.start(stubs=2)
    next_pid = rig.hang_next_stub(pool)
    future = pool.submit("pid")
    with ThreadPoolExecutor(1) as threads:
        closing = threads.submit(pool.close)
        until(lambda: not pool.health().is_open)
        os.kill(next_pid, signal.SIGKILL)
        closing.result()
    assert future.result() != next_pid


def test_stalled_hub_holds_up_no_deadline_and_no_other_stubs_replies(rig):
    go_on = threading.Event()

    class Stalled:
        def emit(self, records):
            go_on.wait()

    with pb.LogHub([Stalled()], sink_timeout_s=600, export=False) as hub:
        try:
            pool = rig.start(hub=hub, stubs=2)
            stub = rig.watch([pool.call("pid")])
            flood = "[os.write(1, b'x' * 9999 + b'\\n') for _ in iter(int, 1)]"
            with pytest.raises(pb.StubTimeout):
                pool.call("evaluate", flood, timeout_s=2)
            assert stub.end_within(0)
            assert pool.submit("echo", 1).result(WAIT_S) == 1
            rig.occupy(pool)
            assert pool.health().stubs[0].restarts + pool.health().stubs[1].restarts == 0  # The hub is still stalled.
            assert isinstance(pool.submit("echo", timeout_s=0.05).exception(WAIT_S), pb.StubTimeout)
        finally:
            rig.release()
            go_on.set()
            pool.close()
