"""Where records go: a link to a hub, found on first use and replaced when it breaks or after a fork."""

import os
import sys
import threading
from collections.abc import Callable, Iterable

from pbbackend._core import native
from pbbackend._util.console import warn
from pbbackend._util.text import format_message, to_utf8
from pbbackend.errors import Error
from pbbackend.ipc import shm
from pbbackend.log import _control, _levels, _wire
from pbbackend.log._link import HubGone, Link

MAX_RECORD_BYTES = 64 << 20

_connecting = threading.RLock()  # So that threads do not make a ring each. Reentrant for signal handlers.
_chosen_worker: tuple[int, str] | None = None


def _renew_lock() -> None:
    global _connecting
    _connecting = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def name_this_worker(name: str) -> None:
    global _chosen_worker
    _chosen_worker = os.getpid(), name


def _worker_name(control: _control.Control) -> str:
    if _chosen_worker is not None and _chosen_worker[0] == os.getpid():
        return _chosen_worker[1]
    if _control.is_mine(control):
        return "main"
    process = sys.modules.get("multiprocessing.process")
    if process is not None and process.parent_process() is not None:
        return str(process.current_process().name)
    return f"pid-{os.getpid()}"


def open_link(hub: str) -> Link:
    control = _control.Control.open(hub)
    return Link.open(control, _worker_name(control))


class Route(native.Route):
    """Leads to the first of `candidates()` that is alive. The native log call uses the methods with an underscore."""

    def __init__(self, candidates: Callable[[], Iterable[str]]) -> None:
        self._candidates = candidates
        self._changes = 0

    def redirect(self, link: Link | None = None) -> None:
        """For when the candidates have changed."""
        self._changes += 1
        if link is None:
            self.reset()
        else:
            self.settle(link)

    def _connect(self) -> None:
        with _connecting:
            changes = self._changes
            link = None if self.is_settled() else self._first_link()
            if changes == self._changes and not self.is_settled():
                self.settle(link)

    def _first_link(self) -> Link | None:
        for hub in self._candidates():
            try:
                return open_link(hub)
            except (HubGone, shm.NoSuchSegment):
                continue
            except (Error, OSError) as error:
                warn(f"process {os.getpid()} cannot use the hub, and falls back on `logging`: {error}")
        return None

    def _level_for(self, link: Link, name: str) -> int:
        return _levels.effective(name, link.control.levels())

    def _describe(
        self, link: Link, level: int, logger: str, file: str, line: int, function: str, format: str | None
    ) -> bytes:
        return _wire.describe(
            pid=link.pid,
            worker=link.worker,
            level=level,
            logger=logger,
            file=file,
            line=line,
            function=function,
            format=format or "",
        )

    def _render(self, msg: object, args: tuple[object, ...]) -> bytes:
        return to_utf8(format_message(msg, args))

    def _send_large(
        self,
        time_ns: int,
        flags: int,
        level: int,
        logger: str,
        file: str,
        line: int,
        function: str,
        message: bytes,
        fields: bytes | None,
        exception: bytes | None,
    ) -> bool:
        entry = _wire.Entry(
            time_ns=time_ns,
            flags=flags,
            level=level,
            logger=logger,
            file=file,
            line=line,
            function=function,
            message=message,
            fields=fields or b"",
            exception=exception or b"",
        )
        return self.send(entry)

    def send(self, entry: _wire.Entry, *, may_drop: bool = True) -> bool:
        """Sends a record of any size, whatever its level. False if there is no hub."""
        if len(entry.message) + len(entry.fields) + len(entry.exception) > MAX_RECORD_BYTES:
            entry = entry.cut(MAX_RECORD_BYTES)
        while (link := self.link()) is not None:
            payload = entry.encode(link.pid, link.worker)
            outcome = self.put(link, payload, may_drop)
            if outcome == native.TOO_LARGE:
                outcome = self._spill(link, entry, payload, may_drop)
            if outcome != native.NO_HUB:
                return True
        return False

    def _spill(self, link: Link, entry: _wire.Entry, payload: bytes, may_drop: bool) -> int:
        spilled = link.spill(entry.time_ns, payload)
        if spilled is None:
            return self.put(link, entry.cut(link.max_payload_bytes).encode(link.pid, link.worker), may_drop)
        name, frame = spilled
        # If a signal handler raises here, the frame may have been published, so the segment is left to the hub.
        outcome = self.put(link, frame, may_drop)
        if outcome != native.SENT:
            shm.unlink(name)
        return outcome
