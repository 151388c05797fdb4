"""A fork server that is a fork of this process, so that the two import their libraries once and share the memory.

It is only for a program of our own that has run no user's code and started no thread. A host is never forked.
"""

import contextlib
import dataclasses
import gc
import importlib
import io
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from pbbackend._util import kernel
from pbbackend._util.stub_variables import set_variables
from pbbackend.pool import _environment, sockets
from pbbackend.pool.messages import Launch

_LAUNCH_BYTES = 1 << 20
_POLL_S = 0.002

_waiting: dict[str, "EarlyFork"] = {}


@contextlib.contextmanager
def forking_early(preload: Sequence[str], env: Mapping[str, str]) -> Iterator[None]:
    """Imports `preload` and forks. The next pool with these options takes that fork as its first fork server.

    Call it on the main thread. Python must have started with what it reads of `env` at its start. The libraries that
    this imports keep the stubs' thread counts here too.
    """
    key, inherited = _key(preload, env), _inherited_descriptors()
    wanted = _environment.for_fork_server(env)
    before = {name: os.environ.get(name) for name, value in wanted.items() if os.environ.get(name) != value}
    os.environ.update(wanted)
    gc.disable()
    try:
        for name in preload:
            importlib.import_module(name)
        gc.freeze()  # The collector would otherwise write to, and so copy, every page of these modules.
        with contextlib.suppress(OSError):  # The pool then starts its own, or reports why it cannot.
            if len(os.listdir("/proc/self/task")) == 1:
                _waiting[key] = EarlyFork(inherited)
    finally:
        gc.enable()
        set_variables(before)
    try:
        yield
    finally:
        if (unused := _waiting.pop(key, None)) is not None:
            unused.discard()


def take(preload: Sequence[str], env: Mapping[str, str]) -> "EarlyFork | None":
    """The fork that waits for a pool with these options, if there is one. It is then the caller's to end."""
    fork = _waiting.pop(_key(preload, env), None)
    if fork is not None and fork.poll() is not None:
        fork.discard()
        return None
    return fork


def _key(preload: Sequence[str], env: Mapping[str, str]) -> str:
    return repr((list(preload), sorted(env.items())))


def _inherited_descriptors() -> list[int]:
    found = []
    for path in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):  # One of them was the listing's own.
            if int(path.name) > 2 and os.get_inheritable(int(path.name)):
                found.append(int(path.name))
    return found


class EarlyFork:
    """Waits for `launch`. It has the methods of `subprocess.Popen` that a fork server needs."""

    def __init__(self, inherited: Sequence[int]) -> None:
        self.returncode: int | None = None
        self.socket, theirs = sockets.socket_pair()
        parent_pid = os.getpid()
        try:
            self.pid = os.fork()
            if self.pid == 0:
                self.socket.close()
                _become_fork_server(parent_pid, theirs, inherited)
        except BaseException:
            if os.getpid() != parent_pid:  # It must never return into the parent's program.
                with contextlib.suppress(BaseException):
                    traceback.print_exc()
                os._exit(1)
            self.socket.close()
            raise
        finally:
            theirs.close()

    def launch(self, program: Path, launch: Launch, output_fd: int) -> None:
        message = json.dumps([str(program), dataclasses.asdict(launch)]).encode()
        socket.send_fds(self.socket, [message], [output_fd, launch.sources_fd])

    def discard(self) -> None:
        self.kill()
        self.wait()
        self.socket.close()

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self, timeout: float | None = None) -> int:
        ends_at = time.monotonic() + (timeout or 0)
        while (code := self._reap(0 if timeout is None else os.WNOHANG)) is None:
            if time.monotonic() >= ends_at:
                raise subprocess.TimeoutExpired("the fork server", timeout or 0)
            time.sleep(_POLL_S)
        return code

    def _reap(self, options: int) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, options)
                self.returncode = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # SIGCHLD is ignored, so the kernel kept no status.
                self.returncode = 0
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:  # Not yet reaped, so the pid is still its own.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def _become_fork_server(parent_pid: int, parent: socket.socket, inherited: Sequence[int]) -> NoReturn:
    """Leaves behind all that a new process would not have had, and runs the fork server's program."""
    os.setsid()
    kernel.signal_on_death_of(parent_pid, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for fd in inherited:
        os.close(fd)
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_bytes(os.fsencode(os.path.basename(sys.executable)))

    message, fds, _, _ = socket.recv_fds(parent, _LAUNCH_BYTES, 2)
    if not message:
        os._exit(0)
    (output_fd, sources_fd), (program, launch) = fds, json.loads(message)
    with open(os.devnull, "r+b") as null:
        for fd, standard_fd in (null.fileno(), 0), (output_fd, 1), (output_fd, 2):
            os.dup2(fd, standard_fd)
    os.close(output_fd)
    for fd, name in (1, "stdout"), (2, "stderr"):  # Unbuffered, as with `python -u`.
        old, file = getattr(sys, name), io.FileIO(fd, "w", closefd=False)
        stream = io.TextIOWrapper(file, old.encoding, old.errors, write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    sys.argv = [program, json.dumps(launch | {"socket_fd": parent.detach(), "sources_fd": sources_fd})]
    runpy.run_path(program, run_name="__main__")
    os._exit(1)
