"""Writers whose hub has ended, is out of reach for a while, or belongs to the user that they were."""

import os
import re

import pytest

import pbbackend as pb
from support.logs import counts_in_order, messages

NOTICE = "pbbackend: process"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")

INTO_LOGGING = """
    class IntoLogging:
        def write(self, text):
            if text.strip():
                TARGET(text.strip())
        def flush(self):
            pass
    sys.stderr = IntoLogging()
"""


def shown(stderr):
    """The level and the rest of each record on standard error. Fails unless one notice comes first."""
    notice, *lines = stderr.splitlines()
    assert notice.startswith(NOTICE)
    return [re.fullmatch(r"\d{4}-\S+Z (\w+) \S+ \w+\.py:\d+ (.*)", line).groups() for line in lines]


@pytest.mark.parametrize("is_killed", [False, True], ids=["closed", "killed"])
def test_records_after_the_hubs_end_reach_stderr_at_its_levels(isolated, is_killed):
    owner, env = isolated.start_hub('[pb.FileSink("run.log")], levels={"chatty": "DEBUG", "quiet": "ERROR"}')
    source = """
        logging.basicConfig(handlers=[pb.Handler()], level="DEBUG")
        log.info("begun")
        say("logged")
        input()
        while pb.log.routing.has_hub():
            log.info("begun")
        log.debug("below the default")
        pb.get_logger("quiet").warning("below its own level")
        logging.getLogger("quiet").warning("below its own level")
        pb.get_logger("chatty").bind(step=1).debug("ours")
        logging.getLogger("library").info("theirs %d", 2)
        say(log.getEffectiveLevel())
    """
    writer = isolated.start(source, env=env)
    writer.hear()
    owner.kill() if is_killed else owner.tell()
    owner.finish(None)
    writer.tell()
    done = writer.finish()
    isolated.recover()
    assert shown(done.stderr) == [("INFO", "begun"), ("DEBUG", "[step=1] ours"), ("INFO", "theirs 2")]
    assert done.stdout == "20\n"


def test_in_an_outage_logging_gets_what_it_takes_and_stderr_the_rest(box, hub):
    hub.close()
    source = """
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        log.info("below the root's level")
        log.warning("taken")
    """
    done = box.run(source, env={"PBBACKEND_HUB": hub.name})
    assert (shown(done.stderr), done.stdout) == ([("INFO", "below the root's level")], "taken\n")
    assert f"{hub.name} does not exist" in done.stderr


def test_a_forked_child_that_first_logs_after_the_close_knows_the_last_levels(box):
    done = box.run("""
        closed, tell = os.pipe()
        with pb.LogHub([pb.FileSink("run.log")]) as hub:
            if os.fork() == 0:
                os.read(closed, 1)
                log.debug("child")
                os._exit(0)
            hub.set_level("DEBUG")
        log.info("the owner is back with logging")
        os.write(tell, b".")
    """)
    assert shown(done.stderr) == [("DEBUG", "child")]


def test_an_exit_handler_that_runs_after_the_hubs_own_is_shown(box):
    done = box.run("""
        import atexit
        atexit.register(lambda: log.info("last words"))
        pb.LogHub([pb.FileSink("run.log")]).start()
    """)
    assert shown(done.stderr) == [("INFO", "last words")]


UNTIL_REJOINED = """
        log.info("a 0")
        END
        count = 1
        while not pb.log.routing.has_hub():
            log.info("a %d", count)
            count += 1
            time.sleep(0.005)
        log.info("a %d", count)
        say(count + 1)
"""
SHORTAGES = {
    "descriptors": (
        "import resource; limits = resource.getrlimit(resource.RLIMIT_NOFILE); "
        "resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))",
        "resource.setrlimit(resource.RLIMIT_NOFILE, limits)",
    ),
    "shared memory": (
        "room = os.statvfs('/dev/shm'); "
        "os.posix_fallocate(os.open('/dev/shm/hog', os.O_RDWR | os.O_CREAT), 0, room.f_bavail * room.f_frsize - 8192)",
        "os.truncate('/dev/shm/hog', 0)",
    ),
    "the hub's name": (
        "name = '/dev/shm/' + os.environ['PBBACKEND_HUB']; os.rename(name, '/dev/shm/aside')",
        "os.rename('/dev/shm/aside', name)",
    ),
}


@pytest.mark.parametrize("what", SHORTAGES)
def test_a_writer_rejoins_after_a_shortage_and_no_record_is_lost(box, what):
    box.isolate(shm_bytes=4 << 20)
    owner, env = box.start_hub('[pb.FileSink("run.log")]')
    begin, end = SHORTAGES[what]
    if what == "the hub's name":
        owner.freeze()  # Or it would make the name again.
    done = box.run(f"\n        {begin}" + UNTIL_REJOINED.replace("END", end), env=env)
    owner.thaw()
    owner.tell()
    owner.finish()
    missed, logged = [text for _, text in shown(done.stderr)], messages(box / "run.log")
    assert missed
    assert logged
    assert counts_in_order(missed + logged) == {"a": int(done.stdout)}


def test_a_hub_that_is_gone_is_searched_for_by_the_clock_and_not_for_each_record(box, hub):
    hub.close()
    source = """
        import pbbackend.log._route as route
        real, searches, began_at = route.open_connection, [], time.monotonic()
        route.open_connection = lambda name: searches.append(name) or real(name)
        for _ in range(20_000):
            log.debug("below the level")
        say([len(searches), (time.monotonic() - began_at) / route.RETRY_S])
    """
    searches, periods = box.ask(source, env={"PBBACKEND_HUB": hub.name})
    assert 1 <= searches <= 1 + periods


def test_a_pool_replaces_its_stubs_after_another_processs_hub_has_closed(box):
    box.write("class Model:\n def speak(self): log.info('spoken')\n def end(self): os._exit(3)", "model.py")
    source = """
        with pb.StubPool("model.py:Model", stubs=1) as pool:
            say("started")
            input()
            try:
                pool.call("end")
            except pb.StubDied:
                pool.call("speak")
    """
    with pb.LogHub([]):
        host = box.start(source)
        host.hear()
    host.tell()
    stderr = host.finish().stderr
    assert (stderr.count("exited with status 3"), stderr.count("spoken")) == (1, 1)


def test_stubs_records_are_shown_where_the_only_handler_is_ours_and_there_is_no_hub(box):
    box.write("class Model:\n def speak(self): log.info('spoken')", "model.py")
    done = box.run("""
        logging.basicConfig(handlers=[pb.Handler()], level="INFO")
        with pb.StubPool("model.py:Model", stubs=1) as pool:
            pool.call("speak")
    """)
    assert re.fullmatch(r"\S+ INFO stub-0 model.py:\d+ spoken\n", done.stderr)


@needs_root
def test_a_forked_child_that_changes_its_user_logs_to_the_hub_and_leaves_nothing(box):
    name = box.ask("""
        with pb.LogHub([pb.FileSink("run.log")], ring_bytes=4096) as hub:
            for user in 0, 65534, 65534, 65533, 0:  # Each finds rings that it may not open.
                if os.fork() == 0:
                    os.setuid(user)
                    log.info("user %d", user)
                    log.info("x" * 5000)
                    os._exit(0)
                os.wait()
                assert hub.flush()
            say(hub.name)
    """)
    expected = [text for user in (0, 65534, 65534, 65533, 0) for text in (f"user {user}", "x" * 5000)]
    assert messages(box / "run.log") == expected
    assert box.segments(name) == []


@needs_root
def test_a_child_that_has_changed_its_user_gives_its_stubs_a_hub_that_they_can_join(box):
    box.run("""
        from pbbackend.log.routing import start_private_hub
        with pb.LogHub([pb.FileSink("run.log")]) as hub:
            if os.fork() == 0:
                os.setuid(65534)
                private = start_private_hub()
                private.get_logger("app").info("passed on: %s", private.name != hub.name)
                private.close()
                os._exit(0)
            os.wait()
    """)
    assert messages(box / "run.log") == ["passed on: True"]


def test_a_writer_that_closes_every_descriptor_keeps_its_ring_to_itself(box, hub, logged):
    source = """
        log.info("a 0")
        os.closerange(3, 256)
        say("closed")
        input()
        log.info("a 1")
    """
    daemon = box.start(source)
    daemon.hear()
    assert hub.flush()
    box.run("log.info('b 0')")
    assert box.segments(f"{hub.name}.") == [f"{hub.name}.{slot}" for slot in range(3)]
    daemon.tell()
    assert daemon.finish().stderr == ""
    assert [record.message for record in logged()] == ["a 0", "b 0", "a 1"]


@pytest.mark.parametrize("has_outage", [False, True], ids=["no hub", "an outage"])
@pytest.mark.parametrize("target", ["logging.getLogger('stream').debug", "logging.error", "log.error"])
def test_nothing_recurses_or_is_lost_through_a_stderr_that_logs(box, hub, target, has_outage):
    hub.close()
    source = """
    logging.getLogger().addHandler(pb.Handler())
    logging.warning("theirs")
    log.warning("ours")
    """
    done = box.run(INTO_LOGGING.replace("TARGET", target) + source, env={"PBBACKEND_HUB": hub.name * has_outage})
    assert [line.split()[-1] for line in done.stderr.splitlines()][has_outage:] == ["theirs", "ours"]


def test_a_stderr_that_calls_a_logger_does_not_recurse_with_no_hub_and_no_handler(box):
    done = box.run(INTO_LOGGING.replace("TARGET", "log.error") + "    log.warning('ours')")
    assert [line.split()[-1] for line in done.stderr.splitlines()] == ["ours"]


def test_a_formatter_that_prints_and_a_record_that_fails_do_not_recurse(box, logged):
    source = """
    class Noisy(logging.Formatter):
        def format(self, record):
            print("formatting", file=sys.stderr)
            return super().format(record)
    logging.getLogger().addHandler(handler := pb.Handler())
    handler.setFormatter(Noisy())
    logging.warning("whole")
    handler.handle(logging.makeLogRecord({"levelno": "high"}))
    """
    done = box.run(INTO_LOGGING.replace("TARGET", "logging.error") + source)
    assert [record.message for record in logged()] == ["formatting", "formatting", "whole"]
    assert done.stderr.count("is lost: Traceback") == 1


def test_a_hub_that_closes_at_exit_waits_for_multiprocessings_children(box):
    name = box.ask("""
        import atexit, multiprocessing
        context = multiprocessing.get_context("fork")
        manager, exiting = context.Manager(), context.Event()  # A manager's process ends only when it is told to.
        atexit.register(exiting.set)  # It runs after the hub's exit handler, and before multiprocessing's.
        say(pb.LogHub([pb.FileSink("run.log")]).start().name)
        context.Process(target=lambda: (exiting.wait(), log.info("late"))).start()
    """)
    assert (messages(box / "run.log"), box.segments(name)) == (["late"], [])


@pytest.mark.parametrize("own_files", [0, 16])
def test_a_hubs_process_that_closes_every_descriptor_keeps_its_log_and_its_own_files(box, own_files):
    source = """
        with pb.LogHub([pb.FileSink("run.log"), pb.FileSink("other.log"), pb.FileSink("/dev/stdout")]) as hub:
            log.info("a 0")
            hub.flush()
            os.closerange(3, 256)
            files = [os.open(f"{number}.own", os.O_RDWR | os.O_CREAT) for number in range(int(sys.argv[1]))]
            log.info("a 1")
            assert hub.flush()
            if os.fork() == 0:
                log.info("a 2")
                os._exit(0)
            os.wait()
        for fd in files:
            os.write(fd, b"mine")
    """
    done = box.run(source, own_files)
    assert (done.stderr, done.stdout.count(" a ")) == ("", 3)
    assert [path.read_bytes() for path in box.folder.glob("*.own")] == [b"mine"] * own_files
    for name in "run.log", "other.log":
        assert counts_in_order(text for text in messages(box / name) if "opened anew" not in text) == {"a": 3}
