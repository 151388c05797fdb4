"""The pool as federations and the model server use it."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from pbbackend._util.deadline import Deadline
from pbbackend.pool._call import BlockingCall, PendingCall
from pbbackend.pool._dispatcher import open_dispatchers
from pbbackend.pool._future import FutureCall
from pbbackend.pool._pool import StubPool, on_a_thread

_Call = TypeVar("_Call", bound=PendingCall)


class ManagedPool(StubPool):
    """A pool whose start is in two steps: `launch` returns at once, and `started` gives a future to wait on.

    For `run` and `begin` the queue has no limit, and `timeout_s` counts from when a stub takes the call.
    """

    def launch(self) -> Self:
        """Calls may be made from here on."""
        self._launch()
        return self

    def started(self) -> Future[None]:
        """Done once every stub has initialized, or one cannot."""
        return on_a_thread(self._running_dispatcher().table.wait_until_started)

    def run(self, method: str, args: Sequence[object], *, timeout_s: float | None = None) -> Any:
        call = _untimed_while_queued(BlockingCall(method, args, {}, timeout_s))
        return self._running_dispatcher().call(call, max_queue=None)

    def begin(self, method: str, args: Sequence[object] = (), *, timeout_s: float | None = None) -> Future[Any]:
        call = _untimed_while_queued(FutureCall(method, args, {}, timeout_s))
        return self._running_dispatcher().submit(call, max_queue=None)

    def has_stubs(self) -> bool:
        return any(stub.state not in ("failed", "stopped") for stub in self.health().stubs)

    def mute_deaths(self) -> None:
        """Stubs that end from now on leave no stack and no record: the caller reports the cause itself."""
        self._running_dispatcher().mute_deaths()

    def abort(self) -> None:
        self.mute_deaths()
        self._close_at_once()


def flush_open_pools(deadline: Deadline) -> bool:
    """Flushes every pool of this process. False if time ran out."""
    results = [dispatcher.flush(deadline) for dispatcher in open_dispatchers.copy()]
    return not any(flushed.timed_out for flushed in results)


def _untimed_while_queued(call: _Call) -> _Call:
    call.ends_at = math.inf
    return call
