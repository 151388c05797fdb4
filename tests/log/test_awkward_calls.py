"""Calls from awkward places, with awkward arguments and text."""

import json
import logging
import re
import threading

import pytest

import pbbackend as pb
from pbbackend.testing import Collector
from support.logs import counts_in_order, lines, messages, records


def test_a_signal_handler_may_log_in_the_middle_of_a_call(box):
    source = """
        import itertools
        serials = itertools.count()
        signal.signal(signal.SIGALRM, lambda *_: log.info("signal %d", next(serials)))
        with pb.LogHub([pb.FileSink("run.log")], ring_bytes=4096) as hub:
            signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
            for i in range(30_000):
                log.info("main %d", i) if i % 2 else log.info("main %s", [i][0], extra={})
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        say([next(serials), hub.stats().dropped, hub.stats().damaged])
    """
    signals, dropped, damaged = box.ask(source)
    found = messages(box / "run.log")
    assert counts_in_order(text for text in found if text.startswith("main")) == {"main": 30_000}
    handled = [text for text in found if text.startswith("signal")]
    assert len(set(handled)) == len(handled) == signals - dropped > 0
    assert damaged == 0


def test_a_wait_on_a_full_ring_lets_a_signal_handler_log_and_raise(box):
    parent, env = box.start_hub('[pb.FileSink("run.log")], ring_bytes=4096')
    parent.freeze()
    source = """
        def interrupt(*_):
            log.info("handler 0")
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        log.info("a 0")
        try:
            for i in range(1, 10**9):
                signal.setitimer(signal.ITIMER_REAL, 0.5)
                log.info("a %d", i)
        except KeyboardInterrupt:
            say(i)
    """
    returned = box.ask(source, env=env)
    parent.thaw()
    parent.tell()
    parent.finish()
    assert counts_in_order(messages(box / "run.log")) == {"a": returned, "handler": 1}


def test_a_signal_handler_may_close_the_hub_under_a_call(box):
    source = """
        hub = pb.LogHub([pb.FileSink("run.log")], ring_bytes=4096).start()
        class Leave(logging.Handler):
            def emit(self, record):
                say([record.args[0], bool(hub.close())])
                os._exit(0)
        logging.basicConfig(handlers=[Leave()], level="INFO")
        signal.signal(signal.SIGALRM, lambda *_: hub.close())
        log.info("a %d", 0)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        for i in range(1, 10**9):
            log.info("a %d", i)
    """
    owed, is_complete = box.ask(source)
    assert is_complete
    assert counts_in_order(messages(box / "run.log")) == {"a": owed}


def test_finalizers_may_log_on_any_thread_and_at_exit(box):
    source = """
        import gc
        class Cycle:
            def __init__(self, serial):
                self.me, self.serial = self, serial
            def __del__(self):
                log.info("gone %s", [self.serial])
        last = Cycle("at exit")
        gc.set_threshold(1)
        def work(start):
            for i in range(start, start + 1000):
                Cycle(i)
                log.info("made %s", [i], extra={"serial": i})
        threads = [threading.Thread(target=work, args=[start]) for start in (0, 1000)]
        for thread in threads:
            thread.start()
    """
    with pb.LogHub([pb.JsonSink(box / "run.jsonl")], ring_bytes=4096):
        assert box.run(source).stderr == ""
    expected = [f"{what} [{i}]" for what in ("made", "gone") for i in range(2000)] + ["gone ['at exit']"]
    assert sorted(messages(box / "run.jsonl")) == sorted(expected)


def test_a_repr_may_log(log, logged):
    class Chatty:
        def __repr__(self):
            log.info("inner")
            return "chatty"

    log.info("outer %r", Chatty())
    assert [record.message for record in logged()] == ["inner", "outer chatty"]


def test_a_repr_that_logs_its_own_object_comes_to_an_end(log, logged):
    class Vain:
        def __repr__(self):
            log.info("inner %r", self)
            return "vain"

    log.info("outer %r", Vain())
    assert len(logged()) < 10
    assert logged()[-1].message == "outer vain"


def test_a_sink_that_logs_does_not_feed_itself(tmp_path, log):
    class Chatty(Collector):
        def emit(self, records):
            super().emit(records)
            for record in records:
                log.info("saw %s", record.message)

    with pb.LogHub([sink := Chatty(), pb.FileSink(tmp_path / "run.log")]) as hub:
        log.info("it")
        for _ in range(5):
            assert hub.flush()
    assert sink.messages == ["it", "saw it"]
    assert messages(tmp_path / "run.log") == ["it", "saw it", "saw saw it"]


def test_a_console_whose_stream_logs_does_not_feed_itself(tmp_path, log):
    class Redirected:
        def write(self, text):
            log.info("printed")

        def flush(self):
            pass

    with pb.LogHub([pb.ConsoleSink(Redirected()), pb.FileSink(tmp_path / "run.log")]) as hub:
        log.info("it")
        for _ in range(5):
            assert hub.flush()
    assert messages(tmp_path / "run.log") == ["it", "printed"]


def test_a_sink_that_floods_its_own_hub_does_not_wait_for_itself(log):
    class Flooding(Collector):
        def emit(self, records):
            super().emit(records)
            for i in range(20_000 * any(record.message == "go" for record in records)):
                log.info("flood %d", i)

    with pb.LogHub([Flooding()], ring_bytes=4096) as hub:
        log.info("go")
    assert hub.stats().delivered + hub.stats().dropped == 20_001


def test_a_sink_cannot_flush_its_own_hub(sink, log):
    class Impatient:
        def emit(self, records):
            hub.flush()

    with pb.LogHub([Impatient(), sink]) as hub:
        log.info("it")
    assert "it would wait for itself" in sink.messages[-1]


class Unprintable:
    def __repr__(self):
        raise RuntimeError("no")


@pytest.fixture(params=["pbbackend", "logging"])
def either_log(request, log):
    """Both ways into the hub."""
    if request.param == "pbbackend":
        return log
    logger = logging.Logger("app")
    logger.addHandler(pb.Handler())
    return logger


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (("%s", threading.Lock()), r"<unlocked _thread\.lock object at \w+>"),
        (("%r", lambda: 0), r"<function .*<lambda> at \w+>"),
        (("%r", Unprintable()), r"%r \(could not be formatted with <Unprintable whose repr.*RuntimeError: no\)"),
        ((Unprintable(),), r"<Unprintable whose str\(\) raised RuntimeError>"),
        (("%d and %d", 1), r"%d and %d \(could not be formatted with 1: TypeError: not enough .*"),
        (("%d", 1, 2), r"%d \(could not be formatted with 1, 2: TypeError: not all .*"),
        (("%d", "one"), r"%d \(could not be formatted with 'one': TypeError: .*"),
        (("%d", float("nan")), r"%d \(could not be formatted with nan: ValueError: .*"),
        (("%d", 10**5000), r"%d \(could not be formatted with <int whose .*"),
        (("%(a)s", {"b": 1}), r"%\(a\)s \(could not be formatted with .*KeyError: 'a'\)"),
        (("%(a)s", {"a": 1}), "1"),
        (("100%",), "100%"),
        ((None,), "None"),
        ((b"bytes",), "b'bytes'"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_an_awkward_call_gives_one_record_and_no_exception(either_log, logged, call, expected):
    either_log.info(*call)
    (record,) = logged()
    assert re.fullmatch(expected, record.message)


def test_values_are_those_at_the_call(either_log, logged):
    items, buffer = [1], bytearray(b"a")
    either_log.info("%s %s", items, buffer, extra={"items": items})
    items.append(2)
    buffer[0] = ord("b")
    (record,) = logged()
    assert (record.message, record.fields) == ("[1] bytearray(b'a')", {"items": [1]})


def test_awkward_fields_become_json(tmp_path, either_log):
    loop = []
    loop.append(loop)
    extra = {"bad": Unprintable(), "loop": loop, "nan": float("nan"), "big": 1 << 70, "keys": {1: {2}}, "raw": b"\xff"}
    with pb.LogHub([pb.JsonSink(tmp_path / "run.jsonl")]):
        either_log.info("it", extra=extra)
    assert records(tmp_path / "run.jsonl")[0]["fields"] == {
        "bad": "<Unprintable whose str() raised RuntimeError>",
        "loop": ["..."],
        "nan": "NaN",
        "big": str(1 << 70),
        "keys": {"1": [2]},
        "raw": r"b'\xff'",
    }


FORGED = "2026-01-01T00:00:00.000000Z ERROR main a.py:1 forged"
TEXTS = ["lone \ud800 \udcff", "nul \0", f"one\n{FORGED}\r{FORGED}\u2028{FORGED}", "\x1b[2J\x9b2J\x07", "é 😀", '"\\']
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
ASCII_LOCALE = {"LANG": "C", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}


def test_any_text_stays_text_in_an_ascii_locale(box):
    source = f"""
        assert sys.stderr.encoding == "ascii"
        consoles = pb.ConsoleSink(), pb.ConsoleSink(sys.stdout, style="json")
        with pb.LogHub([pb.JsonSink("run.jsonl"), pb.FileSink("run.log"), *consoles]):
            for text in {TEXTS!a}:
                log.info(text)
                log.info("%s", text)
                log.bind(**{{text: text}}).info(text, exc_info=ValueError(text))
            log.info("é" * 5_000_000)
    """
    done = box.run(source, env=ASCII_LOCALE)
    expected = [text for text in TEXTS for _ in range(3)] + ["é" * 5_000_000]
    for found in records(box / "run.jsonl"), [json.loads(line) for line in done.stdout.splitlines()]:
        assert [record["message"] for record in found] == expected
        assert [record["fields"] for record in found[2::3]] == [{text: text} for text in TEXTS]
    for text in "\n".join(lines(box / "run.log")), done.stderr:
        assert not CONTROL.search(text)
        heads = [line for line in text.splitlines() if not line.startswith("    ")]
        assert [line.split()[1] for line in heads] == ["INFO"] * len(expected)
    assert " é 😀\n" in (box / "run.log").read_text(encoding="utf-8")


def test_python_sinks_get_any_text_unchanged(either_log, logged):
    texts = [*TEXTS, "x" * 10_000_000]
    for text in texts:
        either_log.info("%s", text)
    assert [record.message for record in logged()] == texts
