"""Hubs by name, and `pbbackend level`."""

import os
import random
import signal
import sys

import pytest

import pbbackend as pb
from pbbackend import cli
from pbbackend.log._control import Control
from pbbackend.testing import Collector
from support.logs import messages


@pytest.fixture
def name():
    """One that no other test run on this machine has."""
    return f"wéb-{os.urandom(4).hex()}"


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["pbbackend", *words])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, err = capsys.readouterr()
        assert status in (None, ended.value.code), err
        return out + err

    return run


def test_a_change_reaches_a_running_writer_at_once_and_leaves_one_record(box, name, command):
    source = """
        pb.attach(sys.argv[1])
        while step := input():
            for logger in "app", "app.db.pool":
                pb.get_logger(logger).debug("%s %s", step, logger)
            say(step)
    """
    sink = Collector()
    with pb.LogHub([sink], name=name, export=False) as hub:
        writer, title = box.start(source, name), f"{name} (pid {os.getpid()})"

        def write(step):
            print(step, file=writer.stdin, flush=True)
            writer.hear()

        write("a")
        said = command("level", name, "debug", "--logger", "app.db")
        assert said == f"{title}: the level of app.db is now DEBUG, and was INFO (inherited)\n"
        assert len(sink.records) == 1
        write("b")
        hub.set_level(15, "other")
        command("level", hub.name, "CRITICAL")
        assert command("level", name) == f"{title}\n  root CRITICAL\n  app.db DEBUG\n  other 15\n"
        write("c")
        command("level", name, "inherit", "--logger", "app.db")
        assert command("level", name, "--logger", "app.db") == f"{title}\n  app.db CRITICAL (inherited)\n"
        write("d")
        command("level", name, "NOTSET", "--logger", "other")
        command("level", name, "10")
        write("e")
        assert command("level", name) == f"{title}\n  root DEBUG\n"
        assert f"{name} ({hub.name}): pid {os.getpid()}" in command("doctor", status=None)
        assert "'loud' is not a level" in command("level", name, "loud", status=1)
        unknown = command("level", f"{name}x", "DEBUG", status=1)
        assert f"'{name}x' is not the name of a live hub" in unknown
        assert title in unknown
    assert [text.partition(",")[0].removeprefix("the level of ") for text in sink.messages] == [
        *("app.db is now DEBUG", "b app.db.pool", "root is now CRITICAL", "c app.db.pool"),
        *("app.db is now CRITICAL (inherited)", "other is now CRITICAL (inherited)"),
        *("root is now DEBUG", "e app", "e app.db.pool"),
    ]


def test_of_hubs_that_start_at_once_one_gets_the_name_and_a_dead_one_does_not_keep_it(box, name):
    box.isolate()
    source = """
        def contend():
            while not counters()[0]:
                time.sleep(0.0001)
            try:
                pb.LogHub([], name=sys.argv[1]).start()
            except pb.HubError as error:
                say(str(error))
                os._exit(0)
            say(os.getpid())
            signal.pause()
        for _ in range(4):
            os.fork() or contend()
        counters()[0] = 1
        for _ in range(4):
            os.wait()
        pb.LogHub([], name=sys.argv[1]).start()
    """
    program = box.start(source, name)
    winner, *refusals = sorted((program.hear() for _ in range(4)), key=lambda said: isinstance(said, str))
    refusal = f"the name '{name}' is already in use by the hub of process {winner}"
    assert [text.partition(":")[0] for text in refusals] == [refusal] * 3
    os.kill(winner, signal.SIGKILL)
    program.finish()


def test_a_servers_two_masters_share_the_name_and_a_writer_follows_it(box, name, command):
    source = """
        import subprocess
        is_first = "SECOND" not in os.environ
        with pb.LogHub([pb.FileSink(f"{is_first}.log")], name=sys.argv[1], export=False):
            say(os.getpid())
            if is_first:
                input()
                subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"SECOND": "1"})
            while not counters()[is_first]:
                time.sleep(0.002)
        say("closed")
    """
    server = box.start(source, name)
    first = server.hear()
    writer = box.start("pb.attach(sys.argv[1]); say(0); input(); log.debug('followed')", name)
    writer.hear()
    server.tell()
    second = server.hear()
    assert [line.partition(":")[0] for line in command("level", name, "DEBUG").splitlines()] == [
        f"{name} (pid {pid})" for pid in (second, first)
    ]
    with pytest.raises(pb.HubError, match="already in use"):
        pb.LogHub([], name=name).start()
    box.counters[True] = 1
    server.hear()
    writer.tell()
    assert writer.finish().stderr == ""
    box.counters[False] = 1
    server.finish()
    change = "the level of root is now DEBUG, and was INFO (default)"
    assert (messages(box / "True.log"), messages(box / "False.log")) == ([change], [change, "followed"])


def test_no_change_is_lost_to_the_hubs_own_nor_torn_by_a_kill(box, name):
    source = """
        from pbbackend.log.live_levels import LiveHub
        (hub,), shared = LiveHub.named(sys.argv[1]), counters()
        while input():
            if (pid := os.fork()) == 0:
                while True:
                    hub.set_level(shared[0] + 1, "theirs")
                    shared[0] += 1
            say(pid)
            say(os.wait()[0])
    """
    chance, padding = random.Random(1), {f"{'x' * 1500}{number}": 30 for number in range(10)}
    with pb.LogHub([], name=name, levels=padding) as hub:
        changer, ours = box.start(source, name), 0
        for _ in range(40):
            print("go", file=changer.stdin, flush=True)
            pid, goal = changer.hear(), box.counters[0] + chance.randrange(1, 20)
            while box.counters[0] < goal:
                returned = box.counters[0]
                hub.set_level(ours := ours + 1, "ours")
                assert pb.get_logger("theirs").getEffectiveLevel() >= returned
                assert pb.get_logger("ours").getEffectiveLevel() == ours
            os.kill(pid, signal.SIGKILL)
            changer.hear()
            levels = dict(Control.open(hub.name).levels.read())
            theirs = levels.pop("theirs")
            assert (theirs - box.counters[0] in (0, 1), levels) == (True, padding | {"ours": ours})
            assert pb.get_logger("theirs").isEnabledFor(theirs)
            assert not pb.get_logger("theirs").isEnabledFor(theirs - 1)
