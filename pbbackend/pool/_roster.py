"""Which stub stands in each of a pool's places, and which call gets it next. All of it is guarded by one lock."""

import math
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass

from pbbackend._util.deadline import Deadline
from pbbackend.errors import Error, PoolClosed, PoolFull, StubDied, StubError
from pbbackend.pool._call import Call
from pbbackend.pool._health import Health, State, StubHealth
from pbbackend.pool._stub import Stub

_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 5.0
_PROVEN_AFTER_S = 60.0  # A stub that served this long was not in a crash loop.
_SWEEP_GAP_S = 0.01  # A sweep reads the whole queue, so deadlines that are close together share one.
_CLOSED_FIRST = "the pool was closed before the call could start"


@dataclass(eq=False)
class Place:
    name: str
    stub: Stub | None = None
    start_at: float | None = 0.0  # None while a stub stands here, and after giving up.
    deaths_in_a_row: int = 0
    restarts: int = 0
    has_been_ready: bool = False
    last_death: StubError | None = None
    vacant_since: float = 0.0

    @property
    def has_failed(self) -> bool:
        return self.stub is None and self.start_at is None


def stub_names(stubs: int) -> list[str]:
    return [f"stub-{index}" for index in range(stubs)]


class Roster:
    """A stub is idle only while no call waits, so nothing overtakes the queue."""

    def __init__(self, stubs: int, *, max_restarts: int) -> None:
        self.places = [Place(name, vacant_since=time.monotonic()) for name in stub_names(stubs)]
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.is_open = True  # To new calls.
        self.is_closing = False  # No call starts any more, and no stub.
        self.is_quiet = False  # Stubs that end from now on leave no stack and no record.
        self._max_restarts = max_restarts
        self._place_named = {place.name: place for place in self.places}
        self._idle: list[Stub] = []
        self._assigned: set[Stub] = set()  # Also those that have died, until their call has noticed.
        self._queue: OrderedDict[Call, None] = OrderedDict()
        self._sweep_at = math.inf
        self._sweep_moved = threading.Condition(self.lock)

    # For calls.

    def take_if_free(self, call: Call) -> bool:
        with self.lock:
            if not (self._idle and self.is_open):
                return False
            self._assign(call)
            return True

    def enter(self, call: Call, *, max_queue: int | None) -> None:
        """The call is woken when it has a stub or is refused, which may be before this returns."""
        with self.lock:
            if not self.is_open:
                raise PoolClosed("the pool is closed")
            if self.take_if_free(call):
                call.wake()
                return
            if max_queue is not None and len(self._queue) >= max_queue and not self._has_failed():
                raise PoolFull(
                    f"no stub is free and {len(self._queue):,} calls are waiting, with max_queue={max_queue}: "
                    "try again later, or give the pool more stubs"
                )
            self._queue[call] = None
            self._queued(call)

    def enter_again(self, call: Call) -> None:
        """For a call whose stub died without having seen it. It is next."""
        with self.lock:
            self.leave(call)
            self._queue[call] = None
            self._queue.move_to_end(call, last=False)
            self._queued(call)

    def leave(self, call: Call) -> None:
        """Gives up the call's stub or its turn, if it has either. A stub that owes an answer is not offered again."""
        with self.lock:
            stub, call.stub = call.stub, None
            if stub is None:
                self._queue.pop(call, None)
            else:
                stub.busy_since = None
                self._assigned.discard(stub)
                if stub.dead.is_set():
                    stub.channel.close()
                elif not call.is_unanswered and not stub.is_leaving:
                    self._idle.append(stub)
            if self._queue:
                self._serve_queue()
            if not self.is_open:
                self.changed.notify_all()

    def _assign(self, call: Call) -> None:
        stub = call.stub = self._idle.pop()  # The last one used has the warmest caches.
        stub.busy_since, stub.caller = time.monotonic(), call.thread
        stub.receipt[0], call.is_unanswered = 0, False
        self._assigned.add(stub)

    def _queued(self, call: Call) -> None:
        if not call.thread and call.ends_at < self._sweep_at:
            self._sweep_at = call.ends_at
            self._sweep_moved.notify()
        self._serve_queue()

    def _serve_queue(self) -> None:
        while self._queue and self._idle and not self.is_closing:
            call, _ = self._queue.popitem(last=False)
            self._assign(call)
            call.wake()
        if self._queue and (self.is_closing or self._has_failed()):
            last = self.places[-1]
            for call in list(self._queue):
                if self.is_closing:
                    self._refuse(call, PoolClosed(_CLOSED_FIRST))
                else:
                    reason = f"every stub has used up its restarts. The last: {last.last_death}"
                    self._refuse(call, StubDied(reason, stub=last.name))

    def _has_failed(self) -> bool:
        return all(place.has_failed for place in self.places)

    def _refuse(self, call: Call, error: Error) -> None:
        self._queue.pop(call, None)
        call.refusal = error
        call.wake()
        self.changed.notify_all()

    def keep_deadlines(self) -> None:
        """Until the pool closes, refuses each waiting call whose time is up. Blocked callers do that themselves."""
        with self.lock:
            while not self.is_closing:
                if time.monotonic() >= self._sweep_at:
                    self._sweep()
                self._sweep_moved.wait(min(max(self._sweep_at - time.monotonic(), _SWEEP_GAP_S), 3600))

    def _sweep(self) -> None:
        now = time.monotonic()
        for call in [call for call in self._queue if call.ends_at <= now]:
            self._refuse(call, call.never_started())
        self._sweep_at = min((call.ends_at for call in self._queue), default=math.inf)

    # For whoever starts or closes the pool.

    def wait_until_started(self) -> None:
        """Raises the first failure to start."""
        with self.lock:
            while not all(place.has_been_ready for place in self.places):
                if self.is_closing:
                    raise PoolClosed("the pool was closed while it was starting")
                for place in self.places:
                    if place.has_failed and place.last_death is not None:
                        raise place.last_death
                self.changed.wait()

    def stop_admitting(self) -> None:
        with self.lock:
            self.is_open = False
            # A signal handler has interrupted this thread's own call, which cannot go on before the handler returns.
            for call in [call for call in self._queue if call.thread == threading.get_ident()]:
                self._refuse(call, PoolClosed(_CLOSED_FIRST))

    def wait_until_none_waits(self, deadline: Deadline) -> None:
        """A call that its stub has not yet taken counts as waiting: if that stub dies, it needs another."""
        thread = threading.get_ident()
        with self.lock:
            while self._queue or any(not stub.receipt[0] and stub.caller != thread for stub in self._assigned):
                if deadline.passed:
                    return
                self.changed.wait(min(deadline.left_s, _SWEEP_GAP_S))  # Nobody tells of a receipt.

    def close(self) -> None:
        """Refuses the calls that still wait."""
        with self.lock:
            self.is_open, self.is_closing = False, True
            self._serve_queue()
            self._sweep_moved.notify()
            self.changed.notify_all()

    def busy(self) -> list[Stub]:
        with self.lock:
            return [place.stub for place in self.places if place.stub and place.stub.busy_since is not None]

    # For the supervisor.

    def ready(self, stub: Stub) -> None:
        with self.lock:
            stub.ready_at = time.monotonic()
            self._place_named[stub.name].has_been_ready = True
            if not stub.is_leaving:
                self._idle.append(stub)
            self._serve_queue()
            self.changed.notify_all()

    def take_idle(self) -> list[Stub]:
        with self.lock:
            idle, self._idle = self._idle, []
            return idle

    def withdraw(self, stub: Stub) -> None:
        """For a stub that is known to be dead."""
        with self.lock:
            stub.is_leaving = True
            if stub in self._idle:
                self._idle.remove(stub)

    def plan_restart(self, place: Place, stub: Stub | None) -> float | None:
        """Counts the death. Returns the seconds until the next start, or None for never."""
        with self.lock:
            ready_at = math.inf if stub is None or stub.ready_at is None else stub.ready_at
            if (stub is not None and stub.has_answered) or time.monotonic() - ready_at > _PROVEN_AFTER_S:
                place.deaths_in_a_row = 0
            if stub is not None and stub.kill_reason is not None:  # The pool's own doing is not held against it.
                return None if self.is_closing else 0.0
            place.deaths_in_a_row += 1
            if self.is_closing or not place.has_been_ready or place.deaths_in_a_row > self._max_restarts:
                return None
            if place.deaths_in_a_row == 1:
                return 0.0
            return min(_FIRST_BACKOFF_S * 2.0 ** min(place.deaths_in_a_row - 2, 20), _MAX_BACKOFF_S)

    def vacate(self, place: Place, death: StubError | None, restart_in_s: float | None) -> None:
        with self.lock:
            stub, place.stub = place.stub, None
            place.last_death = death or place.last_death
            place.vacant_since = time.monotonic()
            place.start_at = None if restart_in_s is None else time.monotonic() + restart_in_s
            if stub is not None:
                self.withdraw(stub)
                stub.hang_up()
                stub.dead.set()
                if stub.busy_since is None:
                    stub.channel.close()
            self._serve_queue()
            self.changed.notify_all()

    def health(self) -> Health:
        with self.lock:
            return Health(tuple(map(self._health_of, self.places)), queued=len(self._queue), is_open=self.is_open)

    def _health_of(self, place: Place) -> StubHealth:
        stub = place.stub
        state: State
        if stub is not None and stub.ready_at is not None and not stub.is_leaving:
            state, since = ("idle", None) if stub.busy_since is None else ("busy", stub.busy_since)
        elif self.is_closing:
            state, since = "stopped", None
        elif place.has_failed:
            state, since = "failed", None
        else:
            state = "restarting" if place.has_been_ready else "starting"
            since = None if stub is not None and stub.is_leaving else place.vacant_since
        return StubHealth(
            name=place.name,
            state=state,
            pid=None if stub is None else stub.pid,
            busy_s=0.0 if since is None else time.monotonic() - since,
            restarts=place.restarts,
            last_death=None if place.last_death is None else str(place.last_death).partition("\n")[0],
        )
