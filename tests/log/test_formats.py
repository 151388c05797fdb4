"""A sink's `format`, `datefmt` and `utc`, and a hub's `fields`."""

import asyncio
import io
import json
import logging
import os
import pty
import re
import threading
import time
import tty
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

import pbbackend as pb
from pbbackend.errors import BadType, BadValue
from pbbackend.log import points
from pbbackend.log.fields import pack_fields
from pbbackend.testing import Collector
from support.logs import lines, records

EVERYTHING = (
    "%(asctime)s %(msecs)d %(created)f %(levelname)-8s %(levelno)s %(name).5s %(pathname)s %(filename)s %(module)s "
    "%(funcName)s:%(lineno)d %(process)d %(processName)s %(thread)x %(threadName)s %(message)s"
)
EDGE_NS = range(-700, 700, 50)
SUMMER_S = 1_720_000_000.25


@pytest.fixture
def logger():
    logger = logging.Logger("app.network")
    logger.addHandler(pb.Handler())
    return logger


def log_at(logger, created):
    record = logger.makeRecord(logger.name, logging.INFO, "a.py", 1, "hi", (), None)
    record.created, record.msecs = created, float(int(created % 1 * 1000))
    logger.handle(record)


def test_a_file_gets_the_bytes_of_a_file_handler(tmp_path, logger, set_time_zone):
    set_time_zone("America/St_Johns")
    theirs = logging.FileHandler(tmp_path / "theirs.log", encoding="utf-8", errors="backslashreplace")
    theirs.setFormatter(logging.Formatter(EVERYTHING))
    logger.addHandler(theirs)
    with pb.LogHub([pb.FileSink(tmp_path / "ours.log", format=EVERYTHING)]):
        logger.info("two\nlines \x1b[1m \udc80 %s", "é")
        thread = threading.Thread(target=logger.warning, args=["from a thread"], name="loader")
        thread.start()
        thread.join()
        for ending in "", "\n":
            try:
                raise ValueError("bad" + ending)
            except ValueError:
                logger.exception("failed" + ending, stack_info=True)
    theirs.close()
    assert (tmp_path / "ours.log").read_bytes() == (tmp_path / "theirs.log").read_bytes()


@pytest.mark.parametrize("format", ["%(asctime)s %(created)f", "%(asctime)s %(created)f %(thread)d"])
def test_a_log_records_time_survives_at_the_edge_of_a_millisecond(logger, format):
    stream, expected = io.StringIO(), ""
    with pb.LogHub([pb.ConsoleSink(stream, format=format)]):
        for time_ns in (1_800_000_000 * 10**9 + ms * 10**6 + ns for ms in range(0, 1000, 111) for ns in EDGE_NS):
            record = logger.makeRecord(logger.name, logging.INFO, "a.py", 1, "hi", (), None, "function")
            record.created = time_ns / 1e9
            for msecs in int(record.created % 1 * 1000), time_ns // 10**6 % 1000:  # As before Python 3.13, and since.
                record.msecs = float(msecs)
                if int(record.created) == time_ns // 10**9:
                    logger.handle(record)
                    expected += logging.Formatter(format).format(record) + "\n"
    assert stream.getvalue() == expected


def test_a_native_call_has_its_thread_its_task_and_its_fields(log):
    async def in_a_task():
        asyncio.current_task().set_name("fetch")
        log.bind(request_id=7).info("b")

    stream = io.StringIO()
    with pb.LogHub([pb.ConsoleSink(stream, format="{threadName} {taskName} {worker} {request_id:>3} {message}")]):
        log.info("a")
        asyncio.run(in_a_task())
    assert stream.getvalue() == "MainThread None main   - a\nMainThread fetch main   7 b\n"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "2024-07-03T09:46:40.250000Z INFO"),
        ({"utc": False}, "2024-07-03T07:16:40.250000-02:30 INFO"),
        ({"style": "json", "utc": False}, '{"time":"2024-07-03T07:16:40.250000-02:30"'),
        ({"style": "ecs", "utc": False}, '{"@timestamp":"2024-07-03T07:16:40.250000-02:30"'),
        ({"style": "triton", "utc": False}, "I0703 07:16:40.250000 "),
        ({"style": "triton-iso8601", "utc": False}, "2024-07-03T07:16:40-02:30 I "),
        ({"format": "%(asctime)s|"}, "2024-07-03 07:16:40,250|"),
        ({"format": "%(asctime)s|", "utc": True}, "2024-07-03 09:46:40,250|"),
        ({"format": "$asctime|", "datefmt": "%b %j %z %Z"}, "Jul 185 -0230 NDT|"),
    ],
)
def test_local_time_and_utc(logger, set_time_zone, options, expected):
    stream = io.StringIO()
    with pb.LogHub([pb.ConsoleSink(stream, **options)]):
        set_time_zone("America/St_Johns")  # As Django does, when a hub may be running already.
        log_at(logger, SUMMER_S)
    assert stream.getvalue().startswith(expected)


def test_a_file_in_local_time_is_rotated_at_local_midnight(tmp_path, logger, set_time_zone):
    set_time_zone("Asia/Tokyo")
    midnight_s = datetime(2024, 7, 3, tzinfo=ZoneInfo("Asia/Tokyo")).timestamp()
    with pb.LogHub([pb.FileSink(tmp_path / "run.log", format="%(asctime).16s", rotate="midnight")]):
        for hours in -1, 0, 10:
            log_at(logger, midnight_s + 3600 * hours)
    assert lines(tmp_path / "run.log.1") == ["2024-07-02 23:00"]
    assert lines(tmp_path / "run.log") == ["2024-07-03 00:00", "2024-07-03 10:00"]


def test_on_a_terminal_a_message_cannot_send_controls(log):
    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    format = "\x1b[1m%(message)s"
    with open(terminal, "w") as stream, open(screen, "rb") as shown:
        for sink in pb.ConsoleSink(stream, format=format), pb.FileSink(os.ttyname(terminal), format=format):
            with pb.LogHub([sink]):
                log.info("a\x1b[2J\r\nb")
            assert shown.readline() + shown.readline() == b"\x1b[1ma\\x1b[2J\\r\nb\n"


def test_a_failing_console_counts_records_and_not_lines(log):
    class EveryOther(io.StringIO):
        calls = 0

        def write(self, text):
            self.calls += 1
            if self.calls % 2:
                raise OSError("refused")
            return super().write(text)

    stream, message = EveryOther(), "<" + "line\n" * 300 + ">"
    with pb.LogHub([pb.ConsoleSink(stream, format="%(message)s"), Collector()]) as hub:
        for _ in range(500):
            log.info(message)
    written = re.findall("<[^<>]*>", stream.getvalue())
    assert set(written) == {message}
    assert stream.getvalue().count("line\n") == 300 * len(written)
    assert hub.stats().unwritten == {"ConsoleSink()": 500 - len(written)}


def test_a_child_can_read_the_clock_though_the_hub_was_doing_so_at_the_fork(box):
    source = """
        from pbbackend.log._raw_record import RawRecord
        with pb.LogHub([pb.FileSink(f"{n}.log", format="%(asctime)s", datefmt="%s") for n in range(16)]) as hub:
            for _ in range(30):
                for second in range(300):
                    hub.route.send(RawRecord(logging.INFO, time_ns=(4 * 10**9 + second) * 10**9))
                time.sleep(0.001)  # Lets the hub begin, so that a third of the forks find it inside localtime.
                if not (pid := os.fork()):
                    time.localtime()
                    os._exit(0)
                os.waitpid(pid, 0)
    """
    box.run(source, env={"TZ": "Europe/Berlin"})
    assert lines(box / "0.log") == [str(4 * 10**9 + second) for second in range(300)] * 30


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"style": "text", "format": "%(message)s"}, BadValue, "style='text' or format=, not both"),
        ({"datefmt": "%H"}, BadValue, "datefmt .* needs format="),
        ({"format": "json"}, BadValue, "did you mean style='json'"),
        ({"format": "%(message"}, BadValue, "format=.* no placeholder"),
        ({"format": logging.Formatter()}, BadType, "format must be text"),
        ({"format": "%(asctime)s", "datefmt": 5}, BadType, "datefmt must be text"),
        ({"style": "%(message)s"}, BadValue, "not a style.* format="),
        ({"style": "otel", "utc": False}, BadValue, "utc=False"),
        ({"utc": "no"}, BadType, "utc is 'no'"),
    ],
)
def test_bad_options_are_refused_when_the_sink_is_made(options, error, words):
    for make in pb.ConsoleSink, lambda **given: pb.FileSink("unused", **given):
        with pytest.raises(error, match=words):
            make(**options)


def test_other_refusals():
    with pytest.raises(BadValue, match="color=True"):
        pb.ConsoleSink(format="%(message)s", color=True)
    with pytest.raises(BadType, match="fields must be a mapping"):
        pb.LogHub([], fields=["service"])


def test_a_hubs_fields_reach_every_sink_and_notice_but_no_point(tmp_path, log, sink):
    class Failing:
        def emit(self, records):
            raise OSError("down")

    text, formatted = io.StringIO(), io.StringIO()
    sinks = [pb.JsonSink(tmp_path / "log.jsonl"), sink, Failing(), points.PointFileSink(tmp_path / "points.jsonl")]
    sinks += [pb.ConsoleSink(text), pb.ConsoleSink(formatted, format="%(service)s %(zones)s", level="WARNING")]
    given = {"service": "web", "zones": ("a", 1), "password": "x"}
    with pb.LogHub(sinks, fields=given, redact=["password"]) as hub:
        given["service"] = "changed too late"
        log.warning("plain")
        for number in 1, 1, 2:
            log.info("own", extra={"n": number, "service": {"of": number}})
        points.send(hub.route, pack_fields({"step": 2}))
    shared = {"service": "web", "zones": ["a", 1], "password": "[redacted]"}
    expected = [shared, *(shared | {"n": number, "service": {"of": number}} for number in (1, 1, 2))]
    assert [each.fields for each in sink.records if each.logger == "app"] == expected
    assert [each.fields for each in sink.records if each.logger == "pbbackend"] == [shared]
    assert [each["fields"] for each in records(tmp_path / "log.jsonl")] == [each.fields for each in sink.records]
    assert all(line.count('"service"') == 1 for line in lines(tmp_path / "log.jsonl"))
    assert '[service=web zones=["a",1] password="[redacted]"] plain\n' in text.getvalue()
    assert formatted.getvalue().startswith("web ['a', 1]\n")
    assert json.loads((tmp_path / "points.jsonl").read_text()).keys() == {"format", "time", "worker", "step"}


def test_recovery_writes_the_hubs_formats_fields_and_time_zone(isolated, monkeypatch):
    zone, now_s = "Australia/Lord_Howe", int(time.time())
    offset = lambda at_s: datetime.fromtimestamp(at_s, ZoneInfo(zone)).utcoffset()  # noqa: E731
    half_hours = range(now_s - now_s % 1800, now_s + 366 * 86_400, 1800)
    change_s = next(each for each in half_hours if offset(each) != offset(half_hours[0]))
    monkeypatch.setenv("TZ", zone)
    text = 'pb.FileSink("run.log", format="%(asctime)s %(service)s %(threadName)s %(message)s", datefmt="%c %z %Z %s")'
    parent, env = isolated.start_hub(f'[{text}, pb.JsonSink("log.jsonl", utc=False)], fields=dict(service="web")')
    monkeypatch.setenv("TZ", "America/Lima")
    parent.freeze()
    source = """
        for created in map(float, sys.argv[1:]):
            pb.Handler().handle(logging.makeLogRecord({"name": "a", "levelno": 20, "created": created, "msg": "a\\nb"}))
    """
    isolated.run(source, change_s - 1, change_s, env=env)
    parent.kill()
    parent.wait()
    done = isolated.recover()
    assert "2 records" in done.stdout + done.stderr
    times = [datetime.fromtimestamp(each, UTC).astimezone(ZoneInfo(zone)) for each in (change_s - 1, change_s)]
    expected = [f"{each:%c %z %Z} {each.timestamp():.0f} web MainThread a\nb\n" for each in times]
    assert (isolated / "run.log").read_text() == "".join(expected)
    found = [(each["time"], each["fields"]) for each in records(isolated / "log.jsonl")]
    assert found == [(each.isoformat(timespec="microseconds"), {"service": "web"}) for each in times]
