"""The pool as federations and the model server use it."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Self

from pbbackend.pool._call import Call
from pbbackend.pool._pool import StubPool, on_a_thread


class ManagedPool(StubPool):
    """It is launched now and waited for later.

    For `run` and `begin` the queue has no limit, and `timeout_s` counts from when a stub takes the call.
    """

    def launch(self) -> Self:
        """Calls may be made from here on."""
        self._launch()
        return self

    def started(self) -> Future[None]:
        """Done once every stub has initialized, or one cannot."""
        return on_a_thread(self._started().roster.wait_until_started)

    def run(self, method: str, args: Sequence[object], *, timeout_s: float | None = None) -> Any:
        return self._started().call(_untimed_while_queued(method, args, timeout_s), max_queue=None)

    def begin(self, method: str, args: Sequence[object] = (), *, timeout_s: float | None = None) -> Future[Any]:
        return self._started().submit(_untimed_while_queued(method, args, timeout_s), max_queue=None)

    def has_stubs(self) -> bool:
        return any(stub.state not in ("failed", "stopped") for stub in self.health().stubs)

    def mute_deaths(self) -> None:
        """Stubs that end from now on leave no stack and no record: the cause is told elsewhere."""
        self._started().roster.is_quiet = True

    def abort(self) -> None:
        self.mute_deaths()
        self._close_at_once()


def _untimed_while_queued(method: str, args: Sequence[object], timeout_s: float | None) -> Call:
    call = Call(method, args, {}, timeout_s)
    call.ends_at = math.inf
    return call
