import gc
import os
import random
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pbbackend as pb
from support.logs import until
from support.pools import WORKER_FILE, descendants, descriptors, line_of, parent_of, taking_at_least

CAUSES = {
    "SIGKILL": "was killed by SIGKILL",
    "SIGSEGV": "was killed by SIGSEGV",
    "exit": "exited with status 0",
    "import": "ModuleNotFoundError: No module named 'no_such_module'",
}
SEGFAULT = f'File "{WORKER_FILE}", line {line_of("segfault")} in end'


@pytest.mark.parametrize("how", ["SIGKILL", "SIGSEGV", "exit"])
def test_death_in_a_call_names_stub_cause_and_last_records(rig, pool, how):
    pid = pool.call("pid")
    with pytest.raises(pb.StubDied) as caught:
        pool.call("end", how)
    message = str(caught.value)
    assert message.startswith(f"stub-0 (pid {pid}) {CAUSES[how]}")
    assert f"about to end by {how}" in message
    assert (SEGFAULT in message) == (how == "SIGSEGV")
    assert CAUSES[how] in pool.health().stubs[0].last_death
    assert pool.call("pid") != pid
    assert pool.health().stubs[0].restarts == 1


def test_import_error_in_a_call_is_an_ordinary_exception(pool):
    with pytest.raises(pb.StubError, match=CAUSES["import"]):
        pool.call("end", "import")
    assert pool.health()


@pytest.mark.parametrize("how", CAUSES)
def test_death_at_the_start_names_stub_cause_and_last_records(rig, how):
    before = set(descendants(os.getpid()))
    rig.create("fail-start", how)
    pool = rig.make(stubs=2)
    with pytest.raises(pb.StubDied, match=rf"^stub-\d \(pid \d+\) .*{CAUSES[how]}") as caught:
        pool.start()
    assert f"about to end by {how}" in str(caught.value)
    assert (SEGFAULT in str(caught.value)) == (how == "SIGSEGV")
    assert not pool.health()
    assert set(descendants(os.getpid())) <= before


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import no_such_module", r"no_such_module.*broken.py:1"),
        ("\nclass", r"SyntaxError.*broken.py:2"),
        ("", "does not define Worker"),
    ],
)
def test_worker_that_cannot_be_imported_is_explained(rig, source, words):
    rig.create("broken.py", source)
    with pytest.raises(pb.StubDied, match=words):
        rig.start(worker=f"{rig.folder}/broken.py:Worker")


def test_preload_that_cannot_be_imported_is_explained(rig):
    with pytest.raises(pb.StubDied, match="No module named 'no_such_module'"):
        rig.start(preload=["no_such_module"])


def test_restarts_back_off_and_end_and_waiting_calls_fail(rig):
    pool = rig.start(max_restarts=3)
    rig.create("fail-start", "import")
    with taking_at_least(0.3):
        futures = [pool.submit("end", "exit"), pool.submit("echo")]
        with pytest.raises(pb.StubDied, match=r"used up its restarts.*no_such_module"):
            pool.call("echo")
    assert all(isinstance(future.exception(), pb.StubDied) for future in [*futures, pool.submit("echo")])
    plans = [record.message.rpartition("; ")[2] for record in rig.logged() if record.logger == "pbbackend.pool"]
    assert plans == [
        "restarting it",
        "restarting it in 0.1 s",
        "restarting it in 0.2 s",
        "giving it up after 4 deaths in a row",
    ]
    assert [(stub.state, stub.restarts, stub.pid) for stub in pool.health().stubs] == [("failed", 3, None)]


def test_an_answer_clears_the_count_of_deaths(rig):
    pool = rig.start(max_restarts=1)
    for _ in range(4):
        with pytest.raises(pb.StubDied):
            pool.call("end", "exit")
        assert pool.call("echo", 1) == 1


def test_other_stubs_serve_after_one_is_given_up(rig):
    pool = rig.start(stubs=2, max_restarts=0)
    with pytest.raises(pb.StubDied):
        pool.call("end", "exit")
    assert pool.call("echo", 1) == 1
    assert (bool(pool.health()), pool.health().ready) == (False, 1)


@pytest.mark.parametrize("way", ["call", "submit"])
@pytest.mark.parametrize("value", [1, bytes(1 << 20)], ids=["small", "large"])
def test_call_that_a_dead_stub_never_saw_goes_to_its_replacement(rig, pool, way, value):
    pid = rig.hang_next_stub(pool)
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(pool.call, "note", value) if way == "call" else pool.submit("note", value)
        until(lambda: pool.health().stubs[0].state == "busy")
        second = pool.submit("note", 2)
        os.kill(pid, signal.SIGKILL)
        assert (first.result(), second.result()) == ([value], [value, 2])


@pytest.mark.parametrize("how", ["SIGKILL", "abort", "exit"])
def test_death_notice_comes_after_all_that_the_stub_logged(rig, pool, how):
    with pytest.raises(pb.StubDied):
        pool.call("flood", 30_000, how)
    *before, notice = rig.logged()
    assert (notice.logger, notice.level, notice.fields) == ("pbbackend.pool", 40, {"stub": "stub-0"})
    expected = [*(f"line {index}" for index in range(30_000)), f"about to end by {how}"]
    assert [record.message for record in before if record.logger == "worker"] == expected
    assert any(record.message.startswith("unfinished last line") for record in before)


def test_stub_killed_while_logging_leaves_no_gap_before_the_notice(rig, pool):
    flooding = pool.submit("flood")
    pid = rig.announced("flooding")
    until(lambda: rig.hub.stats().delivered)
    os.kill(pid, signal.SIGKILL)
    assert isinstance(flooding.exception(), pb.StubDied)
    *lines, notice = rig.messages()
    assert lines
    assert lines == [f"line {index}" for index in range(len(lines))]
    assert "SIGKILL" in notice


def test_death_is_noticed_while_a_child_holds_the_stubs_descriptors(rig, pool):
    with pytest.raises(pb.StubDied, match="exited with status 0"):
        pool.call("fork_and_end")
    child = rig.watch([rig.announced("child")])
    pool.close()
    assert child.end_within(0)


def test_stub_that_closes_its_descriptors_is_replaced(pool):
    with pytest.raises(pb.StubDied, match="closed its connection"):
        pool.call("evaluate", "os.closerange(3, 1000) or time.sleep(600)")
    assert pool.call("echo", 1) == 1


def test_large_args_reach_each_stub_and_each_replacement(rig):
    pool = rig.start(stubs=2, args={"folder": rig.folder, "large": bytes(1 << 20)})
    for _ in range(2):
        assert pool.call("evaluate", "len(self.args['large'])") == 1 << 20
        with pytest.raises(pb.StubDied):
            pool.call("end", "exit")
    until(pool.health)


def test_args_that_can_no_longer_be_sent_fail_the_start(rig):
    with pb.ipc.Arena() as arena:
        pool = rig.make(args=[arena])
    with pytest.raises(pb.StubDied, match="could not be started: the arena is closed"):
        pool.start()


def test_stubs_children_end_with_it(rig, pool):
    in_its_group = rig.watch(pool.call("start_children")[:1])
    with pytest.raises(pb.StubDied):
        pool.call("end", "SIGKILL")
    assert in_its_group.end_within()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_killed_fork_server_takes_its_stubs_along_and_all_are_replaced(rig, number):
    pool = rig.start(stubs=2)
    pids = [stub.pid for stub in pool.health().stubs]
    old = rig.watch([*pids, pool.call("start_children")[0]])
    rig.watch(descendants(parent_of(pids[0])))  # The child that left its group outlives a killed fork server.
    held = rig.occupy(pool)
    os.kill(parent_of(pids[0]), number)
    with pytest.raises(pb.StubDied, match="ended with its fork server"):
        held.result()
    assert old.end_within()
    assert pool.call("pid") not in pids
    until(pool.health)


def test_deaths_leave_no_descriptor_process_or_thread(rig, pool):
    def count_resources():
        fork_server = parent_of(pool.submit("pid").result())
        gc.collect()
        return descriptors(), len(descendants(fork_server)), threading.active_count()

    pool.submit("end", "exit").exception()  # The first notice opens this process's ring.
    before = count_resources()
    for _ in range(10):
        with pytest.raises(pb.StubDied):
            pool.call("end", "exit")
        os.kill(pool.call("pid"), signal.SIGKILL)
        pool.call("echo")
    until(lambda: count_resources() == before)


def test_every_call_ends_with_its_own_answer_or_a_death_while_stubs_are_killed(rig):
    pool = rig.start(stubs=3, max_restarts=1000)
    chance, deaths = random.Random(1), []

    def ask(thread):
        for index in range(100):
            value = [thread, index]
            try:
                if value == [0, 50]:  # So that at least one death is in a call.
                    pool.call("evaluate", "signal.raise_signal(signal.SIGALRM)")
                if thread == 0 and chance.random() < 0.1:
                    pool.call("evaluate", f"signal.setitimer(0, {chance.uniform(1e-5, 2e-3)})")  # SIGALRM ends it.
                assert (pool.call("echo", value) if index % 2 else pool.submit("echo", value).result()) == value
            except pb.StubDied as error:
                deaths.append(str(error))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(ask, range(6)))
    until(lambda: pool.health() and sum(stub.restarts for stub in pool.health().stubs))
    assert deaths
    assert all(re.match(r"stub-\d \(pid \d+\) was killed by SIGALRM", death) for death in deaths)
