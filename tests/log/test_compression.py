"""Compression of rotated files: under load, with kills, on a full disk, and beside other programs' files."""

import contextlib
import gzip
import json
import os
import random
import subprocess
import threading
import time

import pytest

import pbbackend as pb
from pbbackend.log.reader import LogReader, Tail
from support.logs import counts_in_order, generations, lines, messages, until


def names(folder):
    return sorted(each.name for each in folder.iterdir())


def texts(blocks):
    return [line.split(" ", 4)[4] for block in blocks for line in block.decode().splitlines()]


def read_back(path):
    return texts(LogReader(path).blocks(follow=False))


def test_rotated_files_become_gzip_with_their_mode_owner_and_time(tmp_path, log):
    path = tmp_path / "run.log"
    for number in 0, 1:
        (old := tmp_path / f"run.log.{2 - number}").write_text(f"time INFO main old.py:1 a {number}\n")
        old.chmod(0o640)
        os.utime(old, ns=(5, 123_456_789))
        with contextlib.suppress(OSError):
            os.chown(old, 1234, 5678)
    before = old.stat()
    path.touch(mode=0o600)
    others = set(threading.enumerate())  # Of earlier tests in this process.
    with pb.LogHub([pb.FileSink(path, max_bytes=1, compress="gzip")]):
        log.info("a 2")
        log.info("a 3")
        until((tmp_path / "run.log.1.gz").exists)  # While the hub is open.
    assert names(tmp_path) == ["run.log", "run.log.1.gz", "run.log.2.gz", "run.log.3.gz"]
    after = (tmp_path / "run.log.2.gz").stat()
    assert all(getattr(after, name) == getattr(before, name) for name in ("st_mode", "st_uid", "st_gid", "st_mtime_ns"))
    assert (tmp_path / "run.log.1.gz").stat().st_mode & 0o777 == 0o600
    shown = subprocess.run(["zcat", "-f", *generations(path)], capture_output=True, check=True).stdout
    assert counts_in_order(texts([shown])) == {"a": 4}
    assert not [each for each in {*threading.enumerate()} - others if each.name.startswith("pbbackend")]


@pytest.mark.parametrize("keep", [0, 1, 3, 30])
def test_keep_counts_compressed_and_plain_files_alike(tmp_path, log, keep):
    path = tmp_path / "run.log"
    with pb.LogHub([pb.FileSink(path, max_bytes=1, keep=keep, compress="gzip")]) as hub:
        for i in range(40):
            log.info("%d", i)
            if i % 7 == 0:
                hub.flush()
    assert messages(path) == [str(i) for i in range(39 - keep, 40)]
    assert set(names(tmp_path)) == {"run.log", *(f"run.log.{number + 1}.gz" for number in range(keep))}


def test_readers_miss_and_repeat_nothing_while_files_are_rotated_and_compressed(box):
    writer = box.start("""
        listings, listdir = [], os.listdir
        os.listdir = lambda path: (listings.append(str(path) == os.getcwd()), listdir(path))[1]
        with pb.LogHub([pb.FileSink("run.log", max_bytes=150, compress="gzip")]) as hub:
            say("open")
            for i in range(600):
                log.info("a %d", i)
                if i % 60 < 30:
                    hub.flush()
        say(sum(listings))
    """)
    writer.hear()
    path, found, chance = box / "run.log", [], random.Random(1)
    reader = LogReader(path)
    for block in reader.blocks(follow=True):
        found += texts([block])
        if found and chance.random() < 0.2:
            last = texts(LogReader(path).blocks(follow=False, tail=Tail(50, bytes.splitlines)))
            end = int(last[-1][2:]) + 1
            assert end >= len(found)
            assert last == [f"a {i}" for i in range(max(end - 50, 0), end)]
        time.sleep(chance.choice([0] * 20 + [0.02]))  # Falls behind, and catches up.
    assert writer.hear() <= 3  # So the cost of a rotation does not grow with the number of files.
    assert writer.finish().stderr == ""
    assert counts_in_order(found) == counts_in_order(messages(path)) == {"a": 600}
    assert (reader.missed_part, reader.left_out) == (False, [])
    assert {each.suffix for each in generations(path)[:-1]} == {".gz"}


def test_a_reader_finds_its_place_after_its_file_is_compressed_among_files_of_the_same_time(tmp_path):
    path = tmp_path / "run.log"
    for i, name in enumerate(["run.log.3", "run.log.2", "run.log.1", "run.log"]):
        (tmp_path / name).write_text(f"time INFO main old.py:1 a {i}\n")
        os.utime(tmp_path / name, (1, 1))
    reader = LogReader(path)
    blocks = reader.blocks(follow=False)
    first = next(blocks)
    pb.LogHub([pb.FileSink(path, rotate="daily", compress="gzip")]).start().close()
    assert counts_in_order(texts([first, *blocks])) == {"a": 4}
    assert not reader.missed_part


def test_a_hub_killed_at_each_step_of_a_compression_loses_and_repeats_nothing(isolated):
    source = """
        from pbbackend.log.reader import LogReader
        def sink():
            return pb.FileSink(f"{step}/run.log", max_bytes=1, compress="gzip")
        def die_at_step():
            steps_left = step
            def counted(change):
                def call(*args, **options):
                    nonlocal steps_left
                    result = change(*args, **options)
                    steps_left -= threading.current_thread().name == "pbbackend-compression"
                    if not steps_left:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return result
                return call
            for name in "ftruncate", "write", "fsync", "replace", "unlink":
                setattr(os, name, counted(getattr(os, name)))
            with pb.LogHub([sink()]):
                log.info("a 0")
                log.info("a 1")
                log.info("a 2")
            os._exit(0)
        for step in range(1, 100):
            if not (pid := os.fork()):
                die_at_step()
            if not os.waitpid(pid, 0)[1]:
                break
            seen = [line.decode() for batch in LogReader(sink().path).batches(follow=False) for line in batch]
            pb.LogHub([sink()]).start().close()
            say([step, [line.split(" ", 4)[4] for line in seen]])
    """
    steps = [json.loads(line) for line in isolated.run(source).stdout.splitlines()]
    assert len(steps) >= 12
    for step, seen in steps:
        path = isolated / f"{step}/run.log"
        assert 1 <= counts_in_order(seen)["a"] <= counts_in_order(messages(path))["a"]
        assert counts_in_order(messages(path))["a"] >= 2
        assert {each.suffix for each in generations(path)[:-1]} == {".gz"}
        assert ".run.log.part" not in names(path.parent)


def test_a_full_disk_leaves_the_file_as_it_is_until_there_is_room(box):
    box.isolate(shm_bytes=16 << 20)
    (box / "disk").mkdir()
    box.command("mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", "disk").finish()
    source = """
        import gzip, pathlib, queue, random
        old = random.Random(1).randbytes(60_000).hex().encode() + b"\\n"
        pathlib.Path("disk/run.log.1").write_bytes(old)
        pathlib.Path("disk/filler").write_bytes(bytes(100_000))
        class Notices(queue.Queue):
            emit = queue.Queue.put
        with pb.LogHub([pb.FileSink("disk/run.log", max_bytes=1, compress="gzip"), notices := Notices()]):
            assert "No space left" in notices.get()[0].message
            assert sorted(os.listdir("disk")) == ["filler", "run.log", "run.log.1"]
            os.remove("disk/filler")
            log.info("rotates")
        assert gzip.open("disk/run.log.2.gz").read() == old
        say(sorted(os.listdir("disk")))
    """
    assert box.ask(source) == ["run.log", "run.log.1.gz", "run.log.2.gz"]


def test_a_compression_that_hangs_holds_up_neither_records_nor_close_and_the_next_hub_does_it(tmp_path, log):
    path, has_begun, may_end = tmp_path / "run.log", threading.Event(), threading.Event()
    sink = pb.FileSink(path, max_bytes=1, compress="gzip")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: (has_begun.set(), may_end.wait()))
        with pb.LogHub([sink]) as hub:
            for i in range(30):
                log.info("a %d", i)
                assert hub.flush()
                assert i == 0 or has_begun.wait()
            hub.close(timeout_s=0.2)
    with pb.LogHub([sink]):
        may_end.set()
        until(lambda: {each.suffix for each in generations(path)[:-1]} == {".gz"})
    assert counts_in_order(messages(path)) == {"a": 30}


def test_a_sink_that_does_not_compress_deletes_no_compressed_file(tmp_path, log):
    path = tmp_path / "run.log"
    (tmp_path / "run.log.1.gz").write_bytes(gzip.compress(b"time INFO main old.py:1 archived\n"))
    with pb.LogHub([pb.FileSink(path, max_bytes=1, keep=2)]):
        for i in range(9):
            log.info("%d", i)
    assert read_back(path) == ["archived", "6", "7", "8"]


def test_another_programs_compressed_file_of_the_same_number_is_not_replaced(tmp_path):
    path, theirs = tmp_path / "run.log", gzip.compress(b"theirs\n")
    (tmp_path / "run.log.1").write_text("time INFO main old.py:1 ours\n")
    (tmp_path / "run.log.1.gz").write_bytes(theirs)
    with pb.LogHub([pb.FileSink(path, rotate="99 years", compress="gzip")]):
        until(lambda: lines(path))
    assert (tmp_path / "run.log.1.gz").read_bytes() == theirs
    ours, notice = texts((reader := LogReader(path)).blocks(follow=False))
    assert (ours, "cannot be compressed" in notice) == ("ours", True)
    assert reader.left_out == ["run.log.1.gz, which has the same number as run.log.1"]
