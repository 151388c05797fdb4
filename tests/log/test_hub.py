"""Starting and closing a hub, and what it does to the program around it."""

import json
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import pbbackend as pb
from pbbackend.testing import Collector
from support.logs import counts_in_order, messages


def test_importing_starts_no_thread_and_loads_nothing_heavy(box):
    source = """
        heavy = [name for name in ("torch", "numpy") if name in sys.modules]
        say([heavy, len(os.listdir("/proc/self/task")), len(logging.getLogger().handlers)])
    """
    assert box.ask(source) == [[], 1, 0]


@pytest.mark.parametrize("env", [{}, {"PBBACKEND_HUB": "an outer hub"}])
def test_a_hub_leaves_its_host_as_it_found_it(box, env):
    source = """
        def host():
            return {
                "environment": dict(os.environ),
                "descriptors": sorted(os.listdir("/proc/self/fd")),
                "threads": [thread.name for thread in threading.enumerate()],
                "signals": [repr(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
                "logging": [logging.root.level, repr(logging.root.handlers), repr(logging.getLoggerClass())],
                "hooks": repr([sys.stdout, sys.stderr, sys.excepthook, threading.excepthook]),
                "heavy": [name for name in ("torch", "numpy", "multiprocessing") if name in sys.modules],
            }
        states = [host()]
        files = [pb.FileSink("run.log", max_bytes=100), pb.FileSink("/dev/null")]
        hub = pb.LogHub([*files, pb.ConsoleSink(level="ERROR"), pb.LoggingSink()])
        for start in 0, 3:
            with hub:
                assert os.environ["PBBACKEND_HUB"] == hub.name
                for i in range(start, start + 3):
                    log.info("a %d", i)
            assert not [name for name in os.listdir("/dev/shm") if name.startswith(hub.name)]
            states.append(host())
        say(states)
    """
    before, *after = box.ask(source, env=env)
    assert after == [before, before]
    assert counts_in_order(messages(box / "run.log")) == {"a": 6}


def test_a_hub_that_cannot_start_leaves_nothing_behind(tmp_path):
    descriptors = os.listdir("/proc/self/fd")
    with pytest.raises(pb.HubError, match=f"cannot write the log {tmp_path}: Is a directory"):
        pb.LogHub([pb.FileSink(tmp_path / "run.log"), pb.FileSink(tmp_path)]).start()
    assert set(os.listdir("/proc/self/fd")) <= set(descriptors)
    assert "PBBACKEND_HUB" not in os.environ
    pb.LogHub([pb.FileSink(tmp_path / "run.log")]).start().close()


def test_a_hub_that_is_not_exported_leaves_the_environment_alone(box, sink, log):
    with pb.LogHub([sink], export=False):
        assert "PBBACKEND_HUB" not in os.environ
        log.info("ours")
        box.run("log.info('not ours')")
    assert sink.messages == ["ours"]


@pytest.mark.parametrize("first_closed", [0, 1])
def test_the_newest_open_hub_gets_the_records(log, first_closed):
    sinks = Collector(), Collector()
    with pb.LogHub(sinks[:1]) as outer, pb.LogHub(sinks[1:]) as inner:
        hubs, left = (outer, inner), 1 - first_closed
        log.info("both open")
        hubs[first_closed].close()
        assert os.environ["PBBACKEND_HUB"] == hubs[left].name
        log.info("one left")
    assert "PBBACKEND_HUB" not in os.environ
    expected = [[], ["both open"]]
    expected[left].append("one left")
    assert [sink.messages for sink in sinks] == expected


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("raise KeyError", 1)])
def test_a_hub_that_is_never_closed_closes_at_exit(box, ending, status):
    program = box.start(f"""
        say(pb.LogHub([pb.JsonSink("run.jsonl")]).start().name)
        log.info("last words")
        {ending}
    """)
    hub = program.hear()
    program.finish(status)
    uncaught = ["the process ended with an uncaught KeyError"] if status else []
    assert messages(box / "run.jsonl") == ["last words", *uncaught]
    assert box.segments(hub) == []


def test_a_forked_child_can_log_but_not_run_the_hub(box):
    source = """
        with pb.LogHub([pb.FileSink("run.log")]) as hub:
            if (child := os.fork()) == 0:
                hub.close()
                try:
                    hub.flush()
                except pb.HubError as error:
                    log.info("%s", error)
                os._exit(0)
            os.waitpid(child, 0)
            log.info("still open")
    """
    box.run(source)
    refusal, last = messages(box / "run.log")
    assert refusal.endswith("a forked child can only log to it")
    assert last == "still open"


def test_flush_returns_only_once_the_callers_record_is_in_every_sink(tmp_path, sink, log):
    def work(name):
        for i in range(100):
            log.info("%s %d", name, i)
            assert hub.flush()
            assert f"{name} {i}" in sink.messages
            assert f" {name} {i}\n" in (tmp_path / "run.log").read_text()

    with pb.LogHub([sink, pb.FileSink(tmp_path / "run.log")]) as hub, ThreadPoolExecutor(4) as threads:
        list(threads.map(work, "abcd"))
    assert (hub.stats().delivered, hub.stats().dropped) == (400, 0)


def test_threads_may_flush_and_close_at_once(log):
    def work(call):
        assert call()
        assert sink.messages == ["it"]

    with ThreadPoolExecutor(4) as threads:
        for _ in range(100):
            hub = pb.LogHub([sink := Collector()]).start()
            log.info("it")
            list(threads.map(work, [hub.close, hub.flush, hub.close, hub.flush] * 2))


@pytest.mark.parametrize("stuck_in", ["emit", "close"])
def test_ctrl_c_while_closing_completes_the_files_and_leaves_a_stuck_sink(box, stuck_in):
    host = box.start(f"""
        class Stuck:
            def emit(self, records):
                pass

            def {stuck_in}(self, *_):
                while hub.is_open:
                    time.sleep(0.001)
                say(hub.name)
                threading.Event().wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        hub = pb.LogHub([pb.FileSink("run.log"), Stuck()], sink_timeout_s=3600).start()
        log.info("kept")
        try:
            hub.close(timeout_s=None)
        except KeyboardInterrupt:
            say([hub.close().unwritten, os.environ.get("PBBACKEND_HUB")])
    """)
    name = host.hear()
    host.send_signal(signal.SIGINT)
    assert json.loads(host.finish().stdout) == [{"Stuck": 1} if stuck_in == "emit" else {}, None]
    assert messages(box / "run.log") == ["kept"]
    assert box.segments(name) == []


def test_a_hub_is_used_only_once_started():
    hub = pb.LogHub([])
    assert hub.close()
    for use in hub.flush, hub.stats, lambda: hub.name:
        with pytest.raises(pb.HubError, match="has not been started"):
            use()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pb.LogHub("run.log"), "sinks must be a list"),
        (lambda: pb.LogHub(pb.ConsoleSink()), "sinks must be a list"),
        (lambda: pb.LogHub(["run.log"]), "is not a sink"),
        (lambda: pb.LogHub([pb.LoggingSink]), "is not a sink"),
        (lambda: pb.LogHub([logging.NullHandler()]), "is a logging handler, not a sink"),
        (lambda: pb.LogHub([pb.ConsoleSink()] * 65).start(), "up to 64 sinks"),
        (lambda: pb.LogHub([], level="LOUD"), "'LOUD' is not a level"),
        (lambda: pb.LogHub([], when_full="wait"), "when_full is 'wait'"),
        (lambda: pb.LogHub([], ring_bytes=5000), "ring_bytes"),
        (lambda: pb.LogHub([], sink_timeout_s=0), "must be above 0"),
        (lambda: pb.LogHub([]).set_level(None), "cannot be None"),
        (lambda: pb.FileSink("run.log", style="xml"), "'xml' is not a style"),
        (lambda: pb.FileSink("run.log", max_bytes=0), "max_bytes is 0"),
        (lambda: pb.FileSink("run.log", keep=3), "needs max_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_setting_is_named(make, message):
    with pytest.raises(pb.Error, match=message):
        make()
