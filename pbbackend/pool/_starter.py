"""Starts the fork server when there is none, and has it fork a stub for an empty slot. It runs on the I/O loop."""

import fcntl
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from pbbackend._util.deadline import Deadline, running_time
from pbbackend.errors import Error
from pbbackend.pool import messages
from pbbackend.pool._event_loop import EventLoop
from pbbackend.pool._fork_server import ForkServer
from pbbackend.pool._job_threads import JobThreads
from pbbackend.pool._log_thread import LogThread
from pbbackend.pool._output import Output
from pbbackend.pool._slot import Slot
from pbbackend.pool._stub import Stub
from pbbackend.pool._stub_table import StubTable
from pbbackend.pool.outgoing import Outgoing


@dataclass(frozen=True, kw_only=True)
class StubSettings:
    setup: Outgoing
    preload: Sequence[str]
    env: Mapping[str, str]
    start_timeout_s: float
    concurrency: int
    max_batch: int
    max_wait_s: float


class Starter:
    def __init__(
        self,
        table: StubTable,
        loop: EventLoop,
        logs: LogThread,
        settings: StubSettings,
        *,
        hub_name: str,
        make_stub: Callable[[str], Stub],
        on_fork_server_readable: Callable[[], None],
        on_failure: Callable[[Slot, Exception], None],
    ) -> None:
        self.fork_server: ForkServer | None = None
        self._table = table
        self._loop = loop
        self._logs = logs
        self._settings = settings
        self._hub_name = hub_name
        self._on_fork_server_readable = on_fork_server_readable
        self._make_stub = make_stub
        self._on_failure = on_failure
        self._setup_thread = JobThreads("pbbackend-setup", max_threads=1)
        self._sources_fd: int | None = None  # Kept here, so that it outlives a fork server.

    def start(self, slot: Slot) -> None:
        """If the fork server is not ready, the slot stays due, and it must be called again."""
        if self.fork_server is None:
            try:
                self.fork_server = self._new_fork_server()
            except (OSError, ValueError, Error) as error:
                self._on_failure(slot, error)
                return
            self.fork_server.ready_by = running_time() + self._settings.start_timeout_s
            self._loop.check_at(self.fork_server.ready_by)
            self._loop.watch(self.fork_server.socket.fileno(), self._on_fork_server_readable)
            self._logs.follow(self.fork_server.output)
        elif self.fork_server.is_ready:
            slot.start_at = math.inf
            if self._settings.setup.is_slow_to_copy:
                self._setup_thread.run(partial(self._prepare, slot))
            else:
                self._prepare(slot)

    def _new_fork_server(self) -> ForkServer:
        if self._sources_fd is None:
            fd = os.memfd_create("pbbackend-sources")
            try:
                fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
                self._sources_fd = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)  # Above a child's standard streams.
            finally:
                os.close(fd)
        preload, env, sink = self._settings.preload, self._settings.env, self._logs.sink
        name = "fork-server" if self._table.name is None else f"{self._table.name}-fork-server"
        return ForkServer(name, hub=self._hub_name, preload=preload, env=env, sources_fd=self._sources_fd, sink=sink)

    def _prepare(self, slot: Slot) -> None:
        """Makes a stub's channel and puts Setup in it. It shares nothing until it posts, so any thread can run it."""
        stub = None
        try:
            stub = self._make_stub(slot.name)
            stub.channel.send(stub.channel.encode(self._settings.setup))
        except Exception as error:
            if stub is not None:
                stub.discard()
            self._loop.post(partial(self._on_failure, slot, error))
        else:
            self._loop.post(partial(self._fork, slot, stub))

    def _fork(self, slot: Slot, stub: Stub) -> None:
        if self.fork_server is None or not self.fork_server.is_ready or self._table.is_closing or slot.is_retiring:
            stub.discard()
            slot.start_at = 0
            self._loop.check_at(0)
            return
        with self._table.lock:
            slot.stub = stub
            slot.restarts += slot.has_been_ready
            self._table.stubs.append(stub)
        try:
            self.fork_server.send(messages.Fork(stub.name), stub.child_fds)
        except OSError as error:
            self._on_failure(slot, error)
        finally:
            stub.close_child_fds()

    def end_fork_server(self) -> tuple[int, Output]:
        """Blocks until it has ended. Returns its exit code and its output."""
        server, self.fork_server = self.fork_server, None
        assert server is not None
        self._loop.unwatch(server.socket.fileno())
        code = server.close()
        self._logs.close_output(server.output)
        return code, server.output

    def close(self) -> None:
        """Waits for the stubs that are being prepared. The loop must then run the jobs that they have posted."""
        self._setup_thread.close(Deadline(None))
        if self._sources_fd is not None:
            os.close(self._sources_fd)
