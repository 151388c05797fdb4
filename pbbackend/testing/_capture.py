"""Capturing the records of this process and all that it starts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pbbackend as pb
from pbbackend._util.deadline import Deadline
from pbbackend.log.routing import is_installed, text_line
from pbbackend.pool.managed import flush_open_pools
from pbbackend.testing._collector import Collector

_FLUSH_S = 60.0


class CapturedLog:
    """Each read first waits for all that any process has logged, and all that this process's stubs have printed."""

    def __init__(self, hub: pb.LogHub, collector: Collector) -> None:
        self.hub = hub
        self._collector = collector
        self._cleared = 0

    @property
    def records(self) -> list[pb.Record]:
        """A new list. Raises HubError, and never returns a part, if some records could not be had."""
        if self.hub.is_open:
            deadline = Deadline(_FLUSH_S)
            if not flush_open_pools(deadline):
                raise pb.HubError("a pool's hub is stalled, so its records cannot be captured")
            if not (flushed := self.hub.flush(timeout_s=deadline.left_s)):
                raise pb.HubError(f"some records were not captured: {flushed}")
        return self._collector.records[self._cleared :]

    @property
    def messages(self) -> list[str]:
        return [record.message for record in self.records]

    @property
    def text(self) -> str:
        """The records as a text log has them."""
        return "".join(map(text_line, self.records))

    def clear(self) -> None:
        """Drops all that was logged before this call, also what is still on its way."""
        self._cleared += len(self.records)

    def set_level(self, level: int | str | None, logger: str = "") -> None:
        """In every process, until the capture ends."""
        self.hub.set_level(level, logger)


@contextlib.contextmanager
def capture_logs(**hub_options: Any) -> Iterator[CapturedLog]:
    """Runs a hub with these options, and `pb.install()`, for the block. The records can still be read after it."""
    collector = Collector()
    with contextlib.ExitStack() as undo:
        hub = pb.LogHub([collector], **hub_options).start()
        undo.callback(hub.close)  # Not `with`, which would log a failed assertion as an uncaught exception.
        if not is_installed():
            pb.install()
            undo.callback(pb.uninstall)
        yield CapturedLog(hub, collector)
        flush_open_pools(Deadline(_FLUSH_S))
