"""What a live hub does about names that were removed from /dev/shm, and about what dead writers leave there."""

import signal

import pytest

import pbbackend as pb
from support.logs import counts_in_order, messages, until

STEADY_WRITER = """
    shared = counters()
    while not shared[1]:
        log.debug("a %d", shared[0])
        shared[0] += 1
        time.sleep(0.001)
"""


def remove(box, names):
    for name in names:
        (box.shm / name).unlink(missing_ok=True)


def logs_more(box):
    goal = box.counters[0] + 20
    until(lambda: box.counters[0] >= goal)


@pytest.mark.parametrize("which", [slice(None), slice(1), slice(1, None)], ids=["all", "the hub's", "the rings'"])
def test_removed_names_are_made_again_and_recovery_finds_them(isolated, which):
    box = isolated
    parent, env = box.start_hub('[pb.FileSink("run.log")], level="DEBUG"')
    hub = env["PBBACKEND_HUB"]
    writer = box.start(STEADY_WRITER, env=env)
    until(lambda: (box / "run.log").stat().st_size)
    remove(box, box.segments(hub)[which])
    until(lambda: (box.shm / hub).exists() and box.segments(f"{hub}."))
    box.run("log.debug('b 0')", env=env)
    until(lambda: " b 0\n" in (box / "run.log").read_text())
    parent.freeze()
    logs_more(box)
    box.counters[1] = 1
    assert writer.finish().stderr == ""
    parent.kill()
    parent.wait()
    box.recover()
    found = messages(box / "run.log")
    notices = [text for text in found if "was removed from /dev/shm" in text]
    assert len(notices) == (which.start is None)
    assert counts_in_order(text for text in found if text not in notices) == {"a": box.counters[0], "b": 1}
    assert box.segments(hub) == []


def test_a_hub_with_no_descriptor_makes_its_name_once_it_has_one(box):
    source = """
        import resource
        def wait_until(condition):
            while not condition():
                time.sleep(0.01)
        with pb.LogHub([pb.FileSink("run.log")]) as hub:
            log.info("before")
            hub.flush()
            size, limits = os.path.getsize("run.log"), resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            os.remove(f"/dev/shm/{hub.name}")
            wait_until(lambda: os.path.getsize("run.log") > size)
            log.info("meanwhile")
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            wait_until(lambda: os.path.exists(f"/dev/shm/{hub.name}"))
            hub.set_level("DEBUG")
            log.debug("after")
            assert hub.flush()
            say(hub.stats().delivered)
    """
    assert box.ask(source) == 3
    found = messages(box / "run.log")
    assert [text for text in found if " " not in text] == ["before", "meanwhile", "after"]
    assert "no process can join" in found[1]
    assert len(found) == 5


def test_a_killed_writers_ring_and_unsent_record_are_freed_and_a_stopped_writers_are_not(box):
    source = """
        from pbbackend.ipc import shm
        log.info("%s joined", sys.argv[1])
        create = shm.create
        shm.create = lambda *args: (create(*args), say("has made a spill"), input())[0]
        log.info("x" * 1_000_000)
    """
    with pb.LogHub([pb.FileSink(box / "run.log")]) as hub:
        stopped = box.start(source, "stopped")
        stopped.hear()
        stopped.freeze()
        kept = box.segments(hub.name)
        killed = box.start(source, "killed")
        killed.hear()
        assert len(box.segments(hub.name)) == len(kept) + 2
        killed.kill()
        killed.finish(-signal.SIGKILL)
        until(lambda: box.segments(hub.name) == kept)
        assert "killed joined" in hub.recent_lines(killed.pid, timeout_s=1)
        stopped.thaw()
        stopped.tell()
        stopped.finish()
        box.run("log.info('next')")
    assert messages(box / "run.log") == ["stopped joined", "killed joined", "x" * 1_000_000, "next"]
