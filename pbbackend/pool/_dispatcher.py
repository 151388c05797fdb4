"""A pool while it is open: takes each call to a stub and brings back the answer.

A blocking call does that on its caller's thread. A submitted one is carried by a courier, of which there is one a stub.
"""

import atexit
import contextlib
import copy
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from pbbackend._util.deadline import Deadline
from pbbackend._util.raised import Raised
from pbbackend.errors import Error, StubDied, StubError, StubTimeout
from pbbackend.ipc import codec
from pbbackend.log import LogHub
from pbbackend.pool import _channel
from pbbackend.pool._call import Call
from pbbackend.pool._crew import Crew
from pbbackend.pool._future import CallFuture
from pbbackend.pool._roster import Roster
from pbbackend.pool._stub import Stub
from pbbackend.pool._supervisor import Recipe, Supervisor

_HURRIED_CLOSE_S = 2.0
_DYING_S = 1.0
_OBITUARY_S = 3.0  # The supervisor may be waiting for a stalled hub, and a deadline cannot wait with it.
_NO_REQUEST = codec.Packed(None)


class _Unseen(Exception):
    """The stub died before it took the call, which can therefore go to another."""


class Dispatcher:
    def __init__(self, roster: Roster, recipe: Recipe, hub: LogHub, *, owns_hub: bool) -> None:
        self.roster = roster
        self.pid = os.getpid()
        self._own_hub = hub if owns_hub else None
        self._couriers = Crew("pbbackend-call", max_threads=len(roster.places))
        self._callbacks = Crew("pbbackend-callback", max_threads=1)
        self._clock = Crew("pbbackend-deadline", max_threads=1)
        self._clock.run(roster.keep_deadlines)
        self._supervisor = Supervisor(roster, recipe, hub)
        atexit.register(self.close_at_once)

    def call(self, call: Call, *, max_queue: int | None) -> Any:
        call.thread = threading.get_ident()
        try:
            if not self.roster.take_if_free(call):
                self._wait_for_stub(call, partial(self.roster.enter, max_queue=max_queue))
            while True:
                try:
                    return self._exchange(call)
                except _Unseen:
                    pass  # Not waiting in here keeps it out of the next error's chain.
                self._wait_for_stub(call, self.roster.enter_again)
        finally:
            self._leave(call)

    def _wait_for_stub(self, call: Call, enter: Callable[[Call], None]) -> None:
        turn = threading.Lock()
        turn.acquire()
        call.wake = turn.release
        enter(call)
        if not turn.acquire(timeout=Deadline(call.ends_at - time.monotonic()).left_s):
            raise call.never_started()
        if call.refusal is not None:
            raise call.refusal

    def submit(self, call: Call, *, max_queue: int | None, for_users: bool = True) -> Future[Any]:
        """Without `for_users`, the future's callbacks are trusted to return at once."""
        self._couriers.hire()
        if call.ends_at < math.inf:
            self._clock.hire()
        future = CallFuture(call, self.roster, self._callbacks if for_users else None)
        call.wake = partial(self._send_courier, call, future)
        try:
            self.roster.enter(call, max_queue=max_queue)
        except Error:
            del call.wake
            raise
        return future

    def _send_courier(self, call: Call, future: CallFuture) -> None:
        del call.wake  # It refers back to the call, whose arrays would then wait for the collector.
        future._leave_queue()
        if call.refusal is None:
            self._couriers.run(partial(self._carry, call, future))
        else:
            future.set_exception(call.refusal)

    def _carry(self, call: Call, future: CallFuture) -> None:
        try:
            result = self._exchange(call)
        except _Unseen:
            call.wake = partial(self._send_courier, call, future)
            self.roster.enter_again(call)
        except BaseException as error:
            self._leave(call)
            future.set_exception(error)
        else:
            self._leave(call)
            future.set_result(result)

    def _leave(self, call: Call) -> None:
        if call.is_unanswered and call.stub is not None and not call.stub.dead.is_set():
            self._supervisor.kill(call.stub, f"its caller stopped waiting for {call.method}()")
        self.roster.leave(call)
        call.request = _NO_REQUEST  # An error's traceback keeps the call.

    def _exchange(self, call: Call) -> Any:
        stub = call.stub
        assert stub is not None
        data, fds = stub.channel.encode(call.request)
        if call.timeout_s is not None:
            if (now := time.monotonic()) >= call.ends_at:
                raise call.never_started()
            call.kill_at = now + call.timeout_s
        stub.fields, call.is_unanswered = call.fields, True
        try:
            _channel.send_message(stub.channel.socket, data, fds)
            reply = self._await_reply(call, stub)
        except _channel.Closed:
            raise self._death(stub) from None
        succeeded, result = stub.channel.decode(reply)
        if succeeded:
            return result
        raised = Raised(*result)
        error = stub.error(StubError, f"{call.method}() on {stub.name} raised {raised}", raised)
        if error.traceback:
            error.add_note(f"\nIn {stub.name}:\n{error.traceback}")
        raise error

    def _await_reply(self, call: Call, stub: Stub) -> _channel.Message:
        if call.timeout_s is not None:
            # Killing a stub for the time that a call spent in the queue would answer overload with restarts.
            has_queued = call.kill_at - call.ends_at > min(call.timeout_s / 10, 0.1)
            if not stub.wait_for_reply(until=call.ends_at if has_queued else call.kill_at):
                missed = f"{call.method}() passed its deadline of {call.timeout_s:g} s"
                if has_queued:
                    self._abandon(call, stub)
                    raise stub.error(StubTimeout, f"{missed}, part of which it spent waiting for {stub.name}")
                self._kill_and_wait(stub, missed)
                raise stub.error(StubTimeout, stub.obituary or f"{stub.name} is being killed because {missed}")
        reply = _channel.receive_message(stub.channel.socket)
        stub.fields, stub.has_answered, call.is_unanswered = None, True, False
        return reply

    def _kill_and_wait(self, stub: Stub, reason: str) -> None:
        """Afterwards the stub no longer writes to the arenas that it was given, even if its death is not yet told."""
        self._supervisor.kill(stub, reason)
        deadline = Deadline(_OBITUARY_S)
        while not stub.dead.wait(min(self._supervisor.escalate(stub), deadline.left_s)) and not deadline.passed:
            pass

    def _death(self, stub: Stub) -> Exception:
        if not stub.dead.wait(_DYING_S):
            self._kill_and_wait(stub, "it closed its connection to the pool")
        return stub.error(StubDied, stub.obituary or f"{stub.name} died") if stub.receipt[0] else _Unseen()

    def _abandon(self, call: Call, stub: Stub) -> None:
        """Leaves the rest of the wait to a courier."""
        self._couriers.hire()
        rest = copy.copy(call)
        rest.ends_at, call.stub, stub.caller = math.inf, None, 0
        self._couriers.run(partial(self._see_out, rest, stub))

    def _see_out(self, call: Call, stub: Stub) -> None:
        with contextlib.suppress(Exception):  # Nobody is waiting to hear of it, and a death is logged.
            try:
                stub.channel.decode(self._await_reply(call, stub))
            except _channel.Closed:
                self._death(stub)
        self._leave(call)

    def close(self, deadline: Deadline, *, drain: bool) -> None:
        """Several threads may be in here at once. The earliest deadline counts."""
        if self.pid != os.getpid():
            return
        try:
            self.roster.stop_admitting()
            self._kill_busy(caller=threading.get_ident())
            if drain:
                self.roster.wait_until_none_waits(deadline)
            self.roster.close()
            if not drain:
                self._kill_busy(caller=None)
            self._supervisor.stop(deadline)
        except BaseException:  # Such as a second Ctrl-C, after which nothing gets the rest of the time.
            self._supervisor.stop(deadline := Deadline(0))
            raise
        finally:
            atexit.unregister(self.close_at_once)
            rest = Deadline(max(deadline.left_s, _DYING_S))
            for crew in self._clock, self._couriers, self._callbacks:
                crew.close(rest)
            if self._own_hub is not None:
                self._own_hub.close(timeout_s=max(deadline.left_s, _HURRIED_CLOSE_S))

    def _kill_busy(self, *, caller: int | None) -> None:
        with self.roster.lock:
            for stub in self.roster.busy():
                if caller in (None, stub.caller):
                    self._supervisor.kill(stub, "the pool closed")

    def close_at_once(self) -> None:
        """Kills the stubs that are busy, and gives the others a moment to finalize."""
        self.close(Deadline(_HURRIED_CLOSE_S), drain=False)
