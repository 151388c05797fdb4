"""Sends a call to its stub, and acts on what comes back.

The I/O loop does both, unless another thread would only be waiting for it, or a large copy would hold it up. That
thread then owns the call, and hands it over to the loop at anything but a reply in time. What comes back on a link is
handled by the link's own thread.
"""

from collections.abc import Callable
from functools import partial

from pbbackend._util.deadline import running_time
from pbbackend._util.raised import Raised
from pbbackend.errors import IpcError
from pbbackend.pool import messages
from pbbackend.pool._call import COPY_THREAD, IO_LOOP, NO_THREAD_YET, PendingCall
from pbbackend.pool._job_threads import JobThreads
from pbbackend.pool._streams import weight_of
from pbbackend.pool._stub import Stub
from pbbackend.pool._stub_table import StubTable
from pbbackend.pool.channel import Frame
from pbbackend.pool.sockets import Closed


class Exchange:
    def __init__(self, table: StubTable, copy_threads: JobThreads) -> None:
        self._table = table
        self._loop = table.loop
        self._copy_threads = copy_threads

    # For the thread that owns the call. After an exception, it must abandon the call.

    def send(self, call: PendingCall, and_receive: bool) -> None:
        """Returns when the call is finished or handed over. Only with `and_receive` does it wait for the reply."""
        stub, request = call.stub, call.request
        assert stub is not None
        if call.is_finished:  # It has been cancelled. Read after `request`, which `finish` drops later.
            self._table.finish(call)
            return
        channel, now = stub.channel, 0.0
        encoded = channel.encode(request, call.id)
        if call.timeout_s is not None:
            if (now := running_time()) >= call.ends_at:
                self._table.finish(call, error=call.never_started(self._table.name))
                return
            call.kill_at = now + call.timeout_s
            if and_receive and call.kill_at < self._loop.next_check_at:
                self._loop.check_at(call.kill_at)  # The loop notices a suspension only while it has a timer.
        call.is_unanswered = True
        try:
            channel.send(encoded)
            if not and_receive:
                call.leave_to_reader(self._table)
                return
            channel.spin()
            if call.timeout_s is None or channel.wait(call.due_at - now):
                self._handle(call, stub, channel.receive())
                return
        except Closed:
            pass
        self._table.hand_over(call)

    def receive(self, call: PendingCall, stub: Stub) -> bool:
        """For a loop's thread. False if no reply has arrived. Raises Closed if none can."""
        if (frame := stub.channel.receive_now()) is None:
            return False
        if frame.is_slow_to_copy:
            call.owner = COPY_THREAD
            self._copy_threads.run(partial(self.or_abandon, self._handle, call, stub, frame))
        else:
            self.or_abandon(self._handle, call, stub, frame)
        return True

    def _handle(self, call: PendingCall, stub: Stub, frame: Frame) -> None:
        if frame.call_id != call.id:
            raise IpcError(f"{stub.name} answered call {frame.call_id} while it had call {call.id}")
        stub.has_answered, call.is_unanswered = True, False
        (value,) = stub.channel.decode_fields(frame)
        if frame.kind is messages.Result:
            self._table.finish(call, value)
        else:
            self._table.finish(call, error=_failure(call, stub, frame, value))

    def or_abandon(self, step: Callable[..., None], call: PendingCall, *args: object) -> None:
        try:
            step(call, *args)
        except Exception as error:
            self._table.abandon(call, error)

    # For calls that the I/O loop owns.

    def send_soon(self, call: PendingCall) -> None:
        """Returns at once, on any thread. Needs the table's lock, since the call got its stub."""
        if self._table.concurrency > 1:
            self._send_on_link(call)
        elif call.request.is_slow_to_copy:
            call.owner = NO_THREAD_YET
            self._copy_threads.run(partial(self._take_and_send, call, COPY_THREAD))
        else:
            call.owner = NO_THREAD_YET
            self._loop.post(partial(self._take_and_send, call, IO_LOOP))

    def _take_and_send(self, call: PendingCall, owner: int) -> None:
        with self._table.lock:
            if call.owner != NO_THREAD_YET:  # Its caller was interrupted, and has withdrawn it.
                return
            call.owner = owner
        self.or_abandon(self.send, call, owner == COPY_THREAD and not call.is_linked)

    def receive_on_loop(self, stub: Stub) -> None:
        """Handles the reply, if there is one for the loop to read. Raises Closed if none can come."""
        with self._table.lock:
            call = next(iter(stub.calls.values()), None)
            if call is None or call.owner != IO_LOOP or call.is_linked or not call.is_unanswered:
                return
        if not call.is_overdue and not call.is_abandoned and not self.receive(call, stub):
            self._loop.watch_again(stub.channel.socket.fileno())

    # For calls on a link.

    def _send_on_link(self, call: PendingCall) -> None:
        assert call.stub is not None
        call.is_linked = True
        if call.timeout_s is not None:
            if (now := running_time()) >= call.ends_at:
                self._loop.post(partial(self._table.finish, call, error=call.never_started(self._table.name)))
                return
            call.ends_at = min(call.ends_at, now + call.timeout_s)
            call.kill_at = now + call.timeout_s + self._table.grace_s
        call.is_unanswered, call.owner = True, IO_LOOP
        call.stub.post(call.request, call.id, partial(self._on_sent, call.stub, call.id))
        if call.timeout_s is not None:
            self._loop.check_at(call.ends_at)

    def _on_sent(self, stub: Stub, call_id: int, error: Exception | None) -> None:
        if error is not None:
            with self._table.lock:
                if (call := stub.calls.get(call_id)) is not None:
                    self._table.finish(call, error=error)

    def on_link_frame(self, stub: Stub, frame: Frame) -> None:
        if frame.kind is messages.Skipped:
            if (call := stub.calls.get(frame.call_id)) is not None:
                call.is_skipped = True
            return
        value, error = None, None
        try:
            (value,) = stub.link.channel.decode_fields(frame)
        except Exception as failure:
            error = failure
        with self._table.lock:
            if (call := stub.calls.get(frame.call_id)) is None or call.is_overdue:
                return
            stub.has_answered = True
            try:
                if error is not None:
                    raise error
                if frame.kind is messages.Part:
                    call.add_part(value, weight_of(frame.fits_frame))
                    return
                error = None if frame.kind is messages.Result else _failure(call, stub, frame, value)
            except Exception as failure:
                error = failure
            if frame.kind is messages.Part:
                assert error is not None
                self._table.cancel(call, error)
            else:
                call.is_unanswered = False
                self._table.finish(call, value if error is None else None, error)


def _failure(call: PendingCall, stub: Stub, frame: Frame, raised: object) -> Exception:
    if frame.kind is not messages.Failure or not isinstance(raised, tuple):
        return IpcError(f"{stub.name} answered {call.method}() with {frame.kind.__name__}")
    return Raised(*raised).as_failed_call(call.method, stub.name, stub=stub.name)
