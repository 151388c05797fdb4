"""One call, from when it is made until its stub is free again."""

import math
import queue
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pbbackend._core import native
from pbbackend._util.deadline import running_time
from pbbackend.errors import BadValue, IpcError, StubTimeout
from pbbackend.pool import _metrics, messages
from pbbackend.pool._stub import Stub
from pbbackend.pool.outgoing import pack, pack_request

if TYPE_CHECKING:
    from pbbackend.pool._stub_table import StubTable

_NUMBERS = int, float
_NEVER = math.inf
_get_fields = native.context_var.get
# What `PendingCall.owner` can be, besides the id of a caller's thread. The last waits for one of the others to take it.
IO_LOOP, COPY_THREAD, NO_THREAD_YET = 0, -1, -2
EITHER_LOOP = -3  # It has been sent, and goes to its caller's event loop or the I/O loop, whichever comes first.


class PendingCall:
    """A subclass says how its caller waits. `start` and `finish` are called with the StubTable's lock held."""

    # No attribute has a default in the class: Python takes several times as long to read and write those that do.
    def __init__(
        self,
        method: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        timeout_s: float | None,
        kind: type[messages.Request] = messages.Call,
    ) -> None:
        self.ends_at = _NEVER  # When its caller stops waiting.
        if timeout_s is not None:
            if not isinstance(timeout_s, _NUMBERS) or math.isnan(timeout_s):
                raise BadValue(f"timeout_s is {timeout_s!r}, but must be a number of seconds or None")
            self.ends_at = running_time() + timeout_s
        self.method = method
        self.timeout_s = timeout_s
        self.fields: dict[str, object] = _get_fields() or {}
        self.stub: Stub | None = None
        self.pinned_to: Stub | None = None  # The only stub that may run it.
        self.is_linked = False  # It is answered on the stub's link.
        # These four are for finding deadlocks.
        self.reader: object = None  # Of a stream.
        self.waiter: object = None  # Who is blocked in it, if that one has read a stream.
        self.started_by: object = None  # The stream's reader, or the answer, that started the task that waits for it.
        self.made_in: object = None  # The answer to a stub that is blocked in it.
        self.stalled_at = _NEVER  # Since when its stub has been waiting for the stream's reader.
        self.id = 0  # Given with the stub.
        self.owner = IO_LOOP  # The one thread that may use the stub's channel. The loop leaves others' calls alone.
        self.is_awaited = True  # Its caller does nothing else until it ends.
        self.blocked_thread = 0  # The id of the thread that is blocked in the call, if one is.
        self._wakeups: queue.SimpleQueue[None] | None = None  # For that thread, once it has had to wait.
        self.queued_at = 0.0  # When it first had to wait for a stub.
        self.started_at = 0.0  # When it got its stub.
        self.kill_at = _NEVER  # When its stub has had the whole of `timeout_s`.
        self.is_unanswered = False  # It has been sent, and the stub may be at work on it.
        self.is_overdue = False  # Its stub is being killed for passing `kill_at`.
        self.is_skipped = False  # It was cancelled before its method began, so it is not what holds its stub up.
        self.is_abandoned = False  # It was interrupted while unanswered, so its stub must be replaced.
        self.is_finished = False  # Its caller has the outcome. The stub may still be at work.
        self.request = pack_request(kind, method, args, kwargs, self.fields)

    def start(self) -> None:
        """It has left the queue with a stub, and must now be sent."""
        raise NotImplementedError

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        """Gives the caller its outcome and lets go of the arguments, unless it is finished already."""
        raise NotImplementedError

    def count(self, counts: dict[str, _metrics.MethodCounts], error: BaseException | None) -> None:
        _metrics.counts_for(counts, self.method).add(error, self.queued_at, self.started_at)

    def mark_running(self) -> None:
        """In place of `start`, if the thread that made it sends it."""

    def may_start_on_main_thread(self) -> bool:
        """Whether that thread, which is this one, is ready to clear the call up after Ctrl-C."""
        return False

    def leave_to_reader(self, table: "StubTable") -> None:
        """For the thread that has sent it, and will not wait for the reply."""
        table.hand_over(self)

    def taken_over(self) -> None:
        """It was left to either loop, and the I/O loop has taken it."""

    def add_part(self, part: object, weight: int) -> None:
        raise IpcError(f"{self.method}() is not a stream, and yet was sent a part")

    @property
    def due_at(self) -> float:
        """The next deadline of a call that has been sent.

        That is the caller's own if the call waited long: killing a stub for time that was spent in the queue would
        answer overload with restarts.
        """
        if self.timeout_s is None or self.is_finished:
            return self.kill_at
        waited_s = self.kill_at - self.ends_at
        return self.ends_at if waited_s > 0.1 or waited_s > self.timeout_s / 10 else self.kill_at

    def missed_deadline(self) -> str:
        return f"{self.method}() passed its deadline of {self.timeout_s:g} s"

    def never_started(self, pool: str | None) -> StubTimeout:
        return StubTimeout(f"{self.missed_deadline()} before a stub{f' of {pool}' if pool else ''} could start it")


NO_REQUEST = pack(messages.Call, "", [], {}, {})


class BlockingCall(PendingCall):
    """Its caller's thread sends it and reads the reply, which saves waking the I/O loop and being woken by it."""

    result: Any  # This and `error` are set by `finish`.
    error: BaseException | None

    def start(self) -> None:
        if self._wakeups is not None:
            self._wakeups.put(None)

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        if not self.is_finished:
            self.result, self.error = result, error
            self.is_finished = True  # After those, because the caller reads it without the lock.
            self.request = NO_REQUEST
            if self._wakeups is not None:
                self._wakeups.put(None)

    def wait(self) -> None:
        """Blocks until it is started or finished. The first time, it only gets ready to: check, and call it again."""
        if self._wakeups is None:
            self._wakeups = queue.SimpleQueue()
        else:
            self._wakeups.get()
