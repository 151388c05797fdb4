"""Sends a call to its stub, and acts on what comes back.

The I/O loop does both, unless another thread would only be waiting for it, or a large copy would hold it up. That
thread then owns the call, and hands it over to the loop at anything but a reply in time.
"""

from collections.abc import Callable
from functools import partial

from pbbackend._util.deadline import running_time
from pbbackend._util.raised import Raised
from pbbackend.errors import IpcError, StubError
from pbbackend.pool import messages
from pbbackend.pool._call import COPY_THREAD, IO_LOOP, NO_THREAD_YET, PendingCall
from pbbackend.pool._event_loop import EventLoop
from pbbackend.pool._job_threads import JobThreads
from pbbackend.pool._stub import Stub
from pbbackend.pool._stub_table import StubTable
from pbbackend.pool.channel import Closed, Frame


class Exchange:
    def __init__(self, table: StubTable, loop: EventLoop, copy_threads: JobThreads) -> None:
        self._table = table
        self._loop = loop
        self._copy_threads = copy_threads

    # For the thread that owns the call. After an exception, it must abandon the call.

    def send(self, call: PendingCall, and_receive: bool) -> None:
        """Returns when the call is finished or handed over. Only with `and_receive` does it wait for the reply."""
        stub = call.stub
        assert stub is not None
        channel, now = stub.channel, 0.0
        encoded = channel.encode(call.request, call.id)
        if call.timeout_s is not None:
            if (now := running_time()) >= call.ends_at:
                self._table.finish(call, error=call.never_started(self._table.name))
                return
            call.kill_at = now + call.timeout_s
            if and_receive and call.kill_at < self._loop.next_check_at:
                with self._table.lock:
                    self._loop.check_at(call.kill_at)  # The loop notices a suspension only while it has a timer.
        call.is_unanswered = True
        try:
            channel.send(encoded)
            if and_receive and (call.timeout_s is None or channel.wait(call.due_at - now)):
                self._handle(call, stub, channel.receive())
                return
        except Closed:
            pass
        self._table.hand_over(call)

    def _handle(self, call: PendingCall, stub: Stub, frame: Frame) -> None:
        """Acts on each kind of message that a stub can send about a call."""
        if frame.call_id != call.id:
            raise IpcError(f"{stub.name} answered call {frame.call_id} while it had call {call.id}")
        stub.has_answered, call.is_unanswered = True, False
        if frame.kind is messages.Result:
            (value,) = stub.channel.decode_fields(frame)
            self._table.finish(call, value)
        elif isinstance(message := stub.channel.decode(frame), messages.Failure):
            raised = Raised(*message.raised)
            error = raised.as_error(StubError, f"{call.method}() on {stub.name} raised {raised}", stub=stub.name)
            if error.traceback:
                error.add_note(f"\nIn {stub.name}:\n{error.traceback}")
            self._table.finish(call, error=error)
        else:
            raise IpcError(f"{stub.name} answered {call.method}() with {frame.kind.__name__}")

    # For calls that the I/O loop owns.

    def send_soon(self, call: PendingCall) -> None:
        """Returns at once, on any thread. Needs the table's lock."""
        if call.request.is_slow_to_copy:
            call.owner = NO_THREAD_YET
            self._copy_threads.run(partial(self._take_and_send, call, COPY_THREAD))
        elif call.owner == IO_LOOP:
            self._loop.post(partial(self._send_on_loop, call, call.id))
        else:
            call.owner = NO_THREAD_YET
            self._loop.post(partial(self._take_and_send, call, IO_LOOP))

    def _take_and_send(self, call: PendingCall, owner: int) -> None:
        with self._table.lock:
            if call.owner != NO_THREAD_YET:  # Its caller was interrupted, and has withdrawn it.
                return
            call.owner = owner
        self._or_abandon(self.send, call, owner == COPY_THREAD)

    def _send_on_loop(self, call: PendingCall, call_id: int) -> None:
        if call.stub is not None and call.id == call_id:  # Or its stub has died since, and it is in the queue again.
            self._or_abandon(self.send, call, False)

    def receive_on_loop(self, stub: Stub) -> None:
        """Handles the reply, if there is one for the loop to read. Raises Closed if none can come."""
        call = stub.call
        if call is None or call.owner != IO_LOOP or not call.is_unanswered or call.is_overdue or call.is_abandoned:
            return
        if (frame := stub.channel.receive_now()) is None:
            self._loop.watch_again(stub.channel.socket.fileno())
        elif frame.is_slow_to_copy:
            call.owner = COPY_THREAD
            self._copy_threads.run(partial(self._or_abandon, self._handle, call, stub, frame))
        else:
            self._or_abandon(self._handle, call, stub, frame)

    def _or_abandon(self, step: Callable[..., None], call: PendingCall, *args: object) -> None:
        try:
            step(call, *args)
        except BaseException as error:
            self._table.abandon(call, error)
