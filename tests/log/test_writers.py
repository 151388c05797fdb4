"""Writers of every origin, and writers that die."""

import collections
import http.client
import random
import signal
import socket
import sys
import time

import pytest

import pbbackend as pb
from pbbackend.testing import kill_writer
from support.logs import WAIT_S, counts_in_order, messages, records, until

FLOOD = """
    import itertools
    name, returned = sys.argv[1], counters()
    slot = int(name)
    for i in itertools.count():
        log.info("%s %d", name, i)
        returned[slot] = i + 1
"""


def test_writers_killed_at_random_keep_every_returned_record_and_stop_nobody(box, log):
    chance = random.Random(1)
    with pb.LogHub([pb.FileSink(box / "run.log")], ring_bytes=16 << 10) as hub:
        for wave in range(8):
            writers = {slot: box.start(FLOOD, slot) for slot in (2 * wave, 2 * wave + 1)}
            for slot, writer in writers.items():
                seen = box.counters[slot]
                until(lambda slot=slot, seen=seen: box.counters[slot] > seen)
                time.sleep(chance.uniform(0, 0.003))
                writer.kill()
                writer.wait()
            log.info("parent %d", wave)
        assert hub.flush()
        counts = counts_in_order(messages(box / "run.log"))
    assert counts.pop("parent") == 8
    assert all(counts[str(slot)] - box.counters[slot] in (0, 1) for slot in range(16))
    assert hub.stats().damaged == hub.stats().dropped == 0


@pytest.mark.parametrize(
    ("ending", "status"),
    [("os._exit(3)", 3), ("os.abort()", -signal.SIGABRT), ("os.execvp('true', ['true'])", 0)],
)
def test_records_do_not_wait_for_a_clean_exit(box, logged, ending, status):
    source = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for i in range(1000):
            log.info("a %d", i)
        {ending}
    """
    box.start(source).finish(status)
    assert counts_in_order(record.message for record in logged()) == {"a": 1000}


def test_last_lines_of_a_dead_writer_outlast_the_reuse_of_its_ring(box, hub):
    pids = []
    for name in "abc":
        writer = box.start(f"for i in range(20): log.info('{name} %d', i)")
        writer.finish()
        hub.flush()
        pids.append(writer.pid)
    assert box.segments(f"{hub.name}.") == [f"{hub.name}.0", f"{hub.name}.1"]
    for name, pid in zip("abc", pids, strict=True):
        last = hub.recent_lines(pid, timeout_s=WAIT_S).splitlines()
        assert [line[-4:] for line in last] == [f"{name} {i}" for i in range(12, 20)]


def test_last_lines_of_a_dead_writer_are_kept(hub, log):
    pid = kill_writer(lambda i: log.info("step %d", i), after=100, mid_write=True)
    last = hub.recent_lines(pid, timeout_s=WAIT_S).splitlines()
    assert [line.rpartition(" ")[2] for line in last] == [str(i) for i in range(92, 100)]


def test_forking_while_threads_flood_a_full_ring_harms_nobody(box):
    source = """
        sys.setswitchinterval(1e-4)  # Or the forking thread spends most of its time waiting for the GIL.
        stop, sent = threading.Event(), {}
        def flood(name):
            i = 0
            while not stop.is_set():
                log.info("%s %d", name, i)
                i += 1
            sent[name] = i

        with pb.LogHub([pb.FileSink("run.log")], ring_bytes=4096) as hub:
            threads = [threading.Thread(target=flood, args=[name]) for name in "abc"]
            for thread in threads:
                thread.start()
            for i in range(500):
                if os.fork() == 0:
                    log.info("child%d 0", i)
                    if i % 10 == 0:
                        sys.exit()  # Through the hub's `with`, and the exit handlers.
                    os._exit(0)
                if i % 20 == 19:
                    assert [os.wait()[1] for _ in range(20)] == [0] * 20
            stop.set()
            for thread in threads:
                thread.join()
        say(sent)
    """
    sent = box.ask(source, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert counts_in_order(messages(box / "run.log")) == sent | {f"child{i}": 1 for i in range(500)}


def assert_own_origin(found, function, count):
    """Each message is "<pid> <line> <serial>", as the writer saw them."""
    assert len({record["message"] for record in found}) == len(found) == count
    for record in found:
        pid, line, _ = record["message"].split()
        assert (record["pid"], record["line"], record["function"]) == (int(pid), int(line), function)
        assert record["file"].endswith("/origin.py")


ORIGIN = """
    def log_origin(serial):
        log.info("%d %d %s", os.getpid(), sys._getframe().f_lineno, serial)
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_children_find_each_hub_of_their_parent(box, method):
    box.write(ORIGIN, "origin.py")
    box.run(
        """
        import multiprocessing, origin
        def work():
            for i in range(100):
                origin.log_origin(i)

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            for path in None, "first.jsonl", "second.jsonl":  # The fork server is older than both hubs.
                hub = pb.LogHub([pb.JsonSink(path)]).start() if path else None
                children = [context.Process(target=work, name=f"w{i}") for i in range(2)]
                for child in children:
                    child.start()
                work()
                for child in children:
                    child.join()
                if hub:
                    hub.close()
        """,
        method,
    )
    for name in "first.jsonl", "second.jsonl":
        found = records(box / name)
        assert_own_origin(found, "log_origin", 300)
        assert collections.Counter(record["worker"] for record in found) == {"main": 100, "w0": 100, "w1": 100}


def test_a_spawned_child_that_logs_while_it_is_imported_has_its_name(box):
    box.run("""
        import multiprocessing
        if __name__ == "__main__":
            with pb.LogHub([pb.JsonSink("log.jsonl")]):
                (child := multiprocessing.get_context("spawn").Process(target=int, name="loader")).start()
                child.join()
        else:
            log.info("imported")
    """)
    assert [record["worker"] for record in records(box / "log.jsonl")] == ["loader"]


def test_subprocesses_of_subprocesses_find_the_hub(box):
    box.write(ORIGIN, "origin.py")
    with pb.LogHub([pb.JsonSink(box / "run.jsonl")]):
        box.run("""
            import origin, subprocess
            origin.log_origin("child")
            subprocess.run([sys.executable, "-c", "import origin; origin.log_origin('grandchild')"], check=True)
        """)
    found = records(box / "run.jsonl")
    assert_own_origin(found, "log_origin", 2)
    assert [record["worker"] for record in found] == [f"pid-{record['pid']}" for record in found]


def test_dataloader_workers_log_each_sample_once(box):
    box.write(ORIGIN, "origin.py")
    box.run(
        """
        import origin, torch
        class Samples(torch.utils.data.Dataset):
            def __len__(self):
                return 64
            def __getitem__(self, index):
                origin.log_origin(index)
                return index

        with pb.LogHub([pb.JsonSink("run.jsonl")]):
            for epoch in range(2):
                list(torch.utils.data.DataLoader(Samples(), batch_size=4, num_workers=2))
    """,
        preloaded="torch",
    )
    found = records(box / "run.jsonl")
    assert_own_origin(found, "log_origin", 128)
    assert len({record["pid"] for record in found}) == 4


def test_gunicorn_workers_log_to_a_hub_in_their_master(box):
    box.write(ORIGIN, "origin.py")
    application = """
        import origin
        def app(environ, start_response):
            origin.log_origin(environ["PATH_INFO"])
            start_response("200 OK", [("Content-Length", "0")])
            return []
    """
    settings = """
        hub = pb.LogHub([pb.JsonSink("run.jsonl")])
        workers, max_requests, control_socket_disable = 2, 8, True
        def on_starting(server):
            hub.start()
        def on_exit(server):
            hub.close()
    """
    box.write(application, "web.py")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = "--config", box.write(settings, "settings.py"), "--bind", f"fd://{listener.fileno()}"
        server = box.command(sys.executable, "-m", "gunicorn", *options, "web:app", pass_fds=[listener.fileno()])
        for serial in range(40):
            client = http.client.HTTPConnection(*listener.getsockname(), timeout=WAIT_S)
            client.request("GET", f"/{serial}")
            assert client.getresponse().status == 200
            client.close()
    server.terminate()
    server.finish()
    found = records(box / "run.jsonl")
    assert_own_origin(found, "log_origin", 40)
    assert len({record["pid"] for record in found}) >= 5


def test_two_thousand_short_lived_writers_share_a_few_rings(box):
    box.write(ORIGIN, "origin.py")
    rings = box.ask(
        """
        import origin
        with pb.LogHub([pb.JsonSink("run.jsonl")]) as hub:
            for wave in range(500):
                for serial in range(4 * wave, 4 * wave + 4):
                    if os.fork() == 0:
                        origin.log_origin(serial)
                        os._exit(0)
                for _ in range(4):
                    assert os.wait()[1] == 0
                if wave % 4 == 0:
                    hub.flush()  # A ring is free only once it is read, however slow the machine.
            say(sum(name.startswith(f"{hub.name}.") for name in os.listdir("/dev/shm")))
        """,
        env={"PYTHONWARNINGS": "ignore::DeprecationWarning"},
    )
    assert_own_origin(records(box / "run.jsonl"), "log_origin", 2000)
    assert rings <= 17


def test_an_effect_is_never_written_before_its_cause(box):
    box.run("""
        ping, pong = os.pipe(), os.pipe()
        with pb.LogHub([pb.FileSink("run.log")]):
            if (child := os.fork()) == 0:
                for i in range(1, 20_000, 2):
                    os.read(ping[0], 1)
                    log.info("turn %d", i)
                    os.write(pong[1], b".")
                os._exit(0)
            for i in range(0, 20_000, 2):
                log.info("turn %d", i)
                os.write(ping[1], b".")
                os.read(pong[0], 1)
            os.waitpid(child, 0)
    """)
    assert counts_in_order(messages(box / "run.log")) == {"turn": 20_000}


def test_a_daemon_that_closes_every_descriptor_keeps_logging(box, logged):
    box.run("""
        log.info("a 0")
        os.closerange(3, 256)
        time.sleep(0.3)  # Past the next check that the hub is alive.
        log.info("a 1")
    """)
    assert [record.message for record in logged()] == ["a 0", "a 1"]


def test_each_record_reaches_the_hub_or_logging_while_the_hub_closes(box):
    source = """
        class Leave(logging.Handler):
            def emit(self, record):
                say(record.args[0])
                os._exit(0)
        logging.basicConfig(handlers=[Leave()], level="INFO")
        log.info("a %d", 0)
        say("logging")
        for i in range(1, 10**9):
            log.info("a %d", i)
    """
    with pb.LogHub([pb.FileSink(box / "run.log")], ring_bytes=4096) as hub:
        writer = box.start(source)
        writer.hear()
    assert counts_in_order(messages(box / "run.log")) == {"a": writer.hear()}
    assert box.segments(hub.name) == []


def test_an_unrelated_process_attaches_by_name(box, sink):
    source = """
        log.info("before")
        pb.attach(sys.argv[1], worker="loader")
        log.info("after")
    """
    with pb.LogHub([sink], export=False) as hub:
        box.run(source, hub.name)
    assert [(record.worker, record.message) for record in sink.records] == [("loader", "after")]


def test_attaching_to_no_hub_is_an_error(hub):
    with pytest.raises(pb.HubError, match="is not the name of"):
        pb.attach("../../etc/passwd")
    hub.close()
    with pytest.raises(pb.HubError, match="does not exist"):
        pb.attach(hub.name)


def test_another_user_has_no_access(box, hub, logged):
    source = """
        if os.geteuid() == 0:
            os.setuid(65534)
        else:  # Only root can become someone else. The file modes are what the kernel would go by.
            os.geteuid = lambda other=os.geteuid() + 1: other
        try:
            pb.attach(os.environ["PBBACKEND_HUB"])
        except pb.HubError as error:
            say(str(error))
        log.warning("from a stranger")
    """
    done = box.run(source)
    assert "belongs to another user" in done.stdout
    assert "falls back on `logging`" in done.stderr
    assert done.stderr.endswith("from a stranger\n")
    assert logged() == []
    assert {(box.shm / name).stat().st_mode & 0o777 for name in box.segments(hub.name)} == {0o600}
