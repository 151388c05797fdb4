"""How soon a pool reacts to a death, a deadline and being closed, and what it costs when idle."""

import contextlib
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import pbbackend as pb
from common import process_tree
from reactionbench.timing import fork, have_ended, require, seconds_of, seconds_to_raise, seconds_until

_WORKER = f"{Path(__file__).absolute().with_name('worker.py')}:Worker"
_IDLE_S = 5


@contextlib.contextmanager
def _pool(stubs: int = 1, **options: Any) -> Iterator[pb.StubPool]:
    with (
        pb.LogHub([pb.FileSink("run.log")]) as hub,
        pb.StubPool(_WORKER, stubs=stubs, hub=hub, preload=[], **options) as pool,
    ):
        try:
            yield pool
        finally:
            pool.close(timeout_s=0)


def _wait_for_hanging(stubs: int) -> None:
    seconds_until(lambda: len(list(Path().glob("hanging-*"))) == stubs)


def _hang_every_stub(pool: pb.StubPool) -> None:
    for _ in (stubs := pool.health().stubs):
        pool.submit("hang")
    _wait_for_hanging(len(stubs))


def dead_stub() -> float:
    """The slowest of three ways to die."""
    taken_s = []
    with _pool() as pool:
        for how in "SIGKILL", "SIGSEGV", "exit":
            pool.call("pid")
            taken_s.append(seconds_to_raise(pb.StubDied, partial(pool.call, "die", how), saying=how))
    return max(taken_s)


def child_of_killed_stub() -> float:
    with _pool() as pool:
        child = psutil.Process(pool.call("start_child"))
        psutil.Process(pool.call("pid")).kill()
        return seconds_until(lambda: have_ended([child]))


def signalled_host(number: signal.Signals) -> float:
    """Until the host and all its descendants have ended, two hanging stubs and a stub's child among them."""

    def serve() -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with (
            contextlib.suppress(KeyboardInterrupt),
            pb.LogHub([pb.FileSink("run.log")]) as hub,
            pb.StubPool(_WORKER, stubs=3, hub=hub, preload=[]) as pool,
        ):
            pool.call("start_child")
            pool.submit("hang")
            pool.call("hang")

    host = fork(serve)
    _wait_for_hanging(2)
    processes = [host, *process_tree.descendants(host.pid)]
    host.send_signal(number)
    taken_s = seconds_until(lambda: have_ended(processes))
    pb.LogHub([pb.FileSink("run.log")]).start().close()  # Frees the shared memory of a killed hub with that file.
    return taken_s


def waiting_call(*, timeout_s: float) -> float:
    with _pool() as pool:
        _hang_every_stub(pool)
        return seconds_to_raise(pb.StubTimeout, partial(pool.call, "pid", timeout_s=timeout_s))


def waiting_future(*, timeout_s: float) -> float:
    with _pool() as pool:
        _hang_every_stub(pool)
        return seconds_to_raise(pb.StubTimeout, lambda: pool.submit("pid", timeout_s=timeout_s).result())


def running_call(method: str, *, timeout_s: float) -> float:
    with _pool() as pool:
        return seconds_to_raise(pb.StubTimeout, partial(pool.call, method, timeout_s=timeout_s))


def full_queue() -> float:
    with _pool(max_queue=1) as pool:
        _hang_every_stub(pool)
        pool.submit("pid")
        return seconds_to_raise(pb.PoolFull, partial(pool.call, "pid"))


def _close(pool: pb.StubPool, timeout_s: float) -> float:
    processes = process_tree.descendants()
    taken_s = seconds_of(partial(pool.close, timeout_s=timeout_s))
    require(have_ended(processes), "a process outlived close")
    return taken_s


def close_in_calls(*, timeout_s: float) -> float:
    with _pool(4) as pool:
        _hang_every_stub(pool)
        return _close(pool, timeout_s)


def close_in_finalize(*, timeout_s: float) -> float:
    with _pool(args={"hangs_in": "finalize"}) as pool:
        return _close(pool, timeout_s)


def close_in_initialize() -> float:
    with pb.LogHub([]) as hub, ThreadPoolExecutor(1) as thread:
        pool = pb.StubPool(_WORKER, stubs=1, hub=hub, preload=[], args={"hangs_in": "initialize"})
        thread.submit(pool.start)
        _wait_for_hanging(1)
        return _close(pool, 30)


def idle_percent() -> float:
    with _pool(8) as pool:
        pool.submit("pid", timeout_s=60).result()
        processes = [psutil.Process(), *process_tree.descendants()]

        def cpu_s() -> float:
            return sum(times.user + times.system for times in (each.cpu_times() for each in processes))

        before_s = cpu_s()
        time.sleep(_IDLE_S)
        return (cpu_s() - before_s) / _IDLE_S * 100
