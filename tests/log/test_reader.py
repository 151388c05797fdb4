"""Reading a log from its end, from a time on, and with compressed files that are damaged."""

import gzip
import os
import random

import pytest

import pbbackend as pb
from pbbackend.log import _log_part
from pbbackend.log.reader import LogReader, Tail


def read(path, tail=None, **options):
    return b"".join(LogReader(path, **options).blocks(follow=False, tail=tail)).split()


def test_a_tail_is_the_end_of_what_is_read_from_the_start(tmp_path, monkeypatch):
    chance, path, lines = random.Random(1), tmp_path / "log", []
    for name in "log.999999.gz", "log.999998", "log.4", "log.3.gz", "log.2", "log.1", "log":
        added = [b"%d" % (len(lines) + i) * chance.choice([1, 1, 900]) for i in range(0 if name == "log.2" else 20)]
        data = b"\n".join(added) + b"\n" * (name != "log.4" and name != "log.2")
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        lines += added
    monkeypatch.setattr(_log_part, "_CHUNK_BYTES", 50)
    for ending in b"", b"7":

        def select(block, ending=ending):
            return [line for line in block.split() if line.endswith(ending)]

        wanted = select(b" ".join(lines))
        for count in 0, 1, 2, 9, 20, 21, 65, 120, 10**12:
            assert read(path, Tail(count, select)) == wanted[max(len(wanted) - count, 0) :]


def test_a_tail_reads_neither_older_files_nor_the_start_of_the_newest(tmp_path):
    (tmp_path / "log.1").mkdir()  # Opening it fails.
    with (tmp_path / "log").open("wb") as file:
        file.seek(1 << 36)
        file.write(b"\nline" * 100_000)
    assert read(tmp_path / "log", Tail(3, bytes.split)) == [b"line"] * 3


@pytest.mark.parametrize("count", [0, 1, 5])
def test_following_goes_on_exactly_where_the_tail_ended(tmp_path, log, count):
    path = tmp_path / "log"
    with pb.LogHub([pb.FileSink(path, max_bytes=400, compress="gzip")]) as hub:
        for number in range(20):
            log.info("%d", number)
        hub.flush()
        blocks = LogReader(path).blocks(follow=True, tail=Tail(count, bytes.splitlines))
        found = list(iter(blocks.__next__, b""))
        for number in range(20, 40):
            log.info("%d", number)
    assert [int(line.split()[-1]) for line in b"".join([*found, *blocks]).splitlines()] == list(range(20 - count, 40))


def test_rotated_files_from_before_a_time_are_not_read(tmp_path):
    for name, time_s in {"log.2": 1, "log.1": 3, "log": 1}.items():
        (tmp_path / name).write_text(f"{name}\n")
        os.utime(tmp_path / name, (time_s, time_s))
    for tail in None, Tail(9, bytes.split):
        assert read(tmp_path / "log", tail, written_since_ns=2 * 10**9) == [b"log.1", b"log"]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-4], lambda data: data[:-8] + bytes(8), lambda data: data + b"?"]
)
def test_a_damaged_compressed_file_gives_what_it_has_and_is_named(tmp_path, damage):
    (tmp_path / "log.1.gz").write_bytes(damage(gzip.compress(b"a\nb\n")))
    (tmp_path / "log").write_text("c\n")
    reader = LogReader(tmp_path / "log")
    assert b"".join(reader.blocks(follow=False)) == b"a\nb\nc\n"
    assert reader.left_out == ["the rest of log.1.gz, which is damaged or cut short"]
