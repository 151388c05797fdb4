"""Pools of the test worker, and ways to watch their processes."""

import contextlib
import os
import select
import signal
import threading
import time
from pathlib import Path

import pbbackend as pb
from pbbackend.testing import Collector
from support.logs import WAIT_S, until

WORKER_FILE = Path(__file__).with_name("pool_workers.py")
WORKER = f"{WORKER_FILE}:Worker"
STREAM_WORKER = f"{WORKER_FILE.with_name('stream_workers.py')}:Worker"


def line_of(marker: str) -> int:
    """The line of the worker's file that ends with this comment."""
    lines = WORKER_FILE.read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if line.endswith(f"  # {marker}"))
    return number


def _status(pid: int) -> list[bytes]:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def state_of(pid: int) -> str:
    return _status(pid)[0].decode()


def parent_of(pid: int) -> int:
    return int(_status(pid)[1])


def descendants(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for entry in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            children.setdefault(parent_of(int(entry)), []).append(int(entry))
    found = list(children.get(pid, []))
    for each in found:
        found += children.get(each, [])
    return found


def descriptors(pid: int | str = "self") -> int:
    """A hub lists /dev/shm once a second, which does not count."""
    paths = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            paths.append(os.readlink(link))
    return len(paths) - paths.count("/dev/shm")


def cpu_s(thread_name: str) -> float:
    """The processor time used by this process's threads of that name."""
    threads = [thread for thread in threading.enumerate() if thread.name == thread_name]
    assert threads
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


class Rig:
    """A hub, and a folder that the workers share with the test. Closing it ends its pools and watched processes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sink = Collector()
        self._undo = contextlib.ExitStack()
        self.hub = self._undo.enter_context(pb.LogHub([self._sink], export=False))

    def make(self, **options: object) -> pb.StubPool:
        defaults = {"stubs": 1, "hub": self.hub, "args": {"folder": self.folder}, "preload": []}
        pool = pb.StubPool(options.pop("worker", WORKER), **defaults | options)
        self._undo.callback(pool.close, timeout_s=0)
        return pool

    def start(self, **options: object) -> pb.StubPool:
        return self.make(**options).start()

    def logged(self) -> list[pb.Record]:
        assert self.hub.flush()
        return self._sink.records

    def messages(self) -> list[str]:
        return [record.message for record in self.logged()]

    def create(self, name: str, text: str = "") -> None:
        (self.folder / name).write_text(text)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def announced(self, name: str) -> int:
        """Waits for a worker to make this file, and returns its process's id."""
        until(lambda: self.has(name))
        return int((self.folder / name).read_text())

    def occupy(self, pool: pb.StubPool, name: str = "held"):
        """Keeps a stub busy until `release`. Returns the call's future."""
        future = pool.submit("hold", name)
        self.announced(name)
        return future

    def hang_next_stub(self, pool: pb.StubPool) -> int:
        """The stub that is sent the next call will never take it. Returns its process's id."""
        pid = pool.call("hang_on_signal")  # The stub that was used last is used next.
        until(lambda: state_of(pid) == "S")
        os.kill(pid, signal.SIGUSR1)
        return self.announced("hanging")

    def release(self, name: str = "held") -> None:
        self.create(f"{name}.go")

    def watch(self, pids: list[int]) -> "Watched":
        watched = Watched(pids)
        self._undo.callback(watched.close)
        return watched

    def close(self) -> None:
        self._undo.close()


class Watched:
    """Processes, held by descriptor so that no other can be mistaken for them."""

    def __init__(self, pids: list[int]) -> None:
        self._fds = [os.pidfd_open(pid) for pid in pids]

    def end_within(self, seconds: float = WAIT_S) -> bool:
        deadline = time.monotonic() + seconds
        for fd in self._fds:
            ended = select.poll()
            ended.register(fd, select.POLLIN)
            if not ended.poll(max(deadline - time.monotonic(), 0) * 1000):
                return False
        return True

    def close(self) -> None:
        for fd in self._fds:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(fd, signal.SIGKILL)
            os.close(fd)


@contextlib.contextmanager
def taking_at_least(seconds: float):
    started = time.monotonic()
    yield
    assert time.monotonic() - started >= seconds
