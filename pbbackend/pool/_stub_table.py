"""A pool's stubs, the queue of calls, and which call has which stub. One lock guards all of it."""

import math
import threading

from pbbackend._util.deadline import running_time
from pbbackend.errors import StubDied, StubTimeout
from pbbackend.pool import messages
from pbbackend.pool._call import COPY_THREAD, EITHER_LOOP, IO_LOOP, PendingCall
from pbbackend.pool._call_queue import TICK_S, CallQueue
from pbbackend.pool._stub import NotStarted, Phase, Stub
from pbbackend.pool.outgoing import pack_likely_plain

_SERVING, _REMOVED = Phase.SERVING, Phase.REMOVED  # Looking up an enum's member is slow.
_CANCEL = pack_likely_plain(messages.Cancel)


class StubTable(CallQueue):
    """Adds what happens to a call once it has a stub."""

    # Passing a call that has been sent from one thread to another.

    def hand_over(self, call: PendingCall) -> None:
        """The call's owner leaves the rest to the I/O loop: the reply, the deadline or the stub's death."""
        with self.lock:
            if (stub := call.stub) is None:
                return
            call.owner = IO_LOOP
            if stub.phase is _REMOVED:
                self.end_call_of_dead(stub, call)
                return
            if not call.is_linked:
                self.loop.watch_again(stub.channel.socket.fileno())
            if call.is_abandoned or stub.phase is not _SERVING:
                self.loop.check_at(0)
            elif call.timeout_s is not None:
                self.loop.check_at(call.due_at)

    def offer_to_either_loop(self, call: PendingCall) -> bool:
        """False if it cannot wait for a tick. Needs the lock."""
        if call.stub is None or call.stub.phase is not _SERVING:
            return False
        if call.timeout_s is not None and call.due_at < running_time() + 3 * TICK_S:
            return False
        call.owner, self.has_offered = EITHER_LOOP, True
        if not self.is_ticking:
            self.loop.check_at(0)
            self.is_ticking = True
        return True

    # Ending a call.

    def finish(self, call: PendingCall, result: object = None, error: BaseException | None = None) -> None:
        """Frees the stub first, so that the caller finds it free."""
        with self.lock:
            stub = call.stub
            self.release(call)
            if error is not None or call.queued_at or call.is_finished or call.method not in self.counts:
                self.settle(call, result, error)
            else:
                call.finish(result, None)
                self.counts[call.method].durations.add_since(call.started_at)
            if stub is not None and stub.phase is _REMOVED:
                self._forget_if_done(stub)

    def release(self, call: PendingCall) -> None:
        """Takes the call off its stub or out of the queue, if it is in either. Needs the lock."""
        if (stub := call.stub) is not None:
            del stub.calls[call.id]
            call.stub, call.owner, self._last_used = None, IO_LOOP, stub
            if stub.is_retiring:
                self.loop.check_at(0)
        if self.queue:
            self.queue.pop(call, None)
            self.serve_queue()
        if not self.is_open:
            self.changed.notify_all()

    def cancel(self, call: PendingCall, error: BaseException) -> None:
        """Ends the call for its caller, and may be repeated. Its stub is told, and stays busy until it answers."""
        with self.lock:
            if (stub := call.stub) is None:
                self.finish(call, error=error)
            else:
                stub.post(_CANCEL, call.id)
                self.settle(call, error=error)

    def abandon(self, call: PendingCall, error: BaseException) -> None:
        """Ends a call that met an exception at any step. If its stub may be at work on it, that stub is replaced."""
        with self.lock:
            if call.stub is not None and call.is_unanswered:
                call.is_abandoned = True
                self.settle(call, error=error)
                self.hand_over(call)
                return
            if call.stub is not None and call.owner == threading.get_ident() and not call.is_linked:
                call.stub.channel.discard_received()
            self.finish(call, error=error)

    def leave(self, call: PendingCall) -> None:
        """For the thread that made the call, after an interrupt at any step. It may be repeated."""
        with self.lock:
            if not call.id and call not in self.queue:  # It was refused, which under overload must stay cheap.
                return
            is_passed_on = call.stub is not None and not call.blocked_thread
            if is_passed_on and call.is_linked and call.owner in (IO_LOOP, COPY_THREAD):
                self.cancel(call, InterruptedError())
            elif is_passed_on and call.owner in (IO_LOOP, EITHER_LOOP):
                self.hand_over(call)  # A future's call goes on. The interrupt may have cut its hand-over short.
            elif call.owner != COPY_THREAD:
                self.abandon(call, InterruptedError())
            self.loop.check_at(0)  # For whatever else the interrupt kept this thread from asking of the loop.

    def leave_all(self, thread: int) -> None:
        """Like `leave`, for an event loop's thread, which may have been handling any of its calls."""
        with self.lock:
            for call in [call for stub in self.stubs for call in stub.calls.values() if call.owner == thread]:
                self.abandon(call, InterruptedError())
            self.loop.check_at(0)

    # Dead stubs. These need the lock.

    def end_call_of_dead(self, stub: Stub, call: PendingCall) -> None:
        """Fails the call of a stub that is dead or being killed, or retries it if it never ran."""
        if call.owner != IO_LOOP or call.stub is not stub:
            return
        has_exited = stub.phase in (Phase.EXITED, Phase.REMOVED)
        if call.is_overdue:
            report = stub.exit_report or f"{stub.name} is being killed because {call.missed_deadline()}"
            self.finish(call, error=StubTimeout(report, stub=stub.name))
        elif call.is_finished or not has_exited or self.was_taken(stub, call):
            self.finish(call, error=stub.error(StubDied))
        elif call.pinned_to is not None:
            self.finish(call, error=stub.error(NotStarted))
        elif call.blocked_thread in self.closing_threads:
            self.finish(call, error=self.closed_first())
        else:
            del stub.calls[call.id]
            call.stub, call.is_unanswered, call.kill_at, call.started_at = None, False, math.inf, 0.0
            self.enqueue(call, is_next=True)
            self._forget_if_done(stub)

    def end_calls_of_dead(self, stub: Stub) -> None:
        for call in list(reversed(stub.calls.values())):  # Each that is retried goes to the front of the queue.
            self.end_call_of_dead(stub, call)

    def was_taken(self, stub: Stub, call: PendingCall) -> bool:
        return (stub.channel if self.concurrency == 1 else stub.link.channel).was_taken(call.id)

    def remove(self, stub: Stub) -> None:
        """For a stub whose death has been logged."""
        stub.phase = Phase.REMOVED
        stub.channel.shut_down()
        for call in [call for call in self.queue if call.pinned_to is stub]:
            self.refuse(call, stub.error(NotStarted))
        self.end_calls_of_dead(stub)
        self._forget_if_done(stub)

    def _forget_if_done(self, stub: Stub) -> None:
        if stub.phase is _REMOVED and not stub.calls and stub in self.stubs:
            stub.channel.close()
            self.stubs = [other for other in self.stubs if other is not stub]
            if self.on_gone is not None:
                self.on_gone(stub)
