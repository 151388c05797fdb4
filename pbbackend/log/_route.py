"""Where records go: a connection to a hub, found on first use and replaced when it breaks or after a fork."""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from pbbackend._core import native
from pbbackend._util.console import warn
from pbbackend._util.text import format_message, to_utf8
from pbbackend.errors import Error, IpcError
from pbbackend.ipc import shm
from pbbackend.log import _control
from pbbackend.log._connection import HubConnection, HubGone
from pbbackend.log._raw_record import RawRecord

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
    if _control.runs_here(control):
        return "main"
    process = sys.modules.get("multiprocessing.process")
    if process is not None and process.parent_process() is not None:
        return str(process.current_process().name)
    return f"pid-{os.getpid()}"


def open_connection(hub: str) -> HubConnection:
    control = _control.Control.open(hub)
    return HubConnection.open(control, _worker_name(control))


class Route(native.Route):
    """Connects to the first live hub of `candidates()`. The native log call uses the methods with an underscore."""

    def __init__(self, candidates: Callable[[], Iterable[str]]) -> None:
        self._candidates = candidates
        self._changes = 0

    def redirect(self, connection: HubConnection | None = None) -> None:
        """Call it when the candidates have changed. With no connection given, the next record searches for a hub."""
        self._changes += 1
        if connection is None:
            self.reset()
        else:
            self.resolve(connection)

    def _connect(self) -> None:
        with _connecting:
            changes = self._changes
            connection = None if self.is_resolved() else self._first_connection()
            if changes == self._changes and not self.is_resolved():
                self.resolve(connection)

    def _first_connection(self) -> HubConnection | None:
        for hub in self._candidates():
            try:
                return open_connection(hub)
            except (HubGone, shm.NoSuchSegment):
                continue
            except (Error, OSError) as error:
                warn(f"process {os.getpid()} cannot use the hub, and falls back on `logging`: {error}")
        return None

    def _render(self, msg: object, args: tuple[object, ...]) -> bytes:
        return to_utf8(format_message(msg, args))

    def _send_large(self, *values: Any) -> bool:
        return self.send(RawRecord(*values))

    def send(self, record: RawRecord, *, may_drop: bool = True) -> bool:
        """Sends a record of any size, whatever its level. False if there is no hub."""
        if len(record.message) + len(record.fields) + len(record.exception) > MAX_RECORD_BYTES:
            record = record.cut(MAX_RECORD_BYTES)
        while (connection := self.connection()) is not None:
            outcome = self.emit(connection, record, may_drop)
            if outcome == native.TOO_LARGE:
                outcome = self._spill(connection, record, may_drop)
            if outcome != native.NO_HUB:
                return True
        return False

    def _spill(self, connection: HubConnection, record: RawRecord, may_drop: bool) -> int:
        """Sends a record that is too large for the ring in a segment of its own, or cut if none can be made."""
        encoded, token = native.encode_record(record, connection.worker), int.from_bytes(os.urandom(8))
        name = f"{connection.control.name}.s{token:016x}"
        try:
            segment = shm.create(name, "spill", len(encoded) + 7)  # The checksum reads whole words.
        except IpcError:
            return self.emit(connection, record.cut(connection.max_record_bytes()), may_drop)
        # If a signal handler raises here, the record may have been published, so the segment is left to the hub.
        outcome = self.emit_spilled(connection, encoded, segment, token, may_drop)
        if outcome != native.SENT:
            shm.unlink(name)
        return outcome
