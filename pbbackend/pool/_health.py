"""What `StubPool.health` returns."""

from dataclasses import dataclass
from typing import Literal

State = Literal["starting", "idle", "busy", "restarting", "failed", "retiring", "stopped"]


@dataclass(frozen=True)
class StubHealth:
    name: str
    state: State  # "failed" has used up its restarts.
    pid: int | None
    busy_s: float  # How long the call in progress has run, or how long the stub has been starting.
    restarts: int
    last_death: str | None  # The cause, in one line.


@dataclass(frozen=True)
class Health:
    """True while the pool takes calls and every stub is idle or busy, but for those that `resize` is retiring."""

    stubs: tuple[StubHealth, ...]
    queued: int  # Calls that are waiting for a stub.
    is_open: bool  # False before the start, and from the moment that closing begins.

    @property
    def ready(self) -> int:
        """How many stubs are idle or busy."""
        return sum(stub.state in ("idle", "busy") for stub in self.stubs)

    def __bool__(self) -> bool:
        return self.is_open and self.ready == sum(stub.state != "retiring" for stub in self.stubs)
