"""A stalled hub, an idle one, too little room, and damage."""

import mmap
import random
import re
import struct
import time
from pathlib import Path

import pytest

import pbbackend as pb
from pbbackend._core import native
from support.logs import counts_in_order, messages, records, until

RING_START = native.HEADER_BYTES + native.WRITER_OVERHEAD
SITES_START = native.HEADER_BYTES + native.RING_HEADER_BYTES
IDLE_CONDITION_AT = native.HEADER_BYTES + 128
VERSION_OFFSET = 12


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE


def close(parent):
    parent.thaw()
    parent.tell()
    stats = parent.hear()
    parent.finish()
    return stats


def test_a_hub_that_stalls_costs_no_memory_and_every_drop_is_counted(box):
    source = """
        slot, shared, i = int(sys.argv[1]), counters(), 0
        while not shared[2]:
            log.info(f"a {i}")
            shared[slot] = i = i + 1
            if i % 1000 == 0:
                time.sleep(0.005)
    """
    parents, writers = [], []
    for slot, mode in enumerate(["block", "drop"]):
        parent, env = box.start_hub(f'[pb.FileSink("{mode}.log")], when_full="{mode}", ring_bytes=64 << 10')
        parent.freeze()
        parents.append(parent)
        writers.append(box.start(source, slot, env=env))
    until(lambda: box.counters[0] > 1000 and box.counters[1] > 5000)
    before = [resident_bytes(writer.pid) for writer in writers]
    attempts = box.counters[1] + 300_000  # They would take 7 MB if they were kept anywhere.
    until(lambda: box.counters[1] > attempts)
    assert all(resident_bytes(writer.pid) - size < 1 << 20 for writer, size in zip(writers, before, strict=True))
    assert box.counters[0] < (64 << 10) // 24  # It is waiting: no more fit into the ring.
    box.counters[2] = 1
    for parent, writer in zip(parents, writers, strict=True):
        parent.thaw()
        writer.finish()
    blocking, dropping = map(close, parents)

    assert blocking["dropped"] == 0
    assert counts_in_order(messages(box / "block.log")) == {"a": box.counters[0]}
    assert dropping["delivered"] + dropping["dropped"] == box.counters[1]
    found = messages(box / "drop.log")
    notices = [re.match(rf"dropped (\d+) records of process {writers[1].pid},", text) for text in found]
    assert sum(int(notice[1]) for notice in notices if notice) == dropping["dropped"] > 0
    assert notices.count(None) == dropping["delivered"]


def test_an_idle_hub_hardly_wakes(box):
    parent, env = box.start_hub('[pb.FileSink("run.log"), pb.ConsoleSink(), pb.LoggingSink()]')
    box.run("log.info('one')", env=env)
    until(lambda: (box / "run.log").stat().st_size)

    def wake_ups():
        statuses = [path.read_text() for path in Path(f"/proc/{parent.pid}/task").glob("*/status")]
        return sum(int(count) for status in statuses for count in re.findall(r"ctxt_switches:\s+(\d+)", status))

    start, woken = time.monotonic(), wake_ups()
    time.sleep(3)  # The period that is measured.
    assert wake_ups() - woken < 10 * (time.monotonic() - start)
    close(parent)


def test_a_record_wakes_a_sleeping_hub_with_no_flush(box, log):
    with pb.LogHub([pb.FileSink(box / "run.log")]) as hub:

        def condition():
            """How often the idle hub has been woken, and whether it is waiting."""
            return divmod(struct.unpack_from("<I", (box.shm / hub.name).read_bytes(), IDLE_CONDITION_AT)[0], 2)

        until(lambda: condition()[1])
        wake_ups, _ = condition()
        log.info("one")
        assert condition()[0] == wake_ups + 1  # It would find the record by itself too, but late.
        until(lambda: (box / "run.log").stat().st_size)


NO_ROOM = r"/dev/shm is too small: ([\d,]+) bytes are needed and ([\d,]+) are free\. Enlarge it \(docker run --shm-size"


def test_a_hub_that_does_not_fit_says_how_much_is_needed_and_leaves_nothing(box):
    box.isolate(shm_bytes=1 << 20)
    message = box.ask("""
        try:
            pb.LogHub([pb.FileSink("run.log")], ring_bytes=1 << 20).start()
        except pb.HubError as error:
            say(str(error))
        assert "PBBACKEND_HUB" not in os.environ and threading.active_count() == 1
    """)
    needed, free = (int(figure.replace(",", "")) for figure in re.match(NO_ROOM, message).groups())
    assert needed > 1 << 20 > free > 0
    assert box.segments("pbbackend") == []


def test_the_size_that_is_suggested_for_shared_memory_is_enough(box):
    box.isolate(shm_bytes=64 << 20)
    message = box.ask("""
        try:
            pb.LogHub([pb.FileSink("run.log")], ring_bytes=1 << 27).start()
        except pb.HubError as error:
            say(str(error))
    """)
    assert "--shm-size=256m, or mount -o remount,size=256m" in message


def test_levels_for_too_many_names_are_refused_with_the_limit(tmp_path):
    with pytest.raises(pb.HubError, match="500 logger names: together they may take 16 KiB"):
        pb.LogHub([pb.FileSink(tmp_path / "run.log")], levels={f"{i:040}": "INFO" for i in range(500)}).start()


def test_a_writer_that_does_not_fit_says_so_and_falls_back_on_logging(box):
    box.isolate(shm_bytes=1 << 20)
    parent, env = box.start_hub('[pb.FileSink("run.log")]')
    complaint, *rest = box.run("log.warning('one'); log.warning('two')", env=env).stderr.splitlines()
    assert re.search(NO_ROOM, complaint)
    assert [line.split(" ", 4)[4] for line in rest] == ["one", "two"]
    close(parent)


def test_a_closed_hub_gives_its_room_back_while_it_is_still_referred_to(box):
    box.isolate(shm_bytes=1 << 20)
    box.run("""
        hubs = [pb.LogHub([pb.FileSink("run.log")]) for _ in range(2)]
        for i, hub in enumerate(hubs):
            with hub:
                log.info("a %d", i)
    """)
    assert messages(box / "run.log") == ["a 0", "a 1"]


def test_a_large_record_with_no_room_is_cut_marked_and_counted(box):
    box.isolate(shm_bytes=1 << 20)
    stats = box.ask("""
        with pb.LogHub([pb.JsonSink("run.jsonl")]) as hub:
            log.bind(kept=1).info("é" * 1_000_000)
            log.info("fields", extra={"large": "x" * 2_000_000})
            log.info("after")
        say([hub.stats().delivered, hub.stats().cut])
    """)
    assert stats == [3, 2]
    text, fields, after = records(box / "run.jsonl")
    kept, missing = re.fullmatch(r"(é+) \[cut: ([\d,]+) more bytes\]", text["message"]).groups()
    assert 2 * len(kept) + int(missing.replace(",", "")) == 2_000_000
    assert text["fields"] == {"kept": 1}
    assert fields["fields"]["cut_bytes"] > 2_000_000
    assert after["message"] == "after"
    assert box.segments("pbbackend") == []


def test_a_record_past_the_largest_size_is_cut(hub, log, logged):
    log.info("x" * (65 << 20))
    (record,) = logged()
    assert len(record.message) <= 64 << 20
    assert record.message.endswith(" more bytes]")
    assert hub.stats().cut == 1


def test_records_of_every_size_around_half_a_ring_arrive_whole(box, sink, log):
    sizes = range(1700, 2200)
    with pb.LogHub([sink], ring_bytes=4096) as hub:
        for size in sizes:
            log.info("%s", "x" * size)
        assert hub.flush()
        assert box.segments(hub.name) == [hub.name, f"{hub.name}.0"]
    assert sink.messages == ["x" * size for size in sizes]


def test_more_call_sites_than_the_table_holds_keep_their_own_lines(log, logged):
    exec(compile("".join(f"log.info('line {line}')\n" for line in range(1, 10_001)), "many.py", "exec"))
    assert [(record.line, record.message) for record in logged()] == [(i, f"line {i}") for i in range(1, 10_001)]


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


DAMAGE = {
    "one byte of a record": (RING_START + 1000, 1),
    "many records": (RING_START + 1000, 1500),
    "the positions": (native.HEADER_BYTES, 256),
    "the call sites": (SITES_START, 1024),
    "the segment's header": (0, 32),
    "everything": (0, RING_START + 8192),
}


@pytest.mark.parametrize("what", DAMAGE)
@pytest.mark.parametrize("is_mapped", [False, True], ids=["new ring", "ring in use"])
def test_damage_is_counted_and_reported_and_costs_one_backlog_at_most(box, what, is_mapped):
    parent, env = box.start_hub('[pb.FileSink("run.log")], ring_bytes=8192')
    source = """
        input()
        for i in range(100):
            log.info("before %d", i)
        say("logged")
        input()
        for i in range(1000):
            log.info("after %d", i)
    """
    if is_mapped:  # The next writer takes over this ring.
        box.run("log.info('first 0')", env=env)
        until(lambda: (box / "run.log").stat().st_size)
        ring = box.shm / f"{env['PBBACKEND_HUB']}.1"
        until(lambda: any(ring.read_bytes()[native.HEADER_BYTES + 128 :][:8]))  # The hub has handed it back.
    parent.freeze()
    victim = box.start(source, env=env)
    victim.tell()
    victim.hear()
    box.run("for i in range(100): log.info('other %d', i)", env=env)
    offset, size = DAMAGE[what]
    ring = box.shm / f"{env['PBBACKEND_HUB']}.1"
    noise = random.Random(what).choices(range(1, 256), k=size)
    overwrite(ring, offset, bytes(old ^ new for old, new in zip(ring.read_bytes()[offset:], noise, strict=False)))
    parent.thaw()
    is_harmless = is_mapped and what == "the segment's header"  # It is read only when the ring is mapped.
    if not is_harmless:
        until(lambda: b"is damaged" in (box / "run.log").read_bytes())
    victim.tell()
    victim.finish()
    stats = close(parent)

    found = messages(box / "run.log")
    before = [int(text.split()[1]) for text in found if text.startswith("before")]
    assert before == sorted(set(before) & set(range(100)))
    assert len(before) == 99 or what != "one byte of a record"
    assert (stats["damaged"] == 0) == is_harmless
    assert is_harmless or any(text.startswith(f"the ring of process {victim.pid} is damaged") for text in found)
    counts = counts_in_order(text for text in found if text.startswith(("after", "other")))
    assert counts == {"after": 1000, "other": 100}


def test_another_layout_version_is_refused_with_both_versions(isolated):
    box = isolated
    parent, env = box.start_hub('[pb.FileSink("run.log")]')
    hub = env["PBBACKEND_HUB"]
    overwrite(box.shm / hub, VERSION_OFFSET, struct.pack("<I", 77))
    both = f"has layout version 77, but this pbbackend reads version {native.LAYOUT_VERSION}"
    assert both in box.start("pb.attach(sys.argv[1])", hub).finish(1).stderr
    found_by_itself = box.run("log.warning('kept')", env=env).stderr
    assert both in found_by_itself
    assert found_by_itself.endswith("kept\n")

    parent.kill()
    parent.wait()
    refused = box.recover()
    assert refused.returncode == 1
    assert both in refused.stderr
    assert hub in box.segments(hub)
    overwrite(box.shm / hub, VERSION_OFFSET, struct.pack("<I", native.LAYOUT_VERSION))
    box.recover()
    assert box.segments(hub) == []


def test_a_hub_with_no_descriptor_left_says_so_and_catches_up_later(box):
    source = """
        import resource
        with pb.LogHub([pb.FileSink("run.log")]) as hub:
            log.info("a 0")
            hub.flush()
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            say(hub.name)
            input()
            assert not hub.flush()
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            assert hub.flush()
    """
    parent = box.start(source)
    box.run("log.info('a 1')", env={"PBBACKEND_HUB": parent.hear()})
    parent.tell()
    parent.finish()
    first, notice, second = messages(box / "run.log")
    assert (first, second) == ("a 0", "a 1")
    assert notice.endswith("Too many open files")


@pytest.mark.parametrize(
    ("call", "logged", "files"),
    [("log.info('x' * 5000)", ["x" * 5000], 0), ("writer.add_tensor('t', numpy.ones(2))", [], 1)],
    ids=["record over half a ring", "point with a file"],
)
def test_what_needs_a_descriptor_waits_for_one(box, call, logged, files):
    parent = box.start("""
        import resource
        from pbbackend.tracking import MetricsSink
        with pb.LogHub([pb.FileSink("run.log"), MetricsSink("metrics.jsonl")], ring_bytes=8192) as hub:
            say(hub.name)
            input()
            assert hub.flush()
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            say(None)
            input()
            log.info("others go on")
            assert not hub.flush()
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            assert hub.flush()
        assert not hub.stats().damaged
    """)
    source = f"""
        import numpy
        from pbbackend.tracking import TBWriter
        writer = TBWriter()
        say(log.info("before"))
        input()
        {call}
        log.info("after")
    """
    writer = box.start(source, env={"PBBACKEND_HUB": parent.hear()})
    writer.hear()
    parent.tell()
    parent.hear()
    writer.tell()
    writer.finish()
    parent.tell()
    parent.finish()
    before, *meanwhile = (found := messages(box / "run.log"))[:3]
    assert [before, *found[3:]] == ["before", *logged, "after"]
    assert sorted(text.rpartition(": ")[2] for text in meanwhile) == ["Too many open files", "others go on"]
    assert (
        len(list(box.folder.glob("metrics.files/*"))) == len((box / "metrics.jsonl").read_text().splitlines()) == files
    )
