"""Stubs that cannot start: for good, or for the moment."""

import os
import resource
import signal

import pytest

import pbbackend as pb
from support.logs import WAIT_S, messages, until
from support.pools import WORKER, WORKER_FILE, parent_of, taking_at_least


def test_initialize_that_hangs_fails_the_start_with_its_stack(rig):
    rig.create("hold-start")
    with taking_at_least(4), pytest.raises(pb.StubDied, match="its worker took more than start_timeout_s=4") as caught:
        rig.start(start_timeout_s=4, preload=["asyncio", "logging.handlers"])
    assert f'File "{WORKER_FILE}"' in str(caught.value)


def test_preload_that_hangs_fails_the_start(rig, monkeypatch):
    monkeypatch.syspath_prepend(rig.folder)
    rig.create("stuck.py", "import time; time.sleep(600)")
    with pytest.raises(pb.StubDied, match=r"`preload` took more than start_timeout_s=0\.2"):
        rig.start(start_timeout_s=0.2, preload=["stuck"])


def test_shortage_in_initialize_is_logged_once_and_uses_up_no_restarts(rig):
    pool = rig.start(max_restarts=1)
    rig.create("fail-start", "shortage")
    with pytest.raises(pb.StubDied):
        pool.call("end", "exit")
    waiting = pool.submit("echo", 1)
    until(lambda: pool.health().stubs[0].restarts > 3)
    (rig.folder / "fail-start").unlink()
    assert waiting.result(WAIT_S) == 1
    _, shortage = (record.message for record in rig.logged() if record.level >= 30)
    assert "No space left on device" in shortage


def test_stub_is_replaced_once_its_fork_server_has_descriptors_again(rig):
    pool = rig.start(stubs=2, max_restarts=1)
    held = rig.occupy(pool)
    pid = pool.call("pid")
    server = parent_of(pid)
    limits = resource.prlimit(server, resource.RLIMIT_NOFILE)
    resource.prlimit(server, resource.RLIMIT_NOFILE, (3, limits[1]))
    os.kill(pid, signal.SIGKILL)
    until(lambda: sum(stub.restarts for stub in pool.health().stubs) > 3)
    resource.prlimit(server, resource.RLIMIT_NOFILE, limits)
    assert pool.call("echo", 1, timeout_s=WAIT_S) == 1
    rig.release()
    assert held.result(WAIT_S) == "held"


def test_stub_is_replaced_once_the_host_has_descriptors_again(box):
    assert (
        box.ask(f"""
        import resource
        with (
            pb.LogHub([pb.FileSink("run.log")]) as hub,
            pb.StubPool("{WORKER}", stubs=1, args={{"folder": "."}}, max_restarts=1) as pool,
        ):
            hub.get_logger("pool").info("so that the ring for notices is open")
            hub.flush()
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            pool.submit("end", "exit").exception()
            assert isinstance(pool.submit("echo", timeout_s=1).exception(), pb.StubTimeout)
            while "Too many open files" not in pool.health().stubs[0].last_death:
                time.sleep(0.01)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            say(pool.call("echo", "answered"))
    """)
        == "answered"
    )
    assert sum("until the shortage has passed" in message for message in messages(box / "run.log")) == 1
