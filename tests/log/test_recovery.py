"""The hub's own process is killed."""

import random
import signal
import sys
import time

import pytest

import pbbackend as pb
from support.logs import counts_in_order, generations, messages, until

ONE_FILE = '[pb.FileSink("run.log")]'
TWO_ROTATING = '[pb.FileSink("run.log", max_bytes=200_000), pb.JsonSink("run.jsonl", max_bytes=700_000)]'

# Each writer floods until a record falls back on `logging`, so the file must hold exactly the records before that one.
UNDER_LOAD = """
    import itertools
    expected = counters()
    class Leave(logging.Handler):
        def emit(self, record):
            expected[int(record.args[0])] = record.args[1]
            os._exit(0)
    logging.basicConfig(handlers=[Leave()], level="INFO")

    hub = pb.LogHub(eval(sys.argv[1]), ring_bytes=64 << 10).start()
    say(hub.name)
    for name in "01":
        if os.fork() == 0:
            log.info("%s %d", name, 0)
            say("logging")
            for i in itertools.count(1):
                log.info("%s %d", name, i)
    signal.pause()
"""

NEXT_HUB = """
    with pb.LogHub(eval(sys.argv[1])):
        log.info("next 0")
"""

RECOVER = """
    from pbbackend.cli import main
    sys.argv[1:] = ["recover"]
    main()
"""


def logs_of(sinks):
    return [name for name in ("run.log", "run.jsonl") if name in sinks]


def leave_backlog(box, sinks, count, writer="for i in range(int(sys.argv[1])): log.info('a %d', i)"):
    """Returns the name of a dead hub whose rings hold all that the writer logged."""
    parent, env = box.start_hub(f"{sinks}, ring_bytes=4 << 20")
    parent.freeze()
    box.run(writer, count, env=env)
    parent.kill()
    parent.wait()
    return env["PBBACKEND_HUB"]


@pytest.mark.parametrize("sinks", [ONE_FILE, TWO_ROTATING], ids=["one file", "two rotating files"])
@pytest.mark.parametrize("recoverer", ["command", "next hub"])
def test_parent_killed_under_load_leaves_each_record_once(isolated, sinks, recoverer):
    box, chance = isolated, random.Random(sinks + recoverer)
    for _ in range(6):
        parent = box.start(UNDER_LOAD, sinks)
        hub, _, _ = parent.hear(), parent.hear(), parent.hear()
        time.sleep(chance.uniform(0, 0.01))
        parent.kill()
        parent.wait()
        if chance.random() < 0.5:  # Otherwise recovery races with the writers.
            parent.finish(-signal.SIGKILL)
        if recoverer == "command":
            assert f"{hub}: recovered" in box.recover().stderr
        else:
            box.run(NEXT_HUB, sinks)
        if not parent.stdout.closed:
            parent.finish(-signal.SIGKILL)

        expected = {"0": box.counters[0], "1": box.counters[1]} | ({} if recoverer == "command" else {"next": 1})
        for name in logs_of(sinks):
            assert counts_in_order(messages(box / name)) == expected
            for path in generations(box / name):
                path.unlink()
        assert box.segments(hub) == []
        assert not list(box.folder.glob(".*.next"))


@pytest.mark.parametrize("sinks", [ONE_FILE, TWO_ROTATING], ids=["one file", "two rotating files"])
def test_recovery_that_is_killed_again_and_again_is_finished_by_the_next(isolated, sinks):
    box, chance = isolated, random.Random(sinks)
    hub = leave_backlog(box, sinks, 100_000)

    def state():
        status = (box / "run.log").stat()
        return status.st_ino, status.st_mtime_ns

    for _ in range(8):
        before, recoverer = state(), box.start(RECOVER, preloaded="typer")
        until(lambda before=before, recoverer=recoverer: state() != before or recoverer.poll() is not None)
        time.sleep(chance.uniform(0, 0.001))
        recoverer.kill()
        recoverer.wait()
    box.recover()
    for name in logs_of(sinks):
        assert counts_in_order(messages(box / name)) == {"a": 100_000}
    assert box.segments(hub) == []


def test_recovery_that_cannot_write_keeps_the_records(isolated):
    box, sinks = isolated, '[pb.FileSink("run.log"), pb.JsonSink("run.jsonl")]'
    hub = leave_backlog(box, sinks, 500)
    source = """
        import resource
        from pbbackend.log import recovery
        from pbbackend.log._drain_thread import DrainThread
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # The text fits and the JSON does not.
        # Fixes the worst order: the rings are sealed, and the write fails before recovery asks for the end.
        finish = DrainThread.finish
        DrainThread.finish = lambda thread, deadline: (thread._thread.join(), finish(thread, deadline))
        start = DrainThread._run
        DrainThread._run = lambda thread: (sys.argv[1] == "seal" and thread.drain.request(True), start(thread))
        say([outcome.problem for outcome in recovery.recover_all()])
    """
    for attempt in "seal", "again":
        assert f"cannot write {box / 'run.jsonl'}: File too large" in box.run(source, attempt).stdout
    box.recover()
    for name in logs_of(sinks):
        assert counts_in_order(messages(box / name)) == {"a": 500}
    assert box.segments(hub) == []


def test_a_new_hub_on_a_full_disk_refuses_to_start_over_the_records(box):
    box.isolate(shm_bytes=64 << 20)
    (box / "disk").mkdir()
    box.command("mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", "disk").finish()
    sinks = '[pb.FileSink("disk/run.log")]'
    hub = leave_backlog(box, sinks, 5000)
    refused = box.recover()
    assert refused.returncode == 1
    assert f"{hub} is left as it is: cannot write {box / 'disk/run.log'}: No space left on device" in refused.stderr
    assert "they cannot be saved" in box.start(NEXT_HUB, sinks).finish(1).stderr
    box.command("mount", "-t", "tmpfs", "-o", "remount,size=4m", "tmpfs", "disk").finish()
    box.run(NEXT_HUB, sinks)
    box.command("cp", "disk/run.log", ".").finish()
    assert counts_in_order(messages(box / "run.log")) == {"a": 5000, "next": 1}
    assert box.segments(hub) == []


def test_recovery_leaves_a_live_hub_alone(isolated):
    box = isolated
    live, env = box.start_hub('[pb.FileSink("live.log")]')
    live.freeze()  # So that it looks as dead as a live hub can.
    box.run("log.info('a 0')", env=env)
    before = box.segments(env["PBBACKEND_HUB"])
    dead = leave_backlog(box, ONE_FILE, 10)
    assert env["PBBACKEND_HUB"] not in box.recover().stderr
    assert (box.segments(dead), box.segments(env["PBBACKEND_HUB"])) == ([], before)
    assert messages(box / "live.log") == []
    live.thaw()
    box.run("log.info('a 1')", env=env)
    live.tell()
    live.finish()
    assert messages(box / "live.log") == ["a 0", "a 1"]


def test_a_new_hub_on_another_file_leaves_a_dead_one_alone(isolated):
    hub = leave_backlog(isolated, ONE_FILE, 10)
    isolated.run(NEXT_HUB, '[pb.FileSink("other.log")]')
    assert messages(isolated / "other.log") == ["next 0"]
    isolated.recover()
    assert counts_in_order(messages(isolated / "run.log")) == {"a": 10}
    assert isolated.segments(hub) == []


def test_a_new_hub_waits_for_a_recovery_that_is_under_way(isolated):
    box = isolated
    hub = leave_backlog(box, ONE_FILE, 10)
    halting = """
        from pbbackend.log import recovery
        open_file = recovery.LogFile
        recovery.LogFile = lambda file, **how: (say("has the hub, not the file"), input(), open_file(file, **how))[-1]
        list(recovery.recover_all())
    """
    recoverer = box.start(halting)
    recoverer.hear()
    waiting = """
        sleep = time.sleep
        time.sleep = lambda seconds: (say("waiting"), sleep(seconds))
        with pb.LogHub([pb.FileSink("run.log")]):
            log.info("next 0")
    """
    successor = box.start(waiting)
    successor.hear()
    recoverer.tell()
    recoverer.finish()
    successor.finish()
    assert messages(box / "run.log") == [*(f"a {i}" for i in range(10)), "next 0"]
    assert box.segments(hub) == []


@pytest.mark.parametrize("recoverer", ["command", "next hub"])
def test_a_hub_killed_while_removing_its_segments_has_lost_nothing(isolated, recoverer):
    box = isolated
    parent = box.start("""
        from pbbackend.ipc import shm
        with pb.LogHub([pb.FileSink("run.log")]) as hub:
            say(hub.name)
            log.info("a 0")
            unlink = shm.unlink
            shm.unlink = lambda name: (unlink(name), os.kill(os.getpid(), signal.SIGKILL))
    """)
    hub = parent.hear()
    parent.finish(-signal.SIGKILL)
    box.recover() if recoverer == "command" else box.run(NEXT_HUB, ONE_FILE)
    assert [text for text in messages(box / "run.log") if text != "next 0"] == ["a 0"]
    assert box.segments(hub) == []


@pytest.mark.parametrize("step", range(1, 5))
def test_a_hub_killed_at_each_step_of_a_rotation_loses_and_repeats_nothing(isolated, step):
    source = """
        steps_left = int(sys.argv[1]) + 5  # Two whole rotations come first.
        def counted(change):
            def call(*args):
                global steps_left
                change(*args)
                if (steps_left := steps_left - 1) == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
            return call
        os.link, os.replace = counted(os.link), counted(os.replace)
        with pb.LogHub([pb.FileSink("run.log", max_bytes=1000)]) as hub:
            for i in range(100):
                log.info("a %d", i)
                counters()[0] = i + 1
                hub.flush()
    """
    isolated.start(source, step).finish(-signal.SIGKILL)
    isolated.recover()
    assert counts_in_order(messages(isolated / "run.log"))["a"] - isolated.counters[0] in (0, 1)


def test_recovery_writes_a_line_format_that_only_the_dead_hub_knew(isolated):
    parent = isolated.start("""
        from pbbackend.log import _styles
        from pbbackend.log._line_format import line_format, value
        brief = line_format(value("level_name", "one_line"), ": ", value("message", "lines"), "\\n")
        _styles.STYLES["brief"] = lambda options: brief
        with pb.LogHub([pb.FileSink("run.log", style="brief", level="WARNING")]) as hub:
            log.warning("written")
            hub.flush()
            say(hub.name)
            input()
    """)
    env = {"PBBACKEND_HUB": parent.hear()}
    parent.freeze()
    isolated.run("log.info('filtered'); log.error('recovered %d', 1)", env=env)
    parent.kill()
    parent.wait()
    isolated.recover()
    assert (isolated / "run.log").read_text() == "WARNING: written\nERROR: recovered 1\n"


def test_large_records_are_recovered(isolated):
    hub = leave_backlog(isolated, ONE_FILE, 0, "for letter in 'ab': log.info(letter * 3_000_000)")
    isolated.recover()
    assert messages(isolated / "run.log") == ["a" * 3_000_000, "b" * 3_000_000]
    assert isolated.segments(hub) == []


def test_records_of_a_hub_with_no_file_go_to_standard_output(isolated):
    hub = leave_backlog(isolated, "[pb.LoggingSink()]", 3)
    recovered = isolated.recover()
    assert [line[-3:] for line in recovered.stdout.splitlines()[-3:]] == ["a 0", "a 1", "a 2"]
    assert f"{hub}: recovered 3 records into standard output" in recovered.stderr


def test_records_for_a_standard_output_that_breaks_stay_in_a_file(isolated):
    hub = leave_backlog(isolated, "[pb.LoggingSink()]", 3)
    command = "sh", "-c", 'exec "$0" -m pbbackend recover >/dev/full', sys.executable
    recovered = isolated.command(*command, env={"TMPDIR": str(isolated.folder)}).finish(None)
    (path,) = isolated.folder.glob(f"{hub}-*.log")
    assert messages(path)[-3:] == ["a 0", "a 1", "a 2"]
    assert f"{hub}: recovered 3 records into {path}" in recovered.stderr


def test_what_others_added_to_the_file_meanwhile_stays(isolated):
    leave_backlog(isolated, ONE_FILE, 1)
    (isolated / "run.log").write_text("half a line")
    isolated.recover()
    first, second = (isolated / "run.log").read_text().splitlines()
    assert first == "half a line"
    assert second.endswith(" a 0")


def test_a_writer_that_rarely_logs_falls_back_on_logging_when_the_hub_dies(isolated):
    parent, env = isolated.start_hub(ONE_FILE)
    source = """
        log.warning("before")
        say("logged")
        input()
        time.sleep(0.3)  # Past the next check that the hub is alive.
        log.warning("after")
    """
    writer = isolated.start(source, env=env)
    writer.hear()
    parent.kill()
    parent.wait()
    writer.tell()
    notice, record = writer.finish().stderr.splitlines()
    assert (notice.endswith("has closed or died"), record.split(" ", 4)[4]) == (True, "after")
    isolated.recover()
    assert messages(isolated / "run.log") == ["before"]


def test_a_second_hub_on_the_same_file_is_refused(box, log):
    path = box / "run.log"
    (box / "alias.log").symlink_to(path)
    with pb.LogHub([pb.FileSink(path, max_bytes=200)]) as hub:
        for i in range(10):  # The claim follows the path through rotations.
            log.info("a %d", i)
            hub.flush()
            for name in "run.log", "alias.log":
                with pytest.raises(pb.HubError, match="already in use by a hub"):
                    pb.LogHub([pb.JsonSink(box / name)]).start()
        unrelated = box.start(NEXT_HUB, ONE_FILE, env={"PBBACKEND_HUB": ""})  # A child would log its own crash.
        assert "already in use by a hub" in unrelated.finish(1).stderr
    box.run(NEXT_HUB, ONE_FILE)
    assert counts_in_order(messages(path)) == {"a": 10, "next": 1}
