"""What a pool needs of a hub, and the same for a hub that runs in another process."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from pbbackend._core import native
from pbbackend._util.deadline import Deadline
from pbbackend.errors import IpcError
from pbbackend.ipc import shm
from pbbackend.log import _styles
from pbbackend.log._logger import Logger, make_logger
from pbbackend.log._results import Flushed
from pbbackend.log._route import Route

POLL_S = 0.002


class PoolHub(Protocol):
    """The hub that a pool's stubs write to. A LogHub is one."""

    @property
    def name(self) -> str: ...
    @property
    def route(self) -> Route: ...
    @property
    def is_open(self) -> bool: ...
    def get_logger(self, name: str) -> Logger: ...
    def recent_lines(self, pid: int, *, timeout_s: float) -> str: ...
    def flush(self, *, timeout_s: float | None = 30.0) -> Flushed: ...
    def close(self, *, timeout_s: float | None = 30.0) -> Flushed: ...


class AttachedHub:
    """A PoolHub that another process runs, and that `route` leads to."""

    def __init__(self, name: str, route: Route) -> None:
        self.name = name
        self.route = route

    @property
    def is_open(self) -> bool:
        connection = self.route.connection()
        return connection is not None and not connection.control.native.is_closed() and connection.control.has_owner()

    def get_logger(self, name: str) -> Logger:
        return make_logger(self.route, name)

    def recent_lines(self, pid: int, *, timeout_s: float) -> str:
        """The last few records of a process, read from its ring at once. Empty if a new writer has taken the ring."""
        connection = self.route.connection()
        return "" if connection is None else str(connection.recent(self.name, pid, _styles.TEXT))

    def flush(self, *, timeout_s: float | None = 30.0) -> Flushed:
        """Waits until the hub's files hold all that any process logged before this call."""
        deadline, connection = Deadline(timeout_s), self.route.connection()
        if connection is None:
            return Flushed()
        for positions, published in self._backlogs(connection):
            while positions()[0] < published:
                if deadline.passed or not connection.control.has_owner():
                    return Flushed(timed_out=positions()[0] < published)
                time.sleep(POLL_S)
        return Flushed()

    def _backlogs(self, connection: Any) -> list[tuple[Callable[[], tuple[int, int]], int]]:
        """For each ring, a call that gives its positions, and the bytes published so far."""
        backlogs: list[tuple[Callable[[], tuple[int, int]], int]] = []
        for slot in filter(connection.control.native.has_ring, range(native.MAX_SLOTS)):
            try:
                ring = shm.open_existing(f"{self.name}.{slot}", "writer", native.WRITER_OVERHEAD)
            except IpcError:  # The hub has emptied and removed it, or it is another user's.
                continue
            positions = partial(connection.positions, ring)
            backlogs.append((positions, positions()[1]))
        return backlogs

    def close(self, *, timeout_s: float | None = 30.0) -> Flushed:
        """Leaves the hub open, and waits for nothing: every record is already in the hub's rings."""
        return Flushed()
