"""Tells an event loop of each stub that begins to take calls, and of its death."""

from collections.abc import Callable
from typing import NamedTuple

from pbbackend.errors import StubDied
from pbbackend.pool._loop_queue import LoopQueue
from pbbackend.pool._stub import Stub


class Listener(NamedTuple):
    queue: LoopQueue
    on_ready: Callable[[Stub], object] | None
    on_death: Callable[[Stub, StubDied], object] | None


class Watcher:
    """Its methods need the table's lock."""

    def __init__(self, listener: Listener | None) -> None:
        self.listener = listener
        # By name, the oldest first. A dead stub stays until its calls have ended, which a long copy can delay.
        self._stubs: dict[str, list[Stub]] = {}

    def announce(self, stub: Stub) -> None:
        if self.listener is not None and stub not in (stubs := self._stubs.setdefault(stub.name, [])):
            stubs.append(stub)
            if len(stubs) == 1:
                self._tell_ready(stub)

    def on_gone(self, stub: Stub) -> None:
        if self.listener is None or stub not in (stubs := self._stubs.get(stub.name, [])):
            return
        is_known = stub is stubs[0]
        stubs.remove(stub)
        if is_known and self.listener.on_death is not None:
            self.listener.queue.put(self.listener.on_death, stub, stub.error(StubDied))
        if is_known and stubs:
            self._tell_ready(stubs[0])

    def _tell_ready(self, stub: Stub) -> None:
        if self.listener is not None and self.listener.on_ready is not None:
            self.listener.queue.put(self.listener.on_ready, stub)
