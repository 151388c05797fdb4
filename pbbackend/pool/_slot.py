"""A named position in a pool, which one stub after another fills, and the rule for when to restart it."""

import math
import time
from dataclasses import dataclass, field

from pbbackend._util.deadline import running_time
from pbbackend.errors import StubError
from pbbackend.pool._health import State, StubHealth
from pbbackend.pool._stub import Phase, Stub

_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 5.0
_MAX_SHORTAGE_BACKOFF_S = 2.0
_STABLE_AFTER_S = 60.0  # A stub that served this long was not in a crash loop.


def stub_name(pool: str | None, index: int) -> str:
    return f"{pool or 'stub'}-{index}"


def stub_names(pool: str | None, stubs: int) -> list[str]:
    return [stub_name(pool, index) for index in range(stubs)]


def pool_title(pool: str | None) -> str:
    """How messages refer to the pool."""
    return "the pool" if pool is None else f"the pool {pool}"


@dataclass(eq=False)
class Slot:
    """Only the I/O loop changes it."""

    name: str
    max_restarts: int
    stub: Stub | None = None
    start_at: float = 0.0  # Infinite unless it is waiting to start a stub.
    empty_since: float = field(default_factory=time.monotonic)
    deaths_in_a_row: int = 0
    shortages_in_a_row: int = 0  # Starts that failed for lack of descriptors, memory or processes.
    restarts: int = 0
    has_been_ready: bool = False
    has_failed: bool = False  # It gets no more stubs.
    is_retiring: bool = False  # The pool has been made smaller. It leaves the table once it is empty.
    last_death: StubError | None = None

    def set_retiring(self, is_retiring: bool) -> None:
        self.is_retiring = is_retiring
        if self.stub is not None:
            self.stub.is_retiring = is_retiring

    def count_death(self) -> float | None:
        """Returns the seconds to wait before the next start, or None for never."""
        if (stub := self.stub) is not None:
            if stub.has_answered or running_time() - stub.ready_at > _STABLE_AFTER_S:
                self.deaths_in_a_row = 0
            if stub.kill_reason is not None and stub.ready_at < math.inf:  # Killed for a call, which does not count.
                return 0.0
        self.deaths_in_a_row += 1
        if not self.has_been_ready or self.deaths_in_a_row > self.max_restarts:
            return None
        if self.deaths_in_a_row == 1:
            return 0.0
        return min(_FIRST_BACKOFF_S * 2.0 ** min(self.deaths_in_a_row - 2, 20), _MAX_BACKOFF_S)

    def count_shortage(self) -> float:
        """Returns the seconds to wait before the next start."""
        self.shortages_in_a_row += 1
        return min(_FIRST_BACKOFF_S * self.shortages_in_a_row, _MAX_SHORTAGE_BACKOFF_S)

    def health(self, *, is_closing: bool) -> StubHealth:
        stub = self.stub
        state: State
        if self.is_retiring and not is_closing:
            state, since = "retiring", None
        elif stub is not None and stub.phase is Phase.SERVING:
            state, since = ("busy", next(iter(stub.calls.values())).started_at) if stub.calls else ("idle", None)
        elif is_closing:
            state, since = "stopped", None
        elif self.has_failed:
            state, since = "failed", None
        else:
            state = "restarting" if self.has_been_ready else "starting"
            since = self.empty_since if stub is None or stub.phase is Phase.STARTING else None
        return StubHealth(
            name=self.name,
            state=state,
            pid=None if stub is None else stub.pid,
            busy_s=0.0 if since is None else time.monotonic() - since,
            restarts=self.restarts,
            last_death=None if self.last_death is None else str(self.last_death).partition("\n")[0],
        )
