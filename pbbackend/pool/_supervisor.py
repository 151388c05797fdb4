"""The I/O loop's thread. It moves each stub through its phases: it starts them, keeps deadlines, kills and replaces.

It never waits for the hub, for a large copy or for a user's code.
"""

import math
import signal
import threading
from collections.abc import Sequence
from functools import partial

from pbbackend._util.deadline import Deadline, running_time
from pbbackend._util.raised import Raised
from pbbackend.log.routing import PoolHub
from pbbackend.pool import _resizing, messages
from pbbackend.pool._batches import Batches
from pbbackend.pool._deadlines import CallDeadlines
from pbbackend.pool._deadlocks import Deadlocks
from pbbackend.pool._deaths import POOL_CLOSED, Deaths
from pbbackend.pool._exchange import Exchange
from pbbackend.pool._exit_report import describe_status
from pbbackend.pool._log_thread import LogThread
from pbbackend.pool._parent_methods import ParentMethods
from pbbackend.pool._signals import Signals
from pbbackend.pool._starter import Starter, StubSettings
from pbbackend.pool._stub import Phase, Stub
from pbbackend.pool._stub_table import StubTable
from pbbackend.pool._watcher import Watcher
from pbbackend.pool.channel import Frame
from pbbackend.pool.sockets import Closed

_EXIT_WAIT_S = 1.0  # For a stub whose socket has closed.
_STOP_POLL_S = 0.02


class Supervisor:
    def __init__(
        self,
        table: StubTable,
        exchange: Exchange,
        batches: Batches,
        parent: ParentMethods,
        watcher: Watcher,
        settings: StubSettings,
        hub: PoolHub,
    ) -> None:
        """It takes the loop over, unless it raises."""
        self._table = table
        self._loop = table.loop
        self._exchange = exchange
        self._batches = batches
        self._parent = parent
        self._watcher = watcher
        self._deadlocks = Deadlocks(table, batches)
        self._stop_deadline: Deadline | None = None
        self._has_stopped = False
        self._start_timeout_s = settings.start_timeout_s
        self._logs = LogThread(hub)
        self._starter = Starter(
            table,
            table.loop,
            self._logs,
            settings,
            hub_name=hub.name,
            make_stub=lambda name: Stub(name, self._logs.sink, self._on_link_frame, self._on_disconnected),
            on_fork_server_readable=self._read_fork_server,
            on_failure=lambda slot, error: self._deaths.on_start_failure(slot, error),
        )
        self._signals = Signals(table, self._starter, self._logs)
        self._deadlines = CallDeadlines(table, self._signals.kill)
        self._deaths: Deaths = Deaths(table, self._starter, self._logs, self._deadlines, self._read_stub)
        self._thread = threading.Thread(target=self._run, name="pbbackend-pool", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._logs.close()
            raise
        except BaseException:  # Ctrl-C. If the thread has started, it ends what it has started.
            self._ask_to_stop(Deadline(0))
            raise

    # On any thread.

    def mute_deaths(self) -> None:
        self._logs.is_muted = True

    def flush_output(self, deadline: Deadline) -> bool:
        return self._logs.flush(deadline)

    def kill_soon(self, stubs: Sequence[Stub], reason: str = POOL_CLOSED) -> None:
        for stub in stubs:
            self._loop.post(partial(self._signals.kill, stub, reason))

    def _on_link_frame(self, stub: Stub, frame: Frame) -> None:
        (self._exchange.on_link_frame if frame.call_id > 0 else self._parent.on_frame)(stub, frame)

    def _on_disconnected(self, stub: Stub) -> None:
        with self._table.lock:
            if stub.phase is Phase.SERVING:
                stub.phase, stub.signal_at = Phase.DISCONNECTED, running_time() + _EXIT_WAIT_S
                self._loop.check_at(stub.signal_at)

    def stop(self, deadline: Deadline) -> None:
        """Lets stubs finalize until the deadline, kills the rest, and returns when every process is gone."""
        with self._table.lock:
            self._ask_to_stop(deadline)
            # Unlike a join, this lets go of the lock even if a signal handler came here from under it.
            self._table.changed.wait_for(lambda: self._has_stopped)
        self._thread.join()

    def _ask_to_stop(self, deadline: Deadline) -> None:
        with self._table.lock:
            self._table.close()
            if self._stop_deadline is None or deadline.left_s < self._stop_deadline.left_s:
                self._stop_deadline = deadline
            self._loop.check_at(0)

    # The rest is on the I/O loop. First, what is due at a time.

    def _run(self) -> None:
        try:
            self._loop.run(self._check)
        except BaseException:
            self._logs.log.exception("the supervisor failed, and %s closes", self._table.title)
        finally:
            try:
                self._table.close()
                with self._table.lock:
                    self._batches.check(running_time())
                self._deaths.kill_all()
                self._starter.close()
                self._loop.run_jobs()
                self._logs.close()
                self._loop.run_jobs()
            finally:
                with self._table.lock:
                    self._loop.close()
                    self._has_stopped = True
                    self._table.changed.notify_all()

    def _check(self, now: float) -> None:
        with self._table.lock:
            self._table.expire_queued_calls(now)
            self._batches.check(now)
            self._table.serve_queue()
            self._deadlines.check(now)
            self._deadlocks.check(now)
            _resizing.check(self._table, now)
        if not self._table.is_open:
            self._signals.resume_stopped()
        self._check_starts(now)
        for slot in self._table.slots.values():
            if slot.stub is not None and self._loop.is_due(slot.stub.signal_at, now):
                self._signals.send_next_signal(slot.stub)
            if not self._table.is_closing and self._loop.is_due(slot.start_at, now):
                self._starter.start(slot)
        if self._stop_deadline is not None:
            self._check_stop(self._stop_deadline)

    def _check_starts(self, now: float) -> None:
        limit = f"took more than start_timeout_s={self._start_timeout_s:g}"
        server = self._starter.fork_server
        if server is not None and not server.is_ready and self._loop.is_due(server.ready_by, now):
            self._deaths.end_fork_server(has_died=False, cause=f"could not be started: importing `preload` {limit}")
        for stub in self._table.stubs:
            if stub.phase is Phase.STARTING and self._loop.is_due(stub.ready_by, now):
                stub.ready_by = math.inf
                self._signals.kill(stub, f"importing and initializing its worker {limit}")

    def _check_stop(self, deadline: Deadline) -> None:
        with self._table.lock:
            for stub in self._table.stubs:
                if stub.phase is Phase.SERVING and not stub.calls:
                    _resizing.stop(stub)
        stubs = [slot.stub for slot in self._table.slots.values() if slot.stub is not None]
        if deadline.passed or all(stub.phase in (Phase.STARTING, Phase.EXITED) for stub in stubs):
            self._deaths.kill_all()
        if not stubs:
            self._loop.stop()
        self._loop.check_at(running_time() + min(deadline.left_s or _STOP_POLL_S, _STOP_POLL_S))

    # Messages.

    def _read_fork_server(self) -> None:
        server = self._starter.fork_server
        assert server is not None
        try:
            message = server.receive()
        except Closed:
            self._deaths.end_fork_server(has_died=True)
            return
        match message:
            case messages.Preloaded():
                server.is_ready = True
                self._loop.check_at(0)
            case messages.Forked(name, pid):
                stub = self._table.slots[name].stub
                assert stub is not None
                stub.pid, stub.ready_by = pid, running_time() + self._start_timeout_s
                self._loop.check_at(stub.ready_by)
                self._loop.watch(stub.channel.socket.fileno(), partial(self._read_stub, stub), once=True)
                self._loop.watch(stub.link.channel.socket.fileno(), partial(self._start_link, stub), once=True)
                for output in stub.outputs:
                    output.pid = pid
                    self._logs.follow(output)
            case messages.ForkFailed(name, reason):
                self._deaths.on_death(self._table.slots[name], f"could not be forked: {reason}", is_shortage=True)
            case messages.Suspended(name, is_suspended):
                if (stub := self._table.slots[name].stub) is not None:
                    stub.is_suspended = is_suspended
                self._loop.check_at(0)
            case messages.Exited(name, code):
                slot = self._table.slots[name]
                if slot.stub is not None and code not in (-messages.STACK_SIGNAL, -signal.SIGKILL):
                    slot.stub.kill_reason = None  # It died by itself first.
                is_starting = slot.stub is not None and slot.stub.ready_at == math.inf
                self._deaths.on_death(
                    slot, describe_status(code), is_shortage=is_starting and code == messages.SHORTAGE_STATUS
                )

    def _read_stub(self, stub: Stub) -> None:
        try:
            if stub.ready_at < math.inf:
                self._exchange.receive_on_loop(stub)
            elif (frame := stub.channel.receive_now()) is not None:
                self._on_started(stub, stub.channel.decode(frame))
        except Closed:
            self._on_disconnected(stub)

    def _start_link(self, stub: Stub) -> None:
        """At the first message on it."""
        if stub.link.channel.has_ended():
            self._on_disconnected(stub)
            return
        try:
            stub.link.listen()
        except RuntimeError:
            self._signals.kill(stub, "the host could not start a thread to read its messages")

    def _on_started(self, stub: Stub, message: messages.Message) -> None:
        if isinstance(message, messages.Failure):
            stub.start_error = Raised(*message.raised)
            return
        with self._table.lock:
            if stub.phase is Phase.KILLED:
                return
            slot = self._table.slots[stub.name]
            stub.ready_at, slot.has_been_ready, slot.shortages_in_a_row = running_time(), True, 0
            if stub.phase is Phase.STARTING:
                stub.phase = Phase.SERVING
                self._watcher.announce(stub)
            self._table.serve_queue()
            self._table.changed.notify_all()
        self._loop.check_at(0)  # Drops the timer of its start: the loop does more for each reply while it has one.
