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

    def announce(self, stub: Stub) -> None:
        if self.listener is not None and not stub.is_announced:
            stub.is_announced = True
            if self.listener.on_ready is not None:
                self.listener.queue.put(self.listener.on_ready, stub)

    def on_gone(self, stub: Stub) -> None:
        if self.listener is not None and self.listener.on_death is not None and stub.is_announced:
            self.listener.queue.put(self.listener.on_death, stub, stub.error(StubDied))
