"""A fork server that is a fork of the program, as `pbbackend run` has it."""

import os
import signal

from support.pools import descendants

WORKER = """
import gc, os, signal, sys
import library

class Worker:
    def describe(self):
        fds = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        os.write(1, b"to the descriptor\\n")
        sys.__stderr__.buffer.write(b"to the buffer\\n")
        return os.getppid(), library.IMPORTED_BY, {
            "library": [library.VERSION, library.THREADS],
            "variables": [os.environ.get(name) for name in ("OMP_NUM_THREADS", "CHOSEN")],
            "argv": sys.argv,
            "main": sys.modules["__main__"].__file__,
            "name": open("/proc/self/comm").read(),
            "input": sys.stdin.read(),
            "descriptors": [len(fds), [path for path in fds if path.endswith("inherited")]],
            "is_in_the_servers_session": os.getsid(0) == os.getppid(),
            "handlers": [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)],
            "collects": gc.isenabled(),
        }
"""
LIBRARY = "import os\nVERSION, IMPORTED_BY, THREADS = {}, os.getpid(), os.environ['OMP_NUM_THREADS']\n"
SET_UP = """
    import gc, os, signal, threading
    from pbbackend.pool.early_fork import forking_early
    from pbbackend.testing import Collector
    options = {"preload": ["library"], "env": {"CHOSEN": "yes"}}
    def make_pool(hub):
        return pb.StubPool("worker:Worker", stubs=1, hub=hub, **options)
"""


def write_modules(box):
    (box / "worker.py").write_text(WORKER)
    (box / "library.py").write_text(LIBRARY.format(1))


def test_its_stubs_are_like_those_of_the_new_process_that_replaces_it(box):
    write_modules(box)
    source = """
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, print)
    before, sink = dict(os.environ), Collector()
    with forking_early(**options), pb.LogHub([sink], export=False) as hub, make_pool(hub) as pool:
        say([os.environ == before, gc.isenabled()])
        say(pool.call("describe"))
        input()
        while not pool.health().stubs[0].restarts:
            time.sleep(0.01)
        say(pool.call("describe"))
    say([record.message for record in sink.records])
    """
    with (box / "inherited").open("w") as file:
        program = box.start(SET_UP + source, pass_fds=[file.fileno()], env={"OMP_NUM_THREADS": "3"})
    assert program.hear() == [True, True]
    server, imported_by, forked = program.hear()
    assert imported_by == program.pid
    assert (forked["library"], forked["variables"]) == ([1, "1"], ["1", "yes"])

    (box / "library.py").write_text(LIBRARY.format(22))
    os.kill(server, signal.SIGKILL)
    program.tell()
    server, imported_by, started = program.hear()
    assert imported_by == server
    assert forked == started
    messages = program.hear()
    assert [messages.count("to the descriptor"), messages.count("to the buffer")] == [2, 2]
    assert any("fork server, which was killed by SIGKILL" in message for message in messages)
    assert program.finish().stderr == ""


def test_a_pool_starts_its_own_if_the_fork_has_died_or_would_lose_a_thread(box):
    write_modules(box)
    source = """
    from pbbackend._util.kernel import children
    def has_new_server():
        with pb.LogHub([]) as hub, make_pool(hub) as pool:
            server, imported_by, _ = pool.call("describe")
        return server == imported_by

    with forking_early(**options):
        assert children()
    left_unused = children()
    with forking_early(**options):
        os.kill(*children(), signal.SIGKILL)
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        after_death = has_new_server()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    with forking_early(**options):
        say([left_unused, after_death, children()])
    """
    assert box.ask(SET_UP + source) == [[], True, []]


def test_it_dies_with_the_program_whether_or_not_a_pool_has_taken_it(box, rig):
    write_modules(box)
    source = """
    with forking_early(["library"], {}), forking_early(**options), pb.LogHub([]) as hub, make_pool(hub):
        say("ready")
        input()
    """
    box.isolate()
    program = box.start(SET_UP + source)
    program.hear()
    pids = descendants(program.pid)
    assert len(pids) == 3
    watched = rig.watch(pids)
    program.kill()
    assert watched.end_within()
    box.recover()
