"""The pool in a program of its own, which is signalled, killed, forked or oddly set up."""

import os
import signal
from functools import partial

import pytest

import pbbackend as pb
from pbbackend._util import machine
from support.logs import messages, until
from support.pools import WORKER, WORKER_FILE, descendants, state_of


def pool_of(stubs=1, options=""):
    return f'pb.StubPool("{WORKER}", stubs={stubs}, args={{"folder": "."}}, {options})'


STUCK_IMPORT = f"""
import ctypes, runpy
runpy.run_path({str(WORKER_FILE)!r})["announce"](".", "importing")
ctypes.PyDLL(None).sleep(600)
"""


@pytest.mark.parametrize(
    ("marker_file", "work"),
    [
        ("importing", pool_of(options='preload=["stuck"]') + ".start()"),
        ("importing", 'pb.StubPool("stuck.py:Worker", stubs=2).start()'),
        ("held", f'pool = {pool_of(2)}.start(); pool.call("start_children"); pool.call("hold_deaf")'),
        ("flooding", f'{pool_of()}.start().call("flood")'),
    ],
    ids=["preload", "import", "call that holds the GIL", "full ring"],
)
def test_every_descendant_ends_with_a_killed_parent(rig, box, marker_file, work):
    box.isolate()
    rig.create("stuck.py", STUCK_IMPORT)
    host = box.start(f"say(pb.LogHub([], ring_bytes=4096).start().name)\n{work}")
    hub = host.hear()
    pid = rig.announced(marker_file)
    if marker_file == "flooding":
        host.freeze()
        until(lambda: state_of(pid) == "S")
    pids = descendants(host.pid)
    processes = rig.watch(pids)
    host.kill()
    assert pid in pids
    assert processes.end_within()
    for name in box.segments(hub):
        (box.shm / name).unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("number", "handler", "status"),
    [
        (signal.SIGINT, "signal.default_int_handler", -signal.SIGINT),
        (signal.SIGTERM, "lambda *_: sys.exit(143)", 143),
        (signal.SIGTERM, "lambda *_: (pool.close(timeout_s=0.5), sys.exit(143))", 143),
    ],
    ids=["Ctrl-C", "handler that exits", "handler that closes"],
)
def test_signal_mid_call_ends_everything_and_the_log_is_whole(rig, box, number, handler, status):
    host = box.start(f"""
        signal.signal({number}, {handler})
        with pb.LogHub([pb.FileSink("run.log")]), {pool_of(3)} as pool:
            pool.submit("hold_deaf", "first")
            pool.call("hold_deaf", "second")
    """)
    rig.announced("first")
    rig.announced("second")
    processes = rig.watch(descendants(host.pid))
    os.killpg(host.pid, number)
    host.finish(status)
    assert processes.end_within(0)
    logged = messages(box / "run.log")
    assert logged.count("deaf") == 2
    assert sum("was killed because" in message for message in logged) == 2
    assert len(list(box.folder.glob("finalized.*"))) == 1


def test_ctrl_c_while_closing_waits_for_no_call_and_no_callback(rig, box):
    host = box.start(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def say_once_closing():
            while pool.health().is_open:
                time.sleep(0.001)
            say(None)

        with pb.LogHub([pb.FileSink("run.log")]), {pool_of()} as pool:
            pool.submit("hold_deaf").add_done_callback(lambda _: threading.Event().wait())
            input()
            threading.Thread(target=say_once_closing).start()
            pool.close(timeout_s=None)
    """)
    rig.announced("held")
    processes = rig.watch(descendants(host.pid))
    host.tell()
    host.hear()
    host.send_signal(signal.SIGINT)
    host.finish(-signal.SIGINT)
    assert processes.end_within(0)
    assert messages(box / "run.log")[-1].endswith("was killed because the pool closed")


def test_handler_that_closes_does_not_wait_for_the_call_that_it_interrupted(rig, box):
    host = box.start(f"""
        signal.signal(signal.SIGTERM, lambda *_: pool.close(timeout_s=None))
        with pb.LogHub([]), {pool_of()} as pool:
            try:
                pool.call("hold")
            except pb.StubDied as error:
                say(str(error))
    """)
    rig.announced("held")
    host.terminate()
    assert "the pool closed" in host.finish().stdout


def test_pool_goes_on_after_an_interrupted_call(rig, box):
    host = box.start(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pb.LogHub([]), {pool_of()} as pool:
            try:
                pool.call("hold")
            except KeyboardInterrupt:
                say(pool.call("echo", "its own answer"))
    """)
    rig.announced("held")
    os.killpg(host.pid, signal.SIGINT)
    assert host.hear() == "its own answer"
    host.finish()


def test_host_that_forgets_to_close_still_exits(rig, box):
    host = box.start(f"""
        pool = {pool_of(2)}.start()
        pool.submit("hold_deaf")
        input()
    """)
    rig.announced("held")
    processes = rig.watch(descendants(host.pid))
    host.tell()
    host.finish()
    assert processes.end_within(0)
    assert len(list(box.folder.glob("finalized.*"))) == 1


def test_starting_and_stopping_twice_leaves_the_host_as_it_was(box):
    before, *after = box.ask(f"""
        import asyncio, multiprocessing, warnings

        class Keep(logging.Handler):
            seen = []
            def emit(self, record):
                self.seen.append(record.getMessage())

        def state():
            return repr([
                logging.root.handlers, logging.root.level, logging.getLoggerClass(), warnings.showwarning,
                [signal.getsignal(number) for number in signal.valid_signals()], signal.pthread_sigmask(0, []),
                multiprocessing.get_start_method(allow_none=True), sys.stdout, sys.stderr, sys.path, sys.excepthook,
                sorted(os.environ.items()), os.listdir("/proc/self/fd"), threading.enumerate(),
                {{"numpy", "torch"}} & sys.modules.keys(),
            ])

        logging.basicConfig(level="INFO", handlers=[Keep()])
        states = [state()]
        for round in 1, 2:
            with {pool_of(2)} as pool:
                pool.submit("later", None, timeout_s=60).add_done_callback(id)
                asyncio.run(pool.acall("echo"))
            states.append(state())
            assert Keep.seen == ["later"] * round
            try:
                raise AssertionError(os.waitpid(-1, os.WNOHANG))
            except ChildProcessError:
                pass
        say(states)
    """)
    assert after == [before, before]


def test_forked_child_is_refused_and_cannot_close_its_parents_pool(box):
    assert box.run(f"""
        with pb.LogHub([]), {pool_of()} as pool:
            pid = pool.call("pid")
            if os.fork() == 0:
                try:
                    pool.call("echo")
                except pb.PoolClosed as error:
                    say(["start a pool after forking" in str(error), bool(pool.health())])
                sys.exit()
            os.wait()
            say(pool.call("pid") == pid)
    """).stdout.splitlines() == ["[true, false]", "true"]


def test_host_that_ignores_its_children_still_learns_how_a_stub_died(box):
    assert "SIGSEGV" in box.ask(f"""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with pb.LogHub([]), {pool_of()} as pool:
            say(str(pool.submit("end", "SIGSEGV").exception()))
    """)


def test_host_with_its_standard_streams_closed_works(box):
    box.run(f"""
        hub = pb.LogHub([pb.FileSink("run.log")]).start()
        os.closerange(0, 3)
        with {pool_of(2)} as pool:
            pool.call("speak_from_c")
    """)
    assert len(messages(box / "run.log")) == 2


def test_host_short_of_descriptors_gets_an_error_and_keeps_none(box):
    outcomes = box.ask(f"""
        import resource
        hub = pb.LogHub([]).start()
        hub.get_logger("pool").info("so that the ring for notices is open")
        assert hub.flush()  # The hub opens that ring on its own thread.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        def descriptors():  # The hub lists /dev/shm once a second.
            links = ["/proc/self/fd/" + fd for fd in os.listdir("/proc/self/fd")]
            return [link for link in links if os.path.realpath(link) != "/dev/shm" and os.path.lexists(link)]
        before, outcomes = descriptors(), set()
        for spare in 2, 4, 8, 10, 40:
            resource.setrlimit(resource.RLIMIT_NOFILE, (len(before) + 1 + spare, most))
            try:
                with {pool_of()} as pool:
                    outcomes.add(pool.call("echo", "answered"))
            except (pb.StubDied, OSError) as error:
                outcomes.add("refused" if "open files" in str(error) else str(error))
            assert descriptors() == before
        say(sorted(outcomes))
    """)
    assert outcomes == ["answered", "refused"]


def test_stub_imports_its_parents_pbbackend_and_not_another_on_the_path(rig, monkeypatch):
    for name in "pbbackend", "stub":
        (rig.folder / name).mkdir()
        rig.create(f"{name}/__init__.py", "raise SystemExit('the wrong one was imported')")
    monkeypatch.chdir(rig.folder)
    monkeypatch.syspath_prepend("")
    assert rig.start(env={"PYTHONPATH": str(rig.folder)}).call("evaluate", "pb.__file__") == pb.__file__


@pytest.mark.parametrize(
    ("membership", "files", "stubs"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "900", "cpu,cpuacct/cpu.cfs_period_us": "1000"}, 1),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 4096),
    ],
    ids=["an ancestor's", "version 1", "rounded up", "no quota"],
)
def test_default_number_of_stubs_follows_the_cpu_quota(tmp_path, monkeypatch, membership, files, stubs):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "ControlGroups", partial(machine.ControlGroups, tmp_path / "membership", tmp_path))
    assert len(pb.StubPool(WORKER).health().stubs) == min(stubs, len(os.sched_getaffinity(0)))


@pytest.mark.parametrize("options", ["", "thread=False, queue=False"])
def test_host_that_gevent_has_patched_is_refused_by_name(box, options):
    assert "gevent" in box.ask(f"""
        import gevent.monkey
        gevent.monkey.patch_all({options})
        try:
            {pool_of()}.start()
        except pb.Error as error:
            say(str(error))
    """)
