"""Rotation by time, with records that carry their own times."""

import itertools
import logging
import os
import random
import signal
import sys
import time
from datetime import UTC, datetime, timedelta
from datetime import time as time_of_day
from zoneinfo import ZoneInfo

import pytest

import pbbackend as pb
from support.logs import generations, lines, messages

DAY_S = 86_400


def at(text):
    return datetime.fromisoformat(text).timestamp()


def log_at(*times_s):
    """Each record's message is its time."""
    handler = pb.Handler()
    for time_s in times_s:
        handler.handle(logging.makeLogRecord({"levelno": 20, "levelname": "INFO", "msg": time_s, "created": time_s}))


def times_by_file(path):
    return [[float(line.rpartition(" ")[2]) for line in lines(each)] for each in generations(path)]


def check_starts(path, starts_s, **options):
    """Periods start at these times, and at none between them."""
    expected = [[starts_s[0] - 0.5]] + [[start, end - 0.5] for start, end in itertools.pairwise(starts_s)]
    with pb.LogHub([pb.FileSink(path, **options)]):
        log_at(*itertools.chain(*expected))
    assert times_by_file(path) == expected


@pytest.mark.parametrize(
    ("spellings", "starts"),
    [
        (["midnight", "daily", "D", "1 day", "00:00", timedelta(days=1)], "2024-02-28 2024-02-29 2024-03-01"),
        (["hourly", "H", "1h", "every hour", "60 minutes"], "2024-12-31T23 2025-01-01T00 2025-01-01T01"),
        (["15 minutes", "15m", "0.25 h", timedelta(minutes=15)], "2024-01-01T00:45 2024-01-01T01 2024-01-01T01:15"),
        (["1h30m", "1 hour, 30 min"], "2024-01-01T22:30 2024-01-02T00 2024-01-02T01:30"),
        (["S", "1s"], "2024-01-01T00:00:59 2024-01-01T00:01:00 2024-01-01T00:01:01"),
        (["weekly", "1 week", "W0", " Monday ", "7d"], "2024-12-23 2024-12-30 2025-01-06"),
        (["sunday at 3:30", "W6 03:30", "sun 03:30:00"], "2024-12-22T03:30 2024-12-29T03:30 2025-01-05T03:30"),
        (["12:00", "at 12:00", "daily at 12:00", time_of_day(12)], "2024-01-01T12 2024-01-02T12 2024-01-03T12"),
        (["monthly", "1 month"], "2023-12-01 2024-01-01 2024-02-01 2024-03-01"),
        (["3 months"], "2023-10-01 2024-01-01 2024-04-01"),
        (["yearly", "1 year"], "2023-01-01 2024-01-01 2025-01-01"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_each_record_is_in_the_file_of_its_period(tmp_path, spellings, starts):
    starts_s = [datetime.fromisoformat(each).replace(tzinfo=UTC).timestamp() for each in starts.split()]
    for number, rotate in enumerate(spellings):
        check_starts(tmp_path / f"{number}.log", starts_s, rotate=rotate)


@pytest.mark.parametrize(
    ("zone", "rotate", "starts"),
    [
        ("America/New_York", "midnight", "2024-03-10T05 2024-03-11T04 2024-03-12T04"),  # 23 hours.
        ("America/New_York", "midnight", "2024-11-03T04 2024-11-04T05 2024-11-05T05"),  # 25 hours.
        ("America/New_York", "hourly", "2024-11-03T04 2024-11-03T05 2024-11-03T06 2024-11-03T07"),
        ("America/New_York", "01:30", "2024-11-02T05:30 2024-11-03T05:30 2024-11-04T06:30"),  # Shown twice.
        ("America/New_York", "02:30", "2024-03-09T07:30 2024-03-10T07:30 2024-03-11T06:30"),  # Never shown.
        ("America/New_York", "6h", "2024-03-10T05 2024-03-10T10 2024-03-10T16"),
        ("America/Havana", "midnight", "2023-03-11T05 2023-03-12T05 2023-03-13T04"),  # Midnight is skipped,
        ("America/Havana", "midnight", "2023-11-04T04 2023-11-05T04 2023-11-06T05"),  # and comes twice.
        ("Asia/Kathmandu", "hourly", "2024-01-01T00:15 2024-01-01T01:15"),
        ("Europe/Berlin", "monthly", "2024-02-29T23 2024-03-31T22 2024-04-30T22"),
    ],
)
def test_a_sink_in_local_time_follows_daylight_saving(tmp_path, set_time_zone, zone, rotate, starts):
    set_time_zone(zone)
    check_starts(tmp_path / "run.log", [at(f"{each}Z") for each in starts.split()], rotate=rotate, format="%(message)s")


def test_midnight_is_that_of_the_lines(tmp_path, set_time_zone):
    set_time_zone(zone := "Australia/Lord_Howe")
    times_s = sorted(at("2024-04-01T00Z") + each for each in random.Random(1).sample(range(12 * DAY_S), 300))
    local, utc = tmp_path / "local.log", tmp_path / "utc.log"
    sinks = [pb.FileSink(local, rotate="midnight", format="%(asctime)s %(message)s"), pb.FileSink(utc, rotate="daily")]
    with pb.LogHub(sinks):
        log_at(*times_s)
    for path, clock in (local, ZoneInfo(zone)), (utc, UTC):
        days = sorted({f"{datetime.fromtimestamp(each, clock):%F}" for each in times_s})
        assert [{line[:10] for line in lines(each)} for each in generations(path)] == [{day} for day in days]


def test_a_recovery_in_another_time_zone_rotates_at_the_dead_hubs_midnight(isolated):
    midnight = time.time() // DAY_S * DAY_S - 9 * 3600
    source = """
        with pb.LogHub([pb.FileSink("run.log", format="%(message)s", rotate="midnight")]) as hub:
            say(hub.name)
            input()
    """
    hub = isolated.start(source, env={"TZ": "Asia/Tokyo"})
    env = {"PBBACKEND_HUB": hub.hear()}
    hub.freeze()
    source = """
        for text in sys.argv[1:]:
            pb.Handler().handle(logging.makeLogRecord({"levelno": 20, "msg": text, "created": float(text)}))
    """
    isolated.run(source, midnight - 1, midnight, midnight + DAY_S - 1, env=env)
    hub.kill()
    hub.wait()
    isolated.command(sys.executable, "-m", "pbbackend", "recover", env={"TZ": "UTC"}).finish(None)
    assert times_by_file(isolated / "run.log") == [[midnight - 1], [midnight, midnight + DAY_S - 1]]


def test_size_and_time_both_rotate_and_keep_counts_both(tmp_path):
    path, day = tmp_path / "run.jsonl", at("2024-01-01T00Z")
    times_s = [day + days * DAY_S + second for days, count in [(0, 9), (1, 3), (5, 1)] for second in range(count)]
    with pb.LogHub([pb.JsonSink(path, rotate="midnight", max_bytes=450, keep=3, compress="gzip")]):
        log_at(*times_s)
    assert [len(lines(each)) for each in generations(path)] == [1, 2, 1, 1]
    assert list(map(float, messages(path))) == times_s[-5:]


@pytest.mark.parametrize("half_line", ["", "half a line 0"])
def test_a_hub_rotates_a_file_of_an_earlier_period_when_it_starts_and_no_other(tmp_path, log, half_line):
    path = tmp_path / "run.log"
    path.write_text(f"old 1\n{half_line}")
    os.utime(path, (0, at("2024-01-01T00Z")))
    for count in range(3):
        pb.LogHub([pb.FileSink(path, rotate="99 years")]).start().close()
        assert len(generations(path)) == 1 + bool(count)
        pb.LogHub([pb.FileSink(path, rotate="yearly")]).start().close()
        assert times_by_file(path) == [[1, 0] if half_line else [1], []]
    with pb.LogHub([pb.FileSink(path, rotate="yearly")]):
        log_at(at("2024-01-01T00Z"))  # Written now, but its file is of 2024.
    pb.LogHub([pb.FileSink(path, rotate="yearly")]).start().close()
    assert len(generations(path)) == 3


def test_a_late_record_joins_the_current_file(tmp_path):
    midnight = at("2024-01-02T00Z")
    with pb.LogHub([pb.FileSink(tmp_path / "run.log", rotate="midnight")]):
        log_at(midnight - 2, midnight, midnight - 1, midnight + 1)
    assert times_by_file(tmp_path / "run.log") == [[midnight - 2], [midnight, midnight - 1, midnight + 1]]


def test_a_record_from_the_future_does_not_end_rotation(tmp_path):
    path, future = tmp_path / "run.log", at("2200-01-01T00Z")
    with pb.LogHub([pb.FileSink(path, rotate="1s")]) as hub:
        log_at(future)
        hub.flush()
        time.sleep(1.001 - time.time() % 1)  # Until the clock is in the next period.
        log_at(now := round(time.time(), 3))
    assert times_by_file(path) == [[future], [now]]


def test_records_are_written_while_a_test_has_frozen_pythons_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    with pb.LogHub([pb.FileSink(tmp_path / name, rotate=name) for name in ("hourly", "daily")]) as hub:
        for time_s in 1, 2, 3600:
            log_at(time_s)
            assert hub.flush()
    assert times_by_file(tmp_path / "hourly") == [[1, 2], [3600]]


def test_an_empty_file_is_not_rotated_and_records_of_other_sinks_rotate_nothing(tmp_path):
    path, day = tmp_path / "run.log", at("2024-01-01T00Z")
    with pb.LogHub([pb.FileSink(path, rotate="midnight", level="ERROR"), pb.FileSink(tmp_path / "all.log")]):
        log_at(day, day + DAY_S, day + 2 * DAY_S)
    assert times_by_file(path) == [[]]


def test_a_file_that_cannot_be_rotated_at_midnight_takes_the_records(tmp_path):
    path, day = tmp_path / "run.log", at("2024-01-01T00Z")
    (tmp_path / ".run.log.next").mkdir()
    with pb.LogHub([pb.FileSink(path, rotate="midnight", keep=0)]):
        log_at(*(times_s := [day + count * DAY_S for count in range(4)]))
    assert [float(text) for text in messages(path) if "cannot be rotated" not in text] == times_s
    assert len(messages(path)) == 5


def test_recovery_puts_each_record_in_the_file_of_its_period(isolated):
    """The hub dies with a batch in the first file that it has not committed, which recovery cuts off."""
    source = """
        import resource
        def log_at(time_s):
            pb.Handler().handle(logging.makeLogRecord({"levelno": 20, "msg": time_s, "created": time_s}))
        with pb.LogHub([pb.FileSink("run.log", rotate="midnight"), pb.FileSink("other.log")]) as hub:
            log_at(100)
            hub.flush()
            os.truncate("other.log", 1 << 20)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
            log_at(200)
            signal.pause()
    """
    isolated.start(source).finish(-signal.SIGXFSZ)
    isolated.run("with pb.LogHub([pb.FileSink('run.log', rotate='midnight')]): log.info('0')")
    assert times_by_file(isolated / "run.log") == [[100, 200], [0]]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        *(({"rotate": each}, "must be a period such as") for each in ["", "noon", "24:00", "W7", "10", "-1h", "0 y"]),
        *(({"rotate": each}, "use max_bytes") for each in ["500 MB", "1GiB", 1000, True]),
        *(({"rotate": each}, "whole number of seconds") for each in ["0s", "1.5s", timedelta(-1), "99999 weeks"]),
        ({"rotate": time_of_day(3, tzinfo=UTC)}, "with no zone"),
        ({"rotate": "daily", "compress": "zip"}, 'must be "gzip"'),
        ({"compress": "gzip"}, "needs max_bytes or rotate"),
    ],
)
def test_a_wrong_option_is_refused_by_name(options, reason):
    with pytest.raises(pb.Error, match=reason):
        pb.JsonSink("run.log", **options)
