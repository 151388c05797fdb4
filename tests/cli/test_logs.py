import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

import pbbackend as pb
from pbbackend.log.reader import LogReader

COMMAND = [sys.executable, "-m", "pbbackend", "logs"]
log = pb.get_logger("test_logs")


def logs(*arguments, **options):
    if "env" not in options:  # Python reads some variables, such as the locale's, only as it starts.
        options |= {"preloaded": "typer", "start_new_session": True}
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", **options)


@contextlib.contextmanager
def started(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def line(message, **changes):
    record = {"time": "2026-01-02T03:04:05.000006Z", "level": "INFO", "file": "/a.py", "line": 7, "worker": "main"}
    return json.dumps(record | {"message": message} | changes) + "\n"


def messages(output):
    return [each.rpartition(" ")[2] for each in output.splitlines()]


def log_awkward_records():
    log.debug("plain")
    log.log(25, "two\nlines\r\twith \x1b[31m \x85 \u2028 \ud800 é [bold]x[/bold]")
    log.bind(client=3, note='a "b"\b', empty="", odd="\x7f", nested={"k": [1.5e-9, None, True, "\f\x9b é"]}).warning("")
    try:
        raise ValueError("no\ngood")
    except ValueError:
        log.exception("failed")


def test_text_is_what_a_file_sink_writes(tmp_path):
    with pb.LogHub([pb.JsonSink(tmp_path / "log.jsonl"), pb.FileSink(tmp_path / "run.log")], level="DEBUG"):
        log_awkward_records()
    done = logs(tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, (tmp_path / "run.log").read_text(), "")
    assert logs(tmp_path, "--json").stdout == (tmp_path / "log.jsonl").read_text()


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_what_a_console_sink_writes(tmp_path, no_color):
    with (tmp_path / "console").open("w") as console:
        sinks = [pb.JsonSink(tmp_path / "log.jsonl"), pb.ConsoleSink(console, color=not no_color)]
        with pb.LogHub(sinks, level="DEBUG"):
            log_awkward_records()
    screen, terminal = pty.openpty()
    subprocess.run([*COMMAND, tmp_path], stdout=terminal, env=os.environ | {"TERM": "xterm", "NO_COLOR": no_color})
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
        while chunk := reader.read(4096):
            shown += chunk
    assert shown.replace(b"\r\n", b"\n") == (tmp_path / "console").read_bytes()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--level warning", "b c e"),
        ("--level 25", "b c d e"),
        ("--worker stub-1", "b"),
        ("--client 3", "b c"),
        ("--client 3 --client 30", "b c d"),
        ("--round 0", "b"),
        ("--client 3 --round 1 --level ERROR", "c"),
        ("--grep .*", "d"),
        ("--grep Boom", "e"),
        ('--grep D:\\"q"', "c"),
        ("--grep round=0", "b"),
        ("--grep stub-1", "b"),
        ("--worker nobody", ""),
        ("--field client=3 --field client=30 --field round=1", "c"),
        ("--since 2026-01-02 --level warning --tail 2", "c e"),
    ],
)
def test_filters_choose_records(tmp_path, flags, expected):
    lines = [
        line("a"),
        line("b", level="WARNING", worker="stub-1", fields={"client": 3, "round": 0}),
        line("c", level="ERROR", fields={"client": "3", "round": 1, "in": [{"path": 'D:\\"q"'}]}),
        line("d", level="Level 25", fields={"client": 30, "pattern": ".*"}),
        line("e", level="NOTICE", exception="Boom"),
    ]
    (tmp_path / "log.jsonl").write_text("".join(lines))
    done = logs(tmp_path, "--json", *flags.split())
    assert (done.returncode, [json.loads(each)["message"] for each in done.stdout.splitlines()]) == (
        0,
        expected.split(),
    )


def test_rotated_files_are_read_oldest_first(tmp_path):
    with pb.LogHub([pb.JsonSink(tmp_path / "app.jsonl", max_bytes=2000)]):
        for number in range(300):
            log.info("%d", number)
    assert (tmp_path / "app.jsonl.11").exists()
    assert messages(logs(tmp_path / "app.jsonl").stdout) == list(map(str, range(300)))


def test_tail_and_since_follow_a_compressed_log(tmp_path):
    with pb.LogHub([pb.JsonSink(tmp_path / "log.jsonl", max_bytes=2000, compress="gzip")]) as hub:
        for number in range(100):
            log.info("%d", number, extra={"odd": bool(number % 2)})
        hub.flush()
        with started(tmp_path, "--follow", "--tail=20", "--since=1h", "--field=odd=true") as follower:
            first = follower.stdout.readline()
            for number in range(100, 200):
                log.info("%d", number, extra={"odd": bool(number % 2)})
            hub.close()
            assert messages(first + follower.stdout.read()) == list(map(str, range(61, 200, 2)))
            assert (follower.wait(), follower.stderr.read()) == (0, "")


def test_a_rotation_that_was_cut_short_repeats_nothing(tmp_path):
    (tmp_path / "log.jsonl.5").write_text(line("old"))
    (tmp_path / "log.jsonl").write_text(line("new"))
    os.link(tmp_path / "log.jsonl", tmp_path / "log.jsonl.1")
    assert messages(logs(tmp_path).stdout) == ["old", "new"]


def test_follow_keeps_up_with_rotation_and_ends_with_the_hub(tmp_path):
    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(pb.LogHub([pb.JsonSink(tmp_path / "log.jsonl", max_bytes=20_000)]))
        log.info("first")
        hub.flush()
        follower = stack.enter_context(started(tmp_path, "--follow"))
        assert follower.stdout.readline().endswith(" first\n")
        shown = []
        for step in range(20):  # The follower is always a few files behind, so it moves on while files are renamed.
            for number in range(500):
                log.info("%d", 500 * step + number)
            shown += [follower.stdout.readline() for _ in range(450)]
        hub.close()
        assert messages("".join(shown) + follower.stdout.read()) == list(map(str, range(10_000)))
        assert (follower.wait(), follower.stderr.read()) == (0, "")


def test_follow_waits_for_the_rest_of_a_line(tmp_path):
    path = tmp_path / "log.jsonl"
    with pb.LogHub([pb.JsonSink(path)]) as hub, path.open("ab", buffering=0) as file:
        file.write((line("whole") + line("halves")[:30]).encode())
        assert logs(path).stderr == ""
        with started(path, "--follow") as follower:
            assert follower.stdout.readline().endswith(" whole\n")
            file.write(line("halves")[30:].encode())
            assert follower.stdout.readline().endswith(" halves\n")
            hub.close()
            assert follower.communicate() == ("", "")


HOST = """
import sys, pbbackend as pb
with pb.LogHub([pb.JsonSink(sys.argv[1])]) as hub:
    pb.get_logger().info("alive")
    hub.flush()
    print(flush=True)
    sys.stdin.read()
"""


def test_follow_ends_when_the_hub_is_killed(tmp_path):
    path = tmp_path / "log.jsonl"
    with subprocess.Popen([sys.executable, "-c", HOST, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        host.stdout.readline()
        with started(path, "--follow") as follower:
            assert follower.stdout.readline().endswith(" alive\n")
            host.kill()
            assert follower.wait() == 0
    pb.LogHub([pb.JsonSink(path)]).start().close()  # Clears what the dead hub left.


def test_ctrl_c_ends_follow_quietly(tmp_path):
    with pb.LogHub([pb.JsonSink(tmp_path / "log.jsonl")]), started(tmp_path, "--follow") as follower:
        log.info("here")
        follower.stdout.readline()
        follower.send_signal(signal.SIGINT)
        assert (follower.wait(), follower.stderr.read()) == (0, "")


def test_a_reader_whose_files_are_rotated_away_knows_it_and_repeats_nothing(tmp_path):
    reader = LogReader(tmp_path / "log.jsonl")
    batches = reader.batches(follow=True)
    with pb.LogHub([pb.JsonSink(reader.path, max_bytes=2000, keep=2)]) as hub:
        log.info("0")
        hub.flush()
        lines = next(batches)
        for number in range(1, 200):
            log.info("%d", number)
    numbers = [int(json.loads(each)["message"]) for batch in (lines, *batches) for each in batch]
    kept = [int(each) for each in messages(logs(tmp_path).stdout)]
    assert numbers == [*range(len(numbers) - len(kept)), *kept]
    assert reader.missed_part


def test_damaged_lines_are_counted_and_skipped(tmp_path):
    damaged = [b"\0\0\xff\n", b"[1]\n", b'{"message": "x"}\n', b"[" * 100_000 + b"\n", line("x", fields=[1]).encode()]
    (tmp_path / "log.jsonl").write_bytes(b"".join([line("a").encode(), *damaged, line("b").encode(), b'{"time']))
    done = logs(tmp_path)
    assert (done.returncode, messages(done.stdout)) == (0, ["a", "b"])
    assert "skipped 6 damaged lines" in done.stderr


def test_a_log_saved_by_an_editor_reads_the_same():
    saved = "\ufeff" + line("a").replace("\n", "\r\n\r\n") + line("b").rstrip()
    done = logs("/dev/stdin", input=saved)
    assert (messages(done.stdout), done.stderr) == (["a", "b"], "")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["missing/run"], "does not exist"),
        (["."], "log.jsonl does not exist"),
        (
            ["run.log"],
            "it is text, which grep and tail can read; expected a JsonSink's file, with one JSON object a line",
        ),
        (["run.log", "--field", "client"], "must be KEY=VALUE"),
        (["run.log/below"], "Not a directory"),
        (["run.log", "--level", "loud"], "is not a level"),
    ],
)
def test_a_mistake_gives_one_line(tmp_path, arguments, reason):
    (tmp_path / "run.log").write_text("2026-01-02T03:04:05.000006Z INFO main a.py:7 text\n")
    done = logs(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert reason in done.stderr


@pytest.mark.parametrize("style", ["ecs", "otel"])
def test_a_follower_of_another_style_says_at_once_which_it_is(tmp_path, style):
    with (
        pb.LogHub([pb.FileSink(tmp_path / "log.jsonl", style=style)]) as hub,
        started(tmp_path, "--follow") as follower,
    ):
        log.info("here")
        assert f'it has the style "{style}"' in follower.stderr.readline()
        hub.close()
        assert (follower.wait(), follower.stdout.read()) == (1, "")


def test_a_closed_pipe_is_quiet(tmp_path):
    (tmp_path / "log.jsonl").write_text(line("again") * 20_000)
    with started(tmp_path) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (128 + signal.SIGPIPE, "")


def test_torch_is_not_loaded(tmp_path):
    (tmp_path / "log.jsonl").write_text(line("a"))
    done = logs(tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert messages(done.stdout) == ["a"]
    assert "torch" not in messages(done.stderr)
