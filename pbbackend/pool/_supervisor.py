"""The pool's one thread: it starts stubs, reads their pipes, and tells of their deaths. Calls do not go through it."""

import contextlib
import os
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from pbbackend._util.deadline import Deadline
from pbbackend._util.raised import Raised
from pbbackend.errors import Error, StubDied, StubError
from pbbackend.ipc import codec
from pbbackend.log import LogHub
from pbbackend.log.fields import context
from pbbackend.log.routing import Forward
from pbbackend.pool import _channel
from pbbackend.pool._obituary import describe_exit, describe_restart, last_words
from pbbackend.pool._output import Output
from pbbackend.pool._roster import Place, Roster
from pbbackend.pool._stub import STACK_SIGNAL, Stub
from pbbackend.pool._template import Template

_STACK_WAIT_S = 0.5


@dataclass(frozen=True, kw_only=True)
class Recipe:
    setup: codec.Packed  # The worker's target, its args and its threads.
    preload: Sequence[str]
    env: Mapping[str, str]


class Supervisor:
    def __init__(self, roster: Roster, recipe: Recipe, hub: LogHub) -> None:
        self._roster = roster
        self._recipe = recipe
        self._hub = hub
        self._log = hub.get_logger("pbbackend.pool")
        self._sink = Forward(hub.route)
        self._template: Template | None = None
        self._stop_deadline: Deadline | None = None
        self._has_stopped = False
        self._selector = selectors.PollSelector()
        self._woken, self._waker = _channel.socket_pair()
        self._watch(self._woken, partial(self._woken.recv, 1))
        self._thread = threading.Thread(target=self._run, name="pbbackend-pool", daemon=True)
        self._thread.start()

    # On any thread.

    def kill(self, stub: Stub, reason: str) -> None:
        """Ends the stub with its stack in the log, and replaces it. `stub.dead` is set once that is done."""
        with self._roster.lock:
            if not stub.is_leaving:
                stub.kill_reason, stub.is_leaving = reason, True
                self._wake()
                self.escalate(stub)  # Not left to the supervisor, which may be waiting for a stalled hub.

    def escalate(self, stub: Stub) -> float:
        """Sends a stub that is being killed the signal that is due, if any. Returns the seconds until the next."""
        with self._roster.lock:
            if stub.kill_at is not None and time.monotonic() < stub.kill_at:
                return stub.kill_at - time.monotonic()
            if self._template is not None and not stub.dead.is_set():  # Or its name may be its replacement's.
                wants_stack = stub.kill_at is None and not self._roster.is_quiet
                self._template.send("signal", stub.name, STACK_SIGNAL if wants_stack else signal.SIGKILL)
            stub.kill_at = time.monotonic() + _STACK_WAIT_S
            return _STACK_WAIT_S

    def stop(self, deadline: Deadline) -> None:
        """Lets stubs finalize until the deadline, kills the rest, and returns when every process is gone."""
        with self._roster.lock:
            self._roster.close()
            if self._stop_deadline is None or deadline.left_s < self._stop_deadline.left_s:
                self._stop_deadline = deadline
            self._wake()
            # Unlike a join, this lets go of the lock even if a signal handler came here from under it.
            self._roster.changed.wait_for(lambda: self._has_stopped)
        self._thread.join()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    # On the supervisor's thread.

    def _watch(self, source: socket.socket | int, on_readable: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def _unwatch(self, source: socket.socket | int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(source)

    def _run(self) -> None:
        try:
            while (wait_s := self._act()) is not None:
                for key, _ in self._selector.select(wait_s):
                    if self._selector.get_map().get(key.fd) is key:  # An earlier event may have closed it.
                        key.data()
        except BaseException:
            self._log.exception("the pool's supervisor failed, and the pool closes")
        finally:
            try:
                self._clear_up()
            finally:
                with self._roster.lock:
                    self._has_stopped = True
                    self._roster.changed.notify_all()

    def _clear_up(self) -> None:
        with self._roster.lock:
            self._roster.close()
            self._waker.close()
            for place in self._roster.places:
                if place.stub is not None:
                    place.stub.kill_reason = place.stub.kill_reason or "the pool closed"
        self._woken.close()
        self._end_template(has_died=False)
        self._selector.close()

    def _act(self) -> float | None:
        """Does what is due. Returns how long to wait for events, or None when the pool has stopped."""
        stopping = self._stop_deadline
        waits = [3600.0 if stopping is None else min(stopping.left_s, 0.02)]
        if stopping is not None:
            for stub in self._roster.take_idle():
                stub.told_to_stop = stub.is_leaving = True
                stub.tell(codec.Packed(None))
            stubs = [place.stub for place in self._roster.places if place.stub is not None]
            if stopping.passed or all(stub.ready_at is None for stub in stubs):
                return None
        for place in self._roster.places:
            if place.start_at is not None and not self._roster.is_closing:
                if place.start_at <= time.monotonic():
                    self._start(place)
                if place.start_at is not None and (self._template is None or self._template.is_ready):
                    waits.append(place.start_at - time.monotonic())
            if place.stub is not None and place.stub.kill_reason is not None:
                waits.append(self.escalate(place.stub))
        return max(min(waits), 0)

    def _start(self, place: Place) -> None:
        try:
            if self._template is None:
                self._template = Template(
                    hub=self._hub.name, preload=self._recipe.preload, env=self._recipe.env, sink=self._sink
                )
                self._watch(self._template.socket, self._hear_template)
                self._watch_output(self._template.output)
            if self._template.is_ready:
                self._fork(place, self._template)
        except (OSError, ValueError, Error) as error:
            self._bury(place, f"could not be started: {error}")

    def _fork(self, place: Place, template: Template) -> None:
        stub = Stub(place.name, self._sink)
        with self._roster.lock:
            place.stub, place.start_at = stub, None
            place.restarts += place.has_been_ready
        try:
            stub.tell(self._recipe.setup)
            template.send("fork", stub.name, fds=stub.child_fds())
        finally:
            stub.close_child_fds()

    def _watch_output(self, output: Output) -> None:
        self._watch(output.fd, partial(self._hear_output, output))

    def _hear_output(self, output: Output) -> None:
        if not output.read():
            self._unwatch(output.fd)

    def _hear_template(self) -> None:
        assert self._template is not None
        try:
            event, *details = self._template.receive()
        except _channel.Closed:
            self._end_template(has_died=True)
            return
        if event == "ready":
            self._template.is_ready = True
            return
        name, value = details
        place = next(place for place in self._roster.places if place.name == name)
        assert place.stub is not None
        if event == "forked":
            place.stub.forked(value)
            self._watch(place.stub.channel.socket, partial(self._hear_start, place.stub))
            for output in place.stub.outputs:
                self._watch_output(output)
        elif event == "exited":
            with self._roster.lock:
                self._roster.withdraw(place.stub)
                if value not in (-STACK_SIGNAL, -signal.SIGKILL):  # It died by itself first.
                    place.stub.kill_reason = None
            self._bury(place, describe_exit(value))
        else:
            self._bury(place, f"could not be forked: {value}")

    def _hear_start(self, stub: Stub) -> None:
        self._unwatch(stub.channel.socket)
        with contextlib.suppress(_channel.Closed):
            succeeded, raised = stub.channel.receive(socket.MSG_DONTWAIT)
            if succeeded:
                self._roster.ready(stub)
            else:
                stub.start_error = Raised(*raised)

    def _end_template(self, *, has_died: bool) -> None:
        with self._roster.lock:
            template, self._template = self._template, None
        if template is None:
            return
        self._unwatch(template.socket)
        self._unwatch(template.output.fd)
        code = template.close()
        cause = f"ended with its template process, which {describe_exit(code)}"
        if code and template.output.tail:
            cause += f" after printing: {template.output.tail[-1]}"
        for place in self._roster.places:
            # The code alone does not tell: it is 0 in a host that reaps every child itself.
            if (has_died or code) and place.stub is not None and place.stub.pid is not None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(place.stub.pid, signal.SIGKILL)  # The template had no chance to.
            if place.stub is not None or (place.start_at is not None and not self._roster.is_closing):
                self._bury(place, cause)

    def _bury(self, place: Place, cause: str) -> None:
        """Logs the death after all that the stub logged or printed, then lets its caller know."""
        stub, raised = place.stub, None
        if stub is not None:
            self._roster.withdraw(stub)
            if stub.channel.socket in self._selector.get_map():
                self._hear_start(stub)
            for output in stub.outputs:
                self._unwatch(output.fd)
                output.close()
            raised = stub.start_error
            if stub.told_to_stop and cause == describe_exit(0):
                self._roster.vacate(place, None, None)
                return
            if stub.kill_reason is not None:
                cause = f"was killed because {stub.kill_reason}"
            elif raised is not None:
                cause = f"could not start: {raised}"
        summary = f"{place.name} {cause}" if stub is None or not stub.pid else f"{place.name} (pid {stub.pid}) {cause}"
        evidence = "" if stub is None else last_words(stub, self._hub)
        restart_in_s = self._roster.plan_restart(place, stub)
        fields = None if stub is None else stub.fields
        if not self._roster.is_quiet:
            with context(**{**(fields or {}), "stub": place.name}):
                if not self._roster.is_closing:
                    self._log.error("%s; %s", summary, describe_restart(place, restart_in_s))
                elif stub is not None and (stub.told_to_stop or fields is not None):
                    self._log.warning("%s", summary)
        if stub is None:
            death: StubError = StubDied(summary, stub=place.name)
        else:
            stub.obituary = summary + evidence
            death = stub.error(StubDied, stub.obituary, raised)
        self._roster.vacate(place, death, restart_in_s)
