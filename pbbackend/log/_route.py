"""Where records go: a connection to a hub, found on first use and replaced when it breaks or after a fork."""

import contextlib
import errno
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pbbackend._core import native
from pbbackend._util.console import warn
from pbbackend._util.deadline import Deadline
from pbbackend._util.text import format_message, to_utf8
from pbbackend.errors import Error, IpcError
from pbbackend.ipc import shm
from pbbackend.log import _control
from pbbackend.log._connection import HubConnection, HubGone
from pbbackend.log._fallback import Outage, end_outage
from pbbackend.log._levels import LevelStore
from pbbackend.log._raw_record import RawRecord
from pbbackend.log._redaction import Redactor

MAX_RECORD_BYTES = 64 << 20
RETRY_S = 0.1  # Between searches for a hub that cannot be reached.

NAME_WAIT_S = 2.0  # A live hub makes its names again within this time, if the system has removed them.

_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM

_connecting = threading.RLock()  # So that threads do not make a ring each. Reentrant for signal handlers.
_chosen_worker: tuple[int, str] | None = None
_namers: dict[str, Callable[[], str]] = {}  # By hub.
_closed_here: set[str] = set()
_opened_as_root: dict[str, _control.Control] = {}  # At most one.


def _renew_lock() -> None:
    global _connecting
    _connecting = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def name_this_worker(name: str) -> None:
    global _chosen_worker
    _chosen_worker = os.getpid(), name


def name_workers_of(hub: str, namer: Callable[[], str]) -> None:
    """Replaces the default names in this hub, for this process and its forked children."""
    _namers[hub] = namer


def _worker_name(control: _control.Control) -> str:
    if _chosen_worker is not None and _chosen_worker[0] == os.getpid():
        return _chosen_worker[1]
    if control.name in _namers:
        return _namers[control.name]()
    if _control.runs_here(control):
        return "main"
    return _name_of_a_guest()


def keep_worker_name() -> None:
    """For a process that starts a hub in another's place, and is no more the main one than before."""
    if _chosen_worker is None or _chosen_worker[0] != os.getpid():
        name_this_worker(_name_of_a_guest())


def _name_of_a_guest() -> str:
    process = sys.modules.get("multiprocessing.process")
    # A spawned child has its name while it imports the main module, before it has a parent.
    if process is not None and process.current_process().name != "MainProcess":
        return str(process.current_process().name)
    return f"pid-{os.getpid()}"


def note_closed_here(hub: str) -> None:
    """The program has closed its own hub, so that is no outage: it goes back to `logging` with no notice."""
    _closed_here.add(hub)


def open_while_root(hub: str | None) -> None:
    """For a forked child, which may change its user before its first record and then could not open root's hub."""
    _opened_as_root.clear()
    if hub and os.geteuid() == 0:
        with contextlib.suppress(Error, OSError):
            _opened_as_root[hub] = _control.Control.open(hub)


def open_connection(hub: str) -> HubConnection:
    spare = _opened_as_root.pop(hub, None)  # Two connections must not share a claim.
    try:
        control = _control.Control.open(hub)
    except IpcError:
        if spare is None:
            raise
        control = spare
    try:
        return HubConnection.open(control, _worker_name(control))
    except (Error, OSError) as error:
        if spare is not None and not isinstance(error, HubGone):
            _opened_as_root[hub] = spare
        raise


def open_connection_patiently(hub: str) -> HubConnection:
    """For callers that may block. A hub whose name is missing gets the time to make it again."""
    deadline = Deadline(NAME_WAIT_S if _control.is_hub_name(hub) and hub not in _closed_here else 0)

    def attempt(pause_s: float) -> HubConnection | None:
        with contextlib.suppress(shm.NoSuchSegment):
            return open_connection(hub)
        time.sleep(pause_s)
        return None

    return deadline.wait(attempt) or open_connection(hub)


class Route(native.Route):
    """Connects to the first live hub of `candidates()`. The native log call uses the methods with an underscore.

    While there is no connection, `outage` is set if there ought to be one, and the route keeps searching.
    """

    def __init__(self, candidates: Callable[[], Iterable[str]]) -> None:
        self._candidates = candidates
        self._changes = 0
        self._last_hub = ""
        self._last_levels: LevelStore | Mapping[str, int] = {}
        self._last_redactor: Redactor | None = None
        self.outage: Outage | None = None
        self.has_waited_in_vain = False  # For the end of this outage, so that nothing need wait for it again.

    def redirect(self, connection: HubConnection | None = None) -> None:
        """Call it when the candidates have changed. With no connection given, the next record searches for a hub."""
        self._changes += 1
        self.has_waited_in_vain = False
        if connection is None:
            self._copy_last_levels()
            self.reset()
        else:
            self._use(connection)

    def _use(self, connection: HubConnection) -> None:
        # `outage` stays, for a thread whose record has just found no hub.
        self._last_hub, self._last_levels = connection.control.name, connection.control.levels
        self._last_redactor = connection.redactor
        self.has_waited_in_vain = False
        end_outage(connection.control.name)
        self.resolve(connection)

    def _copy_last_levels(self) -> Mapping[str, int]:
        """Replaces the store with its contents, because a store keeps its hub's shared memory mapped."""
        levels = self._last_levels
        if isinstance(levels, LevelStore):
            levels = self._last_levels = {} if self._last_hub in _closed_here else levels.read()
        return levels

    def _connect(self) -> float | None:
        """Resolves the route. Returns the seconds after which to search again, if that may help."""
        with _connecting:
            if self.is_resolved():
                return None
            changes = self._changes
            try:
                found, may_retry = self._search(), False
            except OSError as error:  # From the candidates: a log call does not raise for that.
                found, may_retry = None, error.errno in _SHORTAGES
            if self.is_resolved():  # By a signal handler, or by `redirect` on another thread.
                return None
            if isinstance(found, HubConnection):
                self._use(found)
            else:
                self.outage = found
                self.resolve(None)
            if changes != self._changes:
                self.reset()
            return RETRY_S if may_retry or isinstance(found, Outage) else None

    def _search(self) -> HubConnection | Outage | None:
        levels, outage, refusal = self._copy_last_levels(), None, None
        for hub in self._candidates():
            if hub in _closed_here or not _control.is_hub_name(hub):
                continue
            try:
                connection = open_connection(hub)
            except (Error, OSError) as error:
                levels_of_hub = levels if hub == self._last_hub else {}
                outage = outage or Outage(hub=hub, cause=str(error), levels=levels_of_hub, redactor=self._last_redactor)
                refusal = refusal if isinstance(error, HubGone | shm.NoSuchSegment) else str(error)
                continue
            if refusal is not None:
                warn(f"process {os.getpid()} logs to the hub {hub}, because it cannot use its first choice: {refusal}")
            return connection
        return outage

    def redacted(self, text: str) -> str:
        """For text that is quoted outside the log, and has not been through a ring."""
        self.connection()
        return text if self._last_redactor is None else self._last_redactor.text(text)

    def _render(self, msg: object, args: tuple[object, ...]) -> bytes:
        return to_utf8(format_message(msg, args))

    def _send_large(self, *values: Any) -> bool:
        return self.send(RawRecord(*values))

    def send(self, record: RawRecord, *, may_drop: bool = True) -> bool:
        """Sends a record of any size, whatever its level. False if there is no hub."""
        while (connection := self.connection()) is not None:
            ready = record.redacted(connection.redactor)
            if (
                connection.wants
                and not ready.origin
                and ready.kind == native.KIND_LOG
                and ready.pid in (0, os.getpid())
            ):
                ready = ready._replace(origin=native.origin(connection.wants))
            if len(ready.message) + len(ready.fields) + len(ready.exception) > MAX_RECORD_BYTES:
                ready = ready.cut(MAX_RECORD_BYTES)
            outcome = self.emit(connection, ready, may_drop)
            if outcome == native.TOO_LARGE:
                outcome = self._spill(connection, ready, may_drop)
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
