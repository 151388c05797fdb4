"""The fork server: imports what is slow to import, once, then forks stubs and reaps them. It runs no user code."""

import contextlib
import gc
import importlib
import os
import selectors
import signal
import socket
import traceback
from collections.abc import Sequence
from typing import NoReturn

from pbbackend._util import kernel
from pbbackend._util.raised import is_a_shortage
from pbbackend.pool import messages, sockets

from . import _worker
from ._pinned_sources import PinnedSources


def main(launch: messages.Launch) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    kernel.signal_on_death_of(launch.parent_pid, signal.SIGKILL)  # A handler might never run during an import.
    os.set_inheritable(launch.socket_fd, False)
    os.set_inheritable(launch.sources_fd, False)
    sources = PinnedSources(launch.sources_fd)
    sources.install()
    gc.disable()
    if launch.is_fork:
        sources.pin_imported()
    for name in launch.preload:
        importlib.import_module(name)
    gc.freeze()  # The collector would otherwise write to, and so copy, every page of these modules in each stub.
    gc.enable()
    sources.warn = _worker.log.warning  # From here on only stubs import, and they have a hub.

    server = _ForkServer(socket.socket(fileno=launch.socket_fd), launch.hub)
    kernel.adopt_orphans()
    kernel.signal_on_death_of(launch.parent_pid, signal.SIGTERM)
    try:
        with contextlib.suppress(sockets.Closed):
            server.serve()
    finally:
        server.end_descendants()
    os._exit(0)


class _ForkServer:
    def __init__(self, parent: socket.socket, hub: str) -> None:
        parent.setblocking(True)  # Whatever default timeout a preloaded module has set.
        self._hub = hub
        self._parent = parent
        self._stubs: dict[int, str] = {}
        self._signals, self._signal_writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        signal.set_wakeup_fd(self._signal_writer, warn_on_full_buffer=False)
        for number in signal.SIGCHLD, signal.SIGTERM:
            signal.signal(number, lambda *_: None)

    def serve(self) -> None:
        selector = selectors.PollSelector()
        selector.register(self._signals, selectors.EVENT_READ)
        selector.register(self._parent, selectors.EVENT_READ)
        self._send(messages.Preloaded())
        while True:
            for key, _ in selector.select():
                if key.fileobj is self._parent:
                    self._handle_request()
                elif signal.SIGTERM in os.read(self._signals, 4096):
                    return
                else:
                    self._reap()
                    self._report_suspensions()

    def _send(self, message: messages.Message) -> None:
        sockets.send_small(self._parent, message)

    def _handle_request(self) -> None:
        message, fds = sockets.receive_small(self._parent)
        match message:
            case messages.Fork(name) if fds is None:
                self._send(messages.ForkFailed(name, "the fork server has too many open files"))
            case messages.Fork(name) if fds is not None:
                self._fork(name, fds)
            case messages.SendSignal(name, number):
                for pid, stub in self._stubs.items():  # Not yet reaped, so the pid is still theirs.
                    if stub == name:
                        os.kill(pid, number)

    def _fork(self, name: str, fds: Sequence[int]) -> None:
        server_pid = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            self._send(messages.ForkFailed(name, str(error)))
        else:
            if pid == 0:
                self._become_stub(server_pid, name, fds)
            self._stubs[pid] = name
            self._send(messages.Forked(name, pid))
        for fd in fds:
            os.close(fd)

    def _become_stub(self, server_pid: int, name: str, fds: Sequence[int]) -> NoReturn:
        status = 1
        try:
            os.setpgid(0, 0)
            kernel.signal_on_death_of(server_pid, signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            for number in signal.SIGCHLD, signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
            self._parent.close()
            os.close(self._signals)
            os.close(self._signal_writer)
            status = _worker.main(name, fds, hub=self._hub)
        except BaseException as error:
            status = messages.SHORTAGE_STATUS if is_a_shortage(error) else 1
            os.write(2, traceback.format_exc().encode(errors="backslashreplace"))
        finally:
            os._exit(status)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            # Looked at before it is reaped: until then, no other process can get the number of its group.
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                name = self._stubs.pop(ended.si_pid, None)
                if name is not None:
                    _kill(-ended.si_pid)
                _, status = os.waitpid(ended.si_pid, 0)
                if name is not None:
                    self._send(messages.Exited(name, os.waitstatus_to_exitcode(status)))

    def _report_suspensions(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while changed := os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WCONTINUED | os.WNOHANG):
                if (name := self._stubs.get(changed.si_pid)) is not None:
                    self._send(messages.Suspended(name, changed.si_code == os.CLD_STOPPED))

    def end_descendants(self) -> None:
        for pid in self._stubs:
            _kill(-pid)
        # Those that left their stub's group are adopted as their parents die, a generation at a time.
        while children := kernel.children():
            for pid in children:
                _kill(pid)
            for pid in children:
                os.waitpid(pid, 0)


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)
