"""What a pool needs of a hub, and the same for a hub that runs in another process."""

from typing import Protocol

from pbbackend._util.deadline import Deadline
from pbbackend.log import _styles
from pbbackend.log._logger import Logger, make_logger
from pbbackend.log._remote_flush import flush_remotely
from pbbackend.log._results import Flushed
from pbbackend.log._route import Route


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
        return connection is not None and connection.control.is_live()

    def get_logger(self, name: str) -> Logger:
        return make_logger(self.route, name)

    def recent_lines(self, pid: int, *, timeout_s: float) -> str:
        """The last few records of a process, read from its ring at once. Empty if a new writer has taken the ring."""
        connection = self.route.connection()
        return "" if connection is None else str(connection.recent(self.name, pid, _styles.TEXT))

    def flush(self, *, timeout_s: float | None = 30.0) -> Flushed:
        """Waits until the hub's sinks have all that any process logged before this call."""
        connection = self.route.connection()
        return Flushed() if connection is None else flush_remotely(connection.control, Deadline(timeout_s))

    def close(self, *, timeout_s: float | None = 30.0) -> Flushed:
        """Leaves the hub open, and waits for nothing: every record is already in the hub's rings."""
        return Flushed()
