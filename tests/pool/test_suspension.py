"""Processes that are stopped by a signal, and later continued."""

import contextlib
import os
import signal
import time

import pytest

from support.logs import WAIT_S, until
from support.pools import WORKER, descendants, parent_of, state_of


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: state_of(pid) == "T")


@pytest.mark.parametrize(
    "work",
    [
        'say(pool.call("hold", timeout_s=3))',
        'held = pool.submit("hold", timeout_s=3); pool.call("echo", timeout_s=3); say(held.result())',
        'held = pool.submit("hold"); pool.close(timeout_s=3); say(held.result())',
    ],
    ids=["blocking call", "future and waiting call", "close"],
)
def test_time_in_which_the_whole_job_is_suspended_counts_against_no_deadline(rig, box, work):
    host = box.start(f"""
        with pb.LogHub([]), pb.StubPool("{WORKER}", stubs=1, args={{"folder": "."}}) as pool:
            {work}
    """)
    rig.announced("held")
    others = descendants(host.pid)
    until(lambda: all(state_of(int(thread)) == "S" for thread in os.listdir(f"/proc/{host.pid}/task")))
    host.freeze()
    for pid in others:
        stop(pid)
    time.sleep(3.2)  # The suspension itself.
    host.thaw()
    until(lambda: all(state_of(int(thread)) == "S" for thread in os.listdir(f"/proc/{host.pid}/task")))
    rig.release()
    for pid in others:
        with contextlib.suppress(ProcessLookupError):  # Closing continues them, and they may have ended.
            os.kill(pid, signal.SIGCONT)
    assert host.hear() == "held"
    host.finish()


def test_stopped_stub_is_given_no_call_until_it_is_continued(rig):
    pool = rig.start(stubs=2)
    stopped = pool.call("pid")  # The stub that was used last would be used next.
    stop(stopped)
    until(lambda: state_of(parent_of(stopped)) == "S")
    until(lambda: all(state_of(int(thread)) == "S" for thread in other_threads()))
    assert pool.submit("pid").result(WAIT_S) != stopped
    rig.occupy(pool)
    waiting = pool.submit("pid")
    assert pool.health().queued == 1
    os.kill(stopped, signal.SIGCONT)
    assert waiting.result(WAIT_S) == stopped


def other_threads():
    return set(os.listdir("/proc/self/task")) - {str(os.getpid())}


def test_close_continues_stopped_stubs_and_their_fork_server(rig):
    pool = rig.start(stubs=2)
    held = rig.occupy(pool)
    pids = [stub.pid for stub in pool.health().stubs]
    for pid in parent_of(pids[0]), *pids:
        stop(pid)
    rig.release()
    pool.close(timeout_s=None)
    assert held.result(0) == "held"
    assert (rig.has("finalized.stub-0"), rig.has("finalized.stub-1"), rig.messages()) == (True, True, [])
