"""The hub's process is terminated, suspended or patched, or its streams are not read."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

import pbbackend as pb
from pbbackend._util.deadline import Deadline
from support.logs import WAIT_S, counts_in_order, messages, until

ENDLESS = """
    shared = counters()
    with pb.LogHub([pb.ConsoleSink(sys.stdout)]) as hub:
        print(hub.name, flush=True)
        while True:
            log.info("a %d", shared[0])
            shared[0] += 1
            if shared[0] > 5000:  # More than the pipe holds.
                time.sleep(0.001)
"""


def texts_of(output):
    return [line.split(" ", 4)[4] for line in output.splitlines()]


def test_sigterm_ends_the_process_once_the_console_has_every_record(isolated):
    service = isolated.start(ENDLESS)
    until(lambda: isolated.counters[0] > 5000)
    service.terminate()
    done = service.finish(-signal.SIGTERM)
    hub, _, shown = done.stdout.partition("\n")
    assert counts_in_order(texts_of(shown))["a"] - isolated.counters[0] in (0, 1)
    assert done.stderr == ""
    assert isolated.segments(hub) == []


def test_sigterm_ends_the_first_process_of_a_container_too(isolated):
    unshare = "unshare", "--user", "--map-root-user", "--pid", "--fork"
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("`unshare` is not allowed here")
    outer = isolated.command(*unshare, sys.executable, isolated.write(ENDLESS))
    until(lambda: isolated.counters[0] > 5000)
    (first_process,) = psutil.Process(outer.pid).children()
    first_process.terminate()
    shown = outer.finish(128 + signal.SIGTERM).stdout.partition("\n")[2]
    assert counts_in_order(texts_of(shown))["a"] - isolated.counters[0] in (0, 1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_what_a_console_was_still_to_get_is_recovered(isolated, number):
    service = isolated.start(ENDLESS)
    until(lambda: isolated.counters[0] > 5100)
    service.send_signal(number)
    assert service.wait(WAIT_S) == -number
    shown = service.stdout.read().split("\n", 1)[1].rpartition("\n")[0]
    found = {*texts_of(shown), *texts_of(isolated.recover().stdout)}
    assert found >= {f"a {i}" for i in range(isolated.counters[0])}


def test_recovery_prints_only_what_no_file_takes_and_no_sink_has_had(isolated):
    parent = isolated.start("""
        class Hanging:
            def emit(self, records):
                if records[0].message != "delivered":
                    threading.Event().wait()
        with pb.LogHub([pb.FileSink("run.log", level="ERROR"), Hanging()]) as hub:
            log.info("delivered")
            hub.flush()
            log.info("queued")
            hub.flush(timeout_s=0.1)
            log.info("last")
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    parent.finish(-signal.SIGKILL)
    recovered = isolated.recover()
    assert texts_of(recovered.stdout)[-2:] == ["queued", "last"]
    assert "delivered" not in recovered.stdout
    assert "run.log, standard output" in recovered.stderr
    assert messages(isolated / "run.log") == []


def test_the_copies_for_recovery_give_their_memory_back(box, hub, log):
    def held_bytes():
        return (box.shm / hub.name).stat().st_blocks * 512

    before = held_bytes()
    for _ in range(200):  # Twice round the journal.
        log.info("%s", "x" * 100_000)
        hub.flush()
        assert held_bytes() < before + (1 << 20)
    until(lambda: held_bytes() == before)


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_programs_own_sigterm_handler_is_the_only_one(box, when):
    source = """
        def install():
            assert signal.signal(signal.SIGTERM, lambda *_: log.info("handled")) == signal.SIG_DFL
        if sys.argv[1] == "before":
            install()
        with pb.LogHub([pb.FileSink("run.log")]):
            if sys.argv[1] == "after":
                install()
            signal.raise_signal(signal.SIGTERM)
        with pb.LogHub([pb.FileSink("run.log")]):
            signal.raise_signal(signal.SIGTERM)
    """
    box.run(source, when)
    assert messages(box / "run.log") == ["handled"] * 2


def test_sigterm_is_as_ever_in_a_forked_child_and_after_the_hub(box):
    source = """
        def is_caught():
            mask = next(line for line in open("/proc/self/status") if line.startswith("SigCgt")).split()[1]
            return bool(int(mask, 16) >> (signal.SIGTERM - 1) & 1)
        with pb.LogHub([]):
            if (child := os.fork()) == 0:
                os._exit(is_caught())
            found = [is_caught(), bool(os.waitpid(child, 0)[1])]
        say([*found, is_caught()])
    """
    assert box.ask(source) == [True, False, False]


def test_sigterm_ends_a_process_that_never_releases_the_gil(isolated):
    service = isolated.start("""
        import ctypes
        with pb.LogHub([pb.FileSink("run.log")]):
            log.info("a 0")
            ctypes.PyDLL(None).system(b"kill $PPID; exec cat")
    """)
    assert service.wait(WAIT_S) == -signal.SIGTERM
    assert messages(isolated / "run.log") == ["a 0"]


def test_a_suspension_counts_against_neither_a_sink_nor_a_flush(box):
    program = box.start("""
        class Waiting:
            def emit(self, records):
                say("at work")
                input()
        with pb.LogHub([Waiting(), pb.FileSink("run.log")], sink_timeout_s=2) as hub:
            log.info("a 0")
            say(bool(hub.flush(timeout_s=2)))
    """)
    program.hear()
    program.freeze()
    time.sleep(2.5)  # The suspension.
    program.thaw()
    time.sleep(0.2)  # Both waits wake up before the sink answers.
    program.tell()
    assert program.hear() is True
    program.finish()
    assert messages(box / "run.log") == ["a 0"]


def test_a_deadline_passes_although_every_wait_overruns():
    assert not Deadline(0.5).wait(lambda _: time.sleep(0.4))
    unwatched = Deadline(0.4)
    time.sleep(0.4)
    assert unwatched.passed


def test_a_stopped_worker_keeps_nobody_from_joining_or_from_setting_levels(box, hub, log, logged):
    worker = box.start("""
        from pbbackend.log._control import Control
        control = Control.open(os.environ["PBBACKEND_HUB"]).native
        say("reading")
        while True:
            control.read_levels()
    """)
    worker.hear()
    for i in range(100):
        worker.freeze()
        hub.set_level("DEBUG" if i % 2 else "INFO")
        pb.attach(hub.name)
        log.debug("%d", i)
        worker.thaw()
        time.sleep(0.001)  # So that it is stopped at another place.
    assert [record.message for record in logged()] == [str(i) for i in range(1, 100, 2)]


@pytest.mark.parametrize("sinks", ["pb.ConsoleSink()", "pb.ConsoleSink(), pb.FileSink('run.log')"])
def test_a_standard_error_that_nobody_reads_holds_up_neither_the_hub_nor_its_close(box, sinks):
    program = box.start(f"""
        with pb.LogHub([{sinks}], sink_timeout_s=0.2) as hub:
            for i in range(1000):
                log.info("%s", "x" * 10_000)
        say(hub.stats().delivered)
    """)
    assert program.wait(WAIT_S) == 0
    assert program.hear() == 1000


@pytest.mark.parametrize(("options", "is_refused"), [("", True), ("thread=False, queue=False", False)])
def test_gevent_is_refused_by_name_and_the_remedy_works(box, options, is_refused):
    pytest.importorskip("gevent")
    (box / "green.py").write_text(f"""\
import gevent.monkey
gevent.monkey.patch_all({options})
import json, pbbackend as pb
try:
    with pb.LogHub([pb.FileSink("run.log"), pb.ConsoleSink()]) as hub:
        gevent.spawn(pb.get_logger("app").info, "hello").join()
        print(json.dumps(bool(hub.flush())))
except pb.HubError as error:
    print(json.dumps(str(error)))
""")
    answer = json.loads(box.command(sys.executable, "green.py").finish().stdout)
    if is_refused:
        assert "gevent.monkey.patch_all(thread=False, queue=False)" in answer
    else:
        assert (answer, messages(box / "run.log")) == (True, ["hello"])
