"""The pool as federations and the model server use it."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pbbackend._util.deadline import Deadline
from pbbackend.errors import StubDied
from pbbackend.log.fields import current_fields
from pbbackend.pool import messages
from pbbackend.pool._asyncio_calls import LoopCall, OnDone
from pbbackend.pool._call import BlockingCall, PendingCall
from pbbackend.pool._dispatcher import open_dispatchers
from pbbackend.pool._future import FutureCall, wait_for
from pbbackend.pool._loop_queue import LoopQueue
from pbbackend.pool._on_a_thread import on_a_thread
from pbbackend.pool._parent_methods import caller
from pbbackend.pool._pool import StubPool
from pbbackend.pool._stub import NotStarted, Phase, Stub
from pbbackend.pool._watcher import Listener
from pbbackend.pool.outgoing import pack_request

if TYPE_CHECKING:
    import asyncio

__all__ = ["LoopCall", "ManagedPool", "NotStarted", "Stub", "calling_stub", "flush_open_pools"]

_Call = TypeVar("_Call", bound=PendingCall)


class ManagedPool(StubPool):
    """A pool whose start is in two steps: `launch` returns at once, and `started` gives a future to wait on.

    For the calls that this class adds, the queue has no limit, and `timeout_s` counts from when a stub takes the call.
    A `Stub` stands for one process, and has its `name` and `pid`. A call that is given one waits for it and never moves
    to another: it gets NotStarted if that stub dies first.
    """

    def launch(self) -> Self:
        """Calls may be made from here on."""
        self._launch()
        return self

    def started(self) -> Future[None]:
        """Done once every stub has initialized, or one cannot."""
        return on_a_thread(self._running_dispatcher().wait_until_started)

    def run(self, method: str, args: Sequence[object], *, timeout_s: float | None = None) -> Any:
        if self._concurrency > 1:
            return wait_for(self.begin(method, args, timeout_s=timeout_s))
        call = _untimed_while_queued(BlockingCall(method, args, {}, timeout_s))
        return self._running_dispatcher().call(call, max_queue=None)

    def begin(self, method: str, args: Sequence[object] = (), *, timeout_s: float | None = None) -> Future[Any]:
        """Another thread sends it, so that Ctrl-C cannot cut the message short and cost the stub its life."""
        call = _untimed_while_queued(FutureCall(method, args, {}, timeout_s))
        return self._running_dispatcher().submit(call, max_queue=None, may_send_here=False)

    def attach(
        self,
        loop: "asyncio.AbstractEventLoop",
        *,
        on_ready: Callable[[Stub], object] | None = None,
        on_death: Callable[[Stub, StubDied], object] | None = None,
    ) -> None:
        """From now on, that loop runs the parent's `async` methods, what stubs `tell` it, and these two functions.

        `on_ready` is called for each stub that takes calls. `on_death` follows, after all that the stub told and after
        the outcomes of its calls, and before `on_ready` for its replacement.
        """
        with self._lock:
            self._listener = Listener(LoopQueue(loop), on_ready, on_death)
            if self._dispatcher is not None:
                self._dispatcher.attach(self._listener)

    def begin_on_loop(
        self,
        method: str,
        args: Sequence[object],
        on_done: OnDone,
        *,
        timeout_s: float | None = None,
        stub: Stub | None = None,
    ) -> LoopCall:
        """The quickest call from an event loop. `on_done(result, error)` runs on it later, when the stub is free."""
        import asyncio

        call = LoopCall(method, args, {}, timeout_s)
        call.ends_at, call.pinned_to = math.inf, stub
        self._running_dispatcher().begin_on_loop(call, asyncio.get_running_loop(), on_done, None)
        return call

    async def arun(
        self, method: str, args: Sequence[object] = (), *, timeout_s: float | None = None, stub: Stub | None = None
    ) -> Any:
        call = _untimed_while_queued(LoopCall(method, args, {}, timeout_s))
        call.pinned_to = stub
        return await self._await_call(call, None)

    def tell(self, stub: Stub, method: str, args: Sequence[object] = ()) -> None:
        """Has the stub run the method at once, on another thread than its calls. It never blocks, and has no answer."""
        request = pack_request(messages.Tell, method, args, {}, current_fields())
        with self._running_dispatcher().table.lock:
            if stub.phase not in (Phase.EXITED, Phase.REMOVED):
                stub.post(request, 0)

    def kill(self, stub: Stub, reason: str) -> None:
        """Ends the stub with its stack in the log, as a deadline does, unless it has died. It returns at once."""
        self._running_dispatcher().supervisor.kill_soon([stub], reason)

    def has_stubs(self) -> bool:
        return any(stub.state not in ("failed", "stopped") for stub in self.health().stubs)

    def mute_deaths(self) -> None:
        """Stubs that end from now on leave no stack and no record: the caller reports the cause itself."""
        self._running_dispatcher().supervisor.mute_deaths()

    def abort(self) -> None:
        self.mute_deaths()
        self._close_at_once()


def calling_stub() -> Stub | None:
    """In a method of a pool's `parent`, the stub that called it."""
    return caller.get()


def flush_open_pools(deadline: Deadline) -> bool:
    """Flushes every pool of this process. False if time ran out."""
    results = [dispatcher.flush(deadline) for dispatcher in open_dispatchers.copy()]
    return not any(flushed.timed_out for flushed in results)


def _untimed_while_queued(call: _Call) -> _Call:
    call.ends_at = math.inf
    return call
