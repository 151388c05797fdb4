"""A pool in a process that logs to another process's hub, as in a web server's worker."""

import signal

import pytest

import pbbackend as pb
from support.logs import WAIT_S, counts_in_order, messages

MODEL = """
    class Model:
        def count(self, count, then=None):
            for i in range(count):
                log.info("stub %d", i)
            if then is not None:
                os.kill(os.getpid(), then)
        def whisper(self):
            log.debug("whispered")
"""
POOL = 'pb.StubPool("model.py:Model", stubs=1)'


@pytest.fixture(autouse=True)
def model(box):
    box.write(MODEL, "model.py")


def test_stubs_records_are_in_order_with_their_hosts_and_need_no_relay(box, hub, logged):
    host = box.start(f"""
        with {POOL} as pool:
            for i in range(50):
                log.info("ask")
                pool.call("count", 1)
            with open("/proc/self/maps") as maps:
                say(sorted({{line.partition("/dev/shm/")[2][:30] for line in maps if "pbbackend-hub-" in line}}))
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert host.hear() == [hub.name]
    host.finish(-signal.SIGKILL)
    assert [record.message for record in logged()] == ["ask", "stub 0"] * 50


def test_the_hubs_levels_reach_the_stubs(box, hub, logged):
    host = box.start(f"""
        with {POOL} as pool:
            pool.call("whisper")
            say("quiet")
            input()
            pool.call("whisper")
    """)
    host.hear()
    hub.set_level("DEBUG", "app")
    host.tell()
    host.finish()
    assert [record.message for record in logged()] == ["whispered"]


@pytest.mark.parametrize("count", [3, 1000], ids=["a reused ring", "a ring that has wrapped"])
def test_a_death_quotes_the_stubs_last_records_and_is_logged_after_them(box, sink, count):
    source = f"""
        with {POOL} as pool:
            say("started")
            try:
                pool.call("count", {count}, 9)
            except pb.StubDied as error:
                say(str(error))
    """
    with pb.LogHub([sink], ring_bytes=4096) as hub:
        box.run("""
            log.info("an earlier writer")
            for _ in range(2):
                if os.fork():
                    sys.exit(os.wait()[1])
                log.info("an earlier writer")
        """)
        assert hub.flush()
        host = box.start(source)
        host.hear()
        quoted = host.hear().partition("Its last records:\n")[2].splitlines()
        host.finish()
    assert [line.split(" ", 6)[6] for line in quoted] == [f"stub {i}" for i in range(count)][-8:]
    assert counts_in_order(sink.messages[3:-1]) == {"stub": count}
    assert "was killed by SIGKILL" in sink.messages[-1]


def test_flush_waits_for_every_writers_records_and_close_leaves_the_hub_open(box):
    owner, env = box.start_hub('[pb.FileSink("run.log")]')
    source = """
        from pbbackend.log.routing import start_private_hub
        hub = start_private_hub()
        say(hub.name)
        input()
        if os.fork() == 0:
            log.info("from a child")
            os._exit(0)
        os.wait()
        say(hub.flush(timeout_s=0.01).timed_out)
        say([bool(hub.flush(timeout_s=float(sys.argv[1]))), bool(hub.close()), hub.is_open])
    """
    host = box.start(source, WAIT_S, env=env)
    assert host.hear() == env["PBBACKEND_HUB"]
    owner.freeze()
    host.tell()
    assert host.hear() is True
    owner.thaw()
    assert host.hear() == [True, True, True]
    assert messages(box / "run.log") == ["from a child"]
    owner.tell()
    owner.finish()
