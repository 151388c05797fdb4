"""Line styles, rotation, the console, and sinks that fail."""

import contextlib
import errno
import io
import json
import logging
import os
import pty
import re
from datetime import UTC, datetime

import pytest

import pbbackend as pb
from pbbackend._core import native
from pbbackend.log import points
from pbbackend.log._control import LOG_RECORDS, POINTS, Filter
from pbbackend.log._line_format import line_format, value
from pbbackend.log._outputs import BuiltinSink, SinkAdapter
from pbbackend.log.fields import pack_fields
from pbbackend.testing import Collector
from support.logs import WAIT_S, Hanging, counts_in_order, generations, lines, messages, records

CHRISTMAS = datetime(2026, 12, 25, 5, 40, 1, 123, UTC).timestamp()


def write_fixed_record(path, style, level=logging.INFO, message="hi", **attributes):
    record = logging.LogRecord("app", level, "/models/a/model.py", 12, message, (), None, "execute")
    vars(record).update(created=CHRISTMAS, process=77, processName="w1", **attributes)
    with pb.LogHub([pb.FileSink(path, style=style)], level="DEBUG"):
        pb.Handler().handle(record)
    return lines(path)


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("text", "2026-12-25T05:40:01.000123Z INFO w1 model.py:12 hi"),
        ("triton", 'I1225 05:40:01.000123 77 model.py:12] "hi"'),
        ("triton-iso8601", '2026-12-25T05:40:01Z I 77 model.py:12] "hi"'),
    ],
)
def test_line_styles(tmp_path, style, expected):
    assert write_fixed_record(tmp_path / "run.log", style) == [expected]


def test_a_json_line_has_every_part_of_a_record(tmp_path):
    (line,) = write_fixed_record(tmp_path / "run.log", "json", client=3, exc_text="Traceback")
    assert json.loads(line) == {
        "time": "2026-12-25T05:40:01.000123Z",
        "level": "INFO",
        "logger": "app",
        "file": "/models/a/model.py",
        "line": 12,
        "function": "execute",
        "pid": 77,
        "worker": "w1",
        "message": "hi",
        "fields": {"client": 3},
        "exception": "Traceback",
    }


def test_a_text_line_puts_fields_first_and_indents_the_rest(tmp_path):
    found = write_fixed_record(tmp_path / "run.log", "text", message="a\nb", client=3, note="x y", exc_text="Traceback")
    assert found[0].endswith(' model.py:12 [client=3 note="x y"] a')
    assert found[1:] == ["    b", "    Traceback"]


@pytest.mark.parametrize(("level", "letter"), [(10, "I"), (20, "I"), (30, "W"), (40, "E"), (50, "E")])
def test_a_triton_line_has_a_letter_and_a_json_string(tmp_path, level, letter):
    (line,) = write_fixed_record(tmp_path / "run.log", "triton", level, 'a "b"\nc')
    assert line[0] == letter
    assert json.loads(line.partition("] ")[2]) == 'a "b"\nc'


def test_each_sink_has_its_own_level(tmp_path, sink, log):
    sink.level, console = "ERROR", io.StringIO()
    with pb.LogHub([pb.FileSink(tmp_path / "new/folder/run.log"), pb.ConsoleSink(console, level="WARNING"), sink]):
        for level in 10, 20, 30, 40:
            log.log(level, "%d", level)
    assert messages(tmp_path / "new/folder/run.log") == ["20", "30", "40"]
    assert [line[-2:] for line in console.getvalue().splitlines()] == ["30", "40"]
    assert sink.messages == ["40"]


def test_rotation_under_load_keeps_each_record_once_and_whole(box):
    sinks = [pb.FileSink(box / "run.log", max_bytes=100_000), pb.JsonSink(box / "run.jsonl", max_bytes=500_000)]
    with pb.LogHub(sinks):
        for writer in [box.start("for i in range(20_000): log.info('%s %d', sys.argv[1], i)", name) for name in "abc"]:
            writer.finish()
    for name, limit in ("run.log", 100_000), ("run.jsonl", 500_000):
        assert counts_in_order(messages(box / name)) == dict.fromkeys("abc", 20_000)
        *full, newest = (path.stat().st_size for path in generations(box / name))
        assert len(full) > 10
        assert all(limit - 1000 < size <= limit for size in full)
        assert newest <= limit


@pytest.mark.parametrize("keep", [0, 1, 3])
def test_retention_keeps_the_newest_files(tmp_path, log, keep):
    path = tmp_path / "run.log"
    path.touch(mode=0o600)
    for start in 0, 5:  # The second hub carries on where the first stopped.
        with pb.LogHub([pb.FileSink(path, max_bytes=1, keep=keep)]):
            for i in range(start, start + 5):
                log.info("%d", i)
    assert messages(path) == [str(i) for i in range(9 - keep, 10)]
    assert [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600] * (keep + 1)


def test_a_file_that_cannot_be_rotated_grows_and_says_so_once(tmp_path, log):
    (tmp_path / ".run.log.next").mkdir()
    with pb.LogHub([pb.FileSink(tmp_path / "run.log", max_bytes=500)]):
        for i in range(100):
            log.info("a %d", i)
    found = messages(tmp_path / "run.log")
    assert sum("cannot be rotated" in text for text in found) == 1
    assert counts_in_order(text for text in found if text.startswith("a ")) == {"a": 100}


def test_a_file_that_is_truncated_from_outside_is_written_from_its_start(tmp_path, log):
    with pb.LogHub([pb.FileSink(tmp_path / "run.log")]) as hub:
        log.info("old")
        hub.flush()
        os.truncate(tmp_path / "run.log", 0)
        log.info("new")
    assert messages(tmp_path / "run.log") == ["new"]


CONSOLE = "with pb.LogHub([pb.ConsoleSink({})]): log.warning('hi')"
COLOUR = re.compile(r"\x1b\[[\d;]*m")


def on_a_terminal(box, source, env):
    screen, terminal = pty.openpty()
    box.run(source, stderr=terminal, env={"TERM": "xterm", "NO_COLOR": ""} | env)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    return shown.decode()


@pytest.mark.parametrize(
    ("options", "env", "is_coloured"),
    [
        ("", {}, True),
        ("", {"NO_COLOR": "1"}, False),
        ("", {"TERM": "dumb"}, False),
        ("color=False", {}, False),
        ("color=True", {"NO_COLOR": "1"}, True),
    ],
)
def test_colour_on_a_terminal(box, options, env, is_coloured):
    shown = on_a_terminal(box, CONSOLE.format(options), env)
    assert ("\x1b" in shown) == is_coloured
    assert re.fullmatch(r"\S+Z WARNING main program\d+\.py:\d+ hi\r\n", COLOUR.sub("", shown))


def test_no_colour_in_a_pipe_or_in_json(box):
    assert re.fullmatch(r"[\d:.TZ-]+ WARNING main \S+ hi\n", box.run(CONSOLE.format(""), env={"TERM": "xterm"}).stderr)
    assert json.loads(on_a_terminal(box, CONSOLE.format("style='json'"), {}))["message"] == "hi"


def test_a_file_sink_may_be_a_pipe(box):
    assert box.ask("with pb.LogHub([pb.JsonSink('/dev/stdout')]): log.info('hi')")["message"] == "hi"


def test_a_new_sink_is_a_filter_a_line_format_and_a_destination(log):
    class Everything(BuiltinSink, SinkAdapter):
        def _add_to(self, outputs):
            outputs.adapters.append(self)

        def chunks(self, batch, count):
            yield count, lambda: written.extend(batch.decode().splitlines())

    written = []
    described = line_format(value("kind"), " ", value("message", "one_line"), value("fields_members"), "\n")
    with pb.LogHub([Everything("everything", Filter(LOG_RECORDS | POINTS), described)]) as hub:
        log.info("one")
        points.send(hub.route, pack_fields({"step": 2}))
    assert written == [f"{native.KIND_LOG} one", f'{native.KIND_POINT} ,"step":2']
    assert hub.stats().delivered == 1


def test_a_sink_is_flushed_and_closed_by_its_hub(log):
    class Tracing(Collector):
        def flush(self):
            calls.append(("flush", len(self.records)))

        def close(self):
            calls.append(("close", len(self.records)))

    calls = []
    with pb.LogHub([Tracing()]) as hub:
        log.info("one")
        hub.flush()
        assert calls == [("flush", 1)]
        log.info("two")
    hub.close()
    assert [call for call in calls if call[0] == "close"] == calls[-1:] == [("close", 2)]


class Failing(Collector):
    is_broken = True

    def emit(self, records):
        if self.is_broken:
            raise OSError(errno.ENOSPC, "No space left on device")
        super().emit(records)


def split(found):
    """The counts of the numbered records, and the hub's notices."""
    counts = counts_in_order(record["message"] for record in found if record["logger"] == "app")
    return counts, [record["message"] for record in found if record["logger"] == "pbbackend"]


@pytest.mark.parametrize(
    ("make_sink", "name"), [(Failing, "Failing"), (lambda: pb.FileSink("/dev/full"), "FileSink('/dev/full')")]
)
def test_a_failing_sink_is_reported_once_and_the_others_get_everything(tmp_path, sink, log, make_sink, name):
    with pb.LogHub([make_sink(), sink, pb.JsonSink(tmp_path / "run.jsonl")]) as hub:
        for i in range(1000):
            log.info("a %d", i)
            if i % 100 == 99:
                flushed = hub.flush()
                assert (bool(flushed), flushed.unwritten, flushed.timed_out) == (False, {name: i + 1}, False)
    assert hub.close().unwritten == hub.stats().unwritten == {name: 1000}
    counts, (notice,) = split(records(tmp_path / "run.jsonl"))
    assert counts == {"a": 1000}
    assert notice.startswith(f"{name} failed")
    assert "No space left on device" in notice
    assert sink.messages == messages(tmp_path / "run.jsonl")


def test_a_failing_sink_gets_records_again_once_it_works(log, capsys):
    with pb.LogHub([sink := Failing()]) as hub:
        log.info("missed")
        hub.flush()
        sink.is_broken = False
        log.info("got")
    assert sink.messages == ["got"]
    assert capsys.readouterr().err.count("pbbackend: Failing failed") == 1  # No other sink could say it.


def test_a_sink_that_fails_to_close_is_reported_on_standard_error(sink, capsys):
    class Stubborn(Collector):
        def close(self):
            raise RuntimeError("no")

    pb.LogHub([Stubborn(), sink]).start().close()
    assert capsys.readouterr().err.count("pbbackend: Stubborn failed") == 1


def test_a_file_that_fills_up_keeps_whole_lines_and_counts_the_rest(box):
    source = """
        import resource
        with pb.LogHub([pb.FileSink("run.log"), pb.JsonSink("run.jsonl")]) as hub:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            for i in range(1000):
                log.info("a %d", i)
                if i % 100 == 0:
                    hub.flush()
        say(hub.close().unwritten)
    """
    unwritten = box.ask(source)
    written = [record for record in records(box / "run.jsonl") if record["logger"] == "app"]
    assert unwritten == {str(box / "run.jsonl"): 1000 - len(written)}
    found = messages(box / "run.log")
    assert counts_in_order(text for text in found if text.startswith("a ")) == {"a": 1000}
    assert sum(text.endswith("File too large") for text in found) == 1


@pytest.fixture
def hanging():
    sink = Hanging()
    yield sink
    sink.released.set()


def test_a_hanging_sink_is_reported_once_and_skipped(tmp_path, hanging, log):
    count = 100_000  # More than its queue holds.
    with pb.LogHub([hanging, pb.JsonSink(tmp_path / "run.jsonl")], sink_timeout_s=0.2) as hub:
        for i in range(count):
            log.info("a %d", i)
        for result in hub.flush(timeout_s=None), hub.close(timeout_s=None):
            assert (result.timed_out, result.unwritten) == (True, {"Hanging": count})
    counts, (notice,) = split(records(tmp_path / "run.jsonl"))
    assert counts == {"a": count}
    assert notice.startswith("Hanging has not answered for 0.2 s")


def test_flush_and_close_meet_their_deadlines_before_a_sink_counts_as_hung(hanging, log):
    with pb.LogHub([hanging], sink_timeout_s=10 * WAIT_S) as hub:
        log.info("one")
        assert hub.flush(timeout_s=0.1).timed_out
        assert hub.close(timeout_s=0.1).timed_out


def test_a_sink_that_hangs_at_close_does_not_cost_the_others_their_last_records(hanging, sink, log):
    with pb.LogHub([hanging, sink], sink_timeout_s=10 * WAIT_S, ring_bytes=16 << 20) as hub:
        for _ in range(100):
            log.info("%s", "x" * 100_000)  # Its queue fills up, and the hub waits.
        assert hub.close(timeout_s=4).unwritten == {"Hanging": 100}
    assert sum(record.logger == "app" for record in sink.records) == 100


def test_a_sink_that_answers_again_has_missed_just_what_was_counted(tmp_path, hanging, log):
    with pb.LogHub([hanging, pb.FileSink(tmp_path / "run.log")], sink_timeout_s=0.5) as hub:
        for _ in range(100):
            log.info("%s", "x" * 100_000)
        assert hub.flush().timed_out
        hanging.released.set()
        while hub.flush().timed_out:
            pass
        missed = hub.stats().unwritten["Hanging"]
    assert 0 < missed == 100 - sum(record.logger == "app" for record in hanging.records)


def test_a_console_that_nobody_reads_does_not_keep_the_program_from_ending(box):
    program = box.start("""
        with pb.LogHub([pb.ConsoleSink(sys.stdout), pb.FileSink("run.log")], sink_timeout_s=0.2):
            for i in range(20_000):
                log.info("a %d", i)
    """)
    assert program.wait(WAIT_S) == 0
    assert "the hub closed before its sinks had everything" in program.stderr.read()
    assert counts_in_order(text for text in messages(box / "run.log") if text.startswith("a ")) == {"a": 20_000}
