"""Child processes for the IPC tests, and what they run. A spawned child cannot import a test module."""

import ctypes
import gc
import itertools
import multiprocessing
import os
import resource
import signal
import threading
from pathlib import Path

from pbbackend.ipc import Arena, IpcError, Lock, codec
from support.logs import WAIT_S, until


class Child:
    """Runs `function(pipe, *args)`, and sends what it returns."""

    def __init__(self, method, function, *args):
        context = multiprocessing.get_context(method)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=(function, theirs, *args))
        self._process.start()
        theirs.close()

    def send(self, value=None):
        self._pipe.send(value)

    def has_spoken(self, timeout_s):
        return self._pipe.poll(timeout_s)

    def receive(self):
        assert self.has_spoken(WAIT_S)
        return self._pipe.recv()

    def result(self):
        value = self.receive()
        self._process.join(WAIT_S)
        assert self._process.exitcode == 0
        return value

    def wait_until_asleep(self):
        status = Path(f"/proc/{self._process.pid}/stat")
        until(lambda: status.read_text().rpartition(") ")[2].startswith("S"))

    def signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()

    def close(self):
        self.kill()
        self._pipe.close()


def _run(function, pipe, *args):
    pipe.send(function(pipe, *args))


def path_of(shared):
    return Path("/dev/shm", shared.name)


def overwrite(shared, offset, data):
    with path_of(shared).open("r+b") as file:
        file.seek(offset)
        file.write(data)


def call(pipe, target, method, *args):
    """The result of one method call, or the name of its exception."""
    try:
        return getattr(target, method)(*args)
    except (IpcError, RuntimeError) as error:
        return type(error).__name__


def swap_bytes(pipe, segment, data):
    found = bytes(segment.buffer[: len(data)])
    segment.buffer[: len(data)] = data
    segment.close()
    return found


def count_under(pipe, lock, segment, times):
    counter = segment.buffer.cast("q")
    for _ in range(times):
        with lock:
            value = counter[0]
            os.sched_yield()
            counter[0] = value + 1


def hold(pipe, lock):
    with lock:
        pipe.send("holding")
        pipe.recv()


def hold_and_forget(pipe, name):
    lock = Lock.open(name)
    lock.acquire()
    lock.close()
    del lock
    gc.collect()
    pipe.send("holding")
    pipe.recv()


def acquire(pipe, lock):
    pipe.send("asking")
    with lock:
        return lock.owner_died


def wait(pipe, condition):
    with condition:
        pipe.send("waiting")
        return condition.wait(), condition.owner_died


def wait_for_flag(pipe, condition, segment):
    with condition:
        pipe.send("waiting")
        return condition.wait_for(lambda: segment.buffer[0]), condition.owner_died


def set_flag_and_hold(pipe, condition, segment):
    with condition:
        segment.buffer[0] = 1
        pipe.send("holding")
        pipe.recv()


def take_turns(pipe, condition, segment, parity, turns):
    counter = segment.buffer.cast("q")
    for _ in range(turns):
        with condition:
            while counter[0] % 2 != parity:
                assert condition.wait(timeout_s=WAIT_S)
            counter[0] += 1
            condition.notify()


def interrupted(pipe, kind, target, method, *args):
    """The type of the exception that ends a wait, when the handler of SIGUSR1 raises `kind`."""

    def handler(*_):
        raise kind

    signal.signal(signal.SIGUSR1, handler)
    try:
        if method == "wait":
            with target:
                pipe.send("waiting")
                target.wait()
        else:
            pipe.send("waiting")
            getattr(target, method)(*args)
    except BaseException as error:
        return type(error)


def interrupted_while_reacquiring(pipe, condition):
    """Waits while another thread takes the lock and keeps it."""

    def keep():
        condition.acquire()
        pipe.send("kept")
        threading.Event().wait()

    def handler(_, frame):
        if frame.f_code is condition.wait.__code__:
            raise KeyboardInterrupt

    signal.signal(signal.SIGUSR1, handler)
    try:
        with condition:
            threading.Thread(target=keep, daemon=True).start()
            while True:
                condition.wait(timeout_s=0.001)
    except BaseException as error:
        return type(error)


def numbered(number):
    """Of many lengths, with the number in every part."""
    return (b"%07d," % number * 40)[: 8 + number * 37 % 300]


def put_numbered(pipe, ring, count, progress=None):
    for number in itertools.count() if count is None else range(count):
        ring.put(numbered(number))
        if progress is not None:
            ctypes.c_int64.from_buffer(progress.buffer).value = number + 1


def get_one_and_wait(pipe, ring):
    pipe.send(ring.get())
    pipe.recv()


def put_one_fork_and_wait(pipe, ring):
    ring.put(b"only")
    if os.fork() == 0:
        pipe.send("forked")
        pipe.recv()
        os._exit(0)
    signal.pause()


def echo_arena(pipe, request, reply):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    import torch

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    while pipe.recv():
        reply.put(request.get())
        pipe.send("echoed")


LARGE_VALUES = [[bytes([fill]) * 100_000] * 8 for fill in (1, 2)]


def put_forever(pipe, arena):
    arena.put(LARGE_VALUES[0])
    pipe.send("putting")
    for value in itertools.cycle(LARGE_VALUES):
        arena.put(value)


def put_and_pause_after_blocks(pipe, arena, value):
    class Pausing(codec.Packed):
        def write_blocks(self, memory):
            super().write_blocks(memory)
            pipe.send("blocks written")
            pipe.recv()

    arena.put_packed(Pausing(value))


def put_small_forever(pipe, arena):
    pipe.send("putting")
    while True:
        arena.put(0)


def receive_and_get(pipe):
    shared = pipe.recv()
    assert isinstance(shared, Arena)
    return shared.get()
