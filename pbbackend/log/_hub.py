"""LogHub: the one reader of every process's ring."""

import atexit
import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Literal, Self

from pbbackend._core import native
from pbbackend._util.deadline import Deadline
from pbbackend._util.green_threads import refuse_green_threads
from pbbackend.errors import BadType, BadValue, HubError, IpcError
from pbbackend.ipc.shm import check_capacity
from pbbackend.log import _levels, _names, _process, _redaction, _sigterm, _succession, _time_zone, _uncaught, recovery
from pbbackend.log._connection import HubConnection
from pbbackend.log._control import Control, Manifest, runs_here
from pbbackend.log._drain_thread import DrainThread
from pbbackend.log._files import LogFile
from pbbackend.log._logger import Logger, make_logger
from pbbackend.log._outputs import FileFollowers, Outputs
from pbbackend.log._record import Sink
from pbbackend.log._results import Flushed, Stats
from pbbackend.log._route import Route
from pbbackend.log._sinks import ConsoleSink, FileSink, checked_sink
from pbbackend.log._stderr import warn
from pbbackend.log.fields import pack_fields, plain_fields

_open_hubs: dict[str, "LogHub"] = {}
_CLOSING = Flushed(timed_out=True)  # The result for a signal handler that calls close during a close.
_INTERRUPTED_CLOSE_S = 1.0


class LogHub:
    """Gathers the records of this process and its descendants, and writes them to the sinks.

    `level`, by default INFO, applies to every logger that `levels` does not name. `redact` lists the words and regular
    expressions that no sink may get. A writer whose ring of `ring_bytes` is full waits, or with `when_full="drop"`
    drops the record and counts it. A sink that does not answer for `sink_timeout_s` is skipped. While the hub is open
    it sets PBBACKEND_HUB, unless `export` is false, and a SIGTERM that the program does not handle waits a few seconds
    for the sinks. Other processes find it by `name`, which no other live hub of this user may have. Every record
    gets `fields`, unless it has its own of the same name.
    """

    def __init__(
        self,
        sinks: Iterable[Sink | FileSink | ConsoleSink],
        *,
        name: str | None = None,
        level: int | str | None = None,
        levels: Mapping[str, int | str] | None = None,
        fields: Mapping[str, object] | None = None,
        redact: Iterable[str | re.Pattern[str]] = (),
        when_full: Literal["block", "drop"] = "block",
        ring_bytes: int = 512 << 10,
        sink_timeout_s: float = 5.0,
        export: bool = True,
    ) -> None:
        if when_full not in ("block", "drop"):
            raise BadValue(f'when_full is {when_full!r}, but must be "block" or "drop"')
        if not sink_timeout_s > 0:
            raise BadValue(f"sink_timeout_s is {sink_timeout_s!r}, but must be above 0")
        if isinstance(sinks, str) or not isinstance(sinks, Iterable):
            raise BadType(f"sinks must be a list, such as [pb.FileSink(path)], not {type(sinks).__name__}")
        check_capacity("ring_bytes", ring_bytes, 4096)
        self._sinks = [checked_sink(sink) for sink in sinks]
        self._given_name = "" if name is None else _names.checked(name)
        self._setup = ""
        self._redact = _redaction.sources(redact)
        if not isinstance(fields, Mapping | None):
            raise BadType(f'fields must be a mapping, such as {{"service": "web"}}, not {type(fields).__name__}')
        self._fields = _redaction.Redactor(self._redact).fields(plain_fields(fields or {}))
        self._levels = {} if level is None else {_levels.ROOT: _levels.parse(level)}
        self._levels |= {_levels.key(logger): _levels.parse(each) for logger, each in (levels or {}).items()}
        self._drops_when_full = when_full == "drop"
        self._ring_bytes = ring_bytes
        self._sink_timeout_s = sink_timeout_s
        self._export = export
        self._lock = threading.RLock()
        self._running: tuple[Control, DrainThread] | None = None
        self._closed: Flushed | None = None
        self._followers: list[FileFollowers] = []
        self._names: list[str] = []
        self.route = Route(self._names.copy)

    @property
    def name(self) -> str:
        """What `pb.attach` takes. It is this hub's alone, whatever name the hub was given."""
        return self._started()[0].name

    def start(self, *, attach: bool = True) -> Self:
        """Opens the sinks, after saving what a dead hub on the same files left. Does nothing if already open.

        Raises HubError if a file cannot be written or another hub has it or the name, if /dev/shm has no room, or
        under gevent. With `attach=False`, this process's own loggers go on logging to where they did.
        """
        return self._start(attach=attach, replacing=None)

    def _start(self, *, attach: bool, replacing: Control | None) -> Self:
        """The hub that it is `replacing` may have the same name and files."""
        with self._lock:
            if self._running is not None and self._closed is None:
                return self
            refuse_green_threads("a LogHub", HubError)
            outputs = Outputs(hub_fields=tuple(self._fields))
            for sink in self._sinks:
                sink._add_to(outputs)
            try:
                self._running, self._closed = self._open(outputs, replacing), None
            except IpcError as error:
                raise HubError(str(error)) from None
            self._names[:] = [self.name]
            self.route.redirect()
            _open_hubs[self.name] = self
            atexit.register(self._close_at_exit)
            try:
                _sigterm.register(self._running[1].finish_or_leave)
                self._start_followers(outputs, self._running[1])
                if attach:
                    _process.attach(self.name)
                if self._export:
                    _process.export(self.name)
            except BaseException:
                self.close()
                raise
            return self

    def _start_followers(self, outputs: Outputs, drain_thread: DrainThread) -> None:
        self._followers = []
        for start in outputs.follower_starts:
            if (followers := start(drain_thread.notice)) is not None:
                self._followers.append(followers)

    def _open(self, outputs: Outputs, replacing: Control | None) -> tuple[Control, DrainThread]:
        paths = {each.path for each in outputs.files}
        recovery.recover_files(paths)
        predecessor = replacing or _succession.predecessor(self._given_name, paths)
        shared = set() if predecessor is None else predecessor.manifest.paths & paths
        with _names.reserving(self._given_name, predecessor), contextlib.ExitStack() as undo:
            files = [
                undo.enter_context(contextlib.closing(LogFile(each, may_share=each.path in shared)))
                for each in outputs.files
            ]
            manifest = Manifest(
                pid=os.getpid(),
                name=self._given_name,
                setup=self._setup,
                started_at=time.time(),
                exported=self._export,
                ring_bytes=self._ring_bytes,
                drops_when_full=self._drops_when_full,
                files=outputs.files,
                takes_points=outputs.take(native.KIND_POINT),
                consoles=outputs.consoles,
                journal=outputs.journal(),
                console_sinks=outputs.console_sinks,
                first_levels=self._levels,
                wants=outputs.wants,
                redact=self._redact,
                fields=pack_fields(self._fields),
                time_zone=_time_zone.periods() if outputs.has_local_files else b"",
                program=_succession.program(),
            )
            control = Control.create(manifest)
            undo.callback(control.remove)
            control.levels.write(self._levels)
            if predecessor is not None and shared:
                control.succeed(predecessor)
            drain_thread = DrainThread(control, files, outputs.adapters, stall_s=self._sink_timeout_s)
            undo.pop_all()
        return control, drain_thread

    def _started(self) -> tuple[Control, DrainThread]:
        if self._running is None:
            raise HubError("the hub has not been started: use `with`, or call start()")
        return self._running

    def _started_here(self) -> tuple[Control, DrainThread]:
        control, drain_thread = self._started()
        if not runs_here(control):
            raise HubError(f"the hub runs in process {control.manifest.pid}, and a forked child can only log to it")
        return control, drain_thread

    def _drain_thread_to_wait_for(self) -> DrainThread:
        _, drain_thread = self._started_here()
        if drain_thread.is_own_thread():
            raise HubError("a sink cannot flush or close its own hub: it would wait for itself")
        return drain_thread

    def flush(self, *, timeout_s: float | None = 30.0) -> Flushed:
        """Waits until all that any process logged before this call is written. The result says what is not."""
        drain_thread = self._drain_thread_to_wait_for()
        closed = self._closed
        if closed is not None and closed is not _CLOSING:
            return closed
        flushed = drain_thread.flush(deadline := Deadline(timeout_s))
        for followers in self._followers:
            followers.flush(deadline, closing=False)
        return flushed

    def stats(self) -> Stats:
        _, drain_thread = self._started_here()
        delivered, dropped, cut = drain_thread.drain.counts()
        return Stats(
            delivered, dropped, cut, drain_thread.damaged, drain_thread.unwritten(with_waiting=self._closed is not None)
        )

    def set_level(self, level: int | str | None, name: str = "") -> None:
        """Sets the level of a logger name and those below it, in every process, from their next call on.

        With no name it sets the default. None makes a name follow its parent again.
        """
        name = _levels.key(name)
        if level is None and name == _levels.ROOT:
            raise BadValue("the default level cannot be None")
        control = None if self._running is None else self._started_here()[0]
        number = None if level is None else _levels.parse(level)
        with self._lock:
            if control is not None:
                control.change_level(name, number)
            self._levels = _levels.changed(self._levels, name, number)

    def close(self, *, timeout_s: float | None = 30.0) -> Flushed:
        """Writes all that was logged, closes the sinks and frees the shared memory. Later records go to `logging`.

        It may be called again, and does nothing in a forked child. An exception that interrupts it, such as a second
        Ctrl-C, leaves the sinks one more second.
        """
        if self._running is None or not runs_here(self._running[0]):
            return Flushed()
        drain_thread = self._drain_thread_to_wait_for()
        deadline = Deadline(timeout_s)
        with self._lock:
            if self._closed is not None:
                return self._closed
            try:
                self._closed = _CLOSING
                self._flush_before_closing(drain_thread, deadline)
                self._closed = self._finish(drain_thread, deadline)
            except BaseException:
                deadline = Deadline(min(deadline.left_s, _INTERRUPTED_CLOSE_S))
                self._closed = self._finish(drain_thread, deadline)
                raise
            finally:
                self._detach(deadline)
            return self._closed

    def _flush_before_closing(self, drain_thread: DrainThread, deadline: Deadline) -> None:
        """Flushes while the rings are open, so that what the sinks log meanwhile, and their failures, are logged."""
        drain_thread.flush(Deadline(deadline.left_s / 2))
        for_followers = Deadline(deadline.left_s * 0.8)
        for followers in self._followers:
            followers.flush(for_followers, closing=True)

    def _finish(self, drain_thread: DrainThread, deadline: Deadline) -> Flushed:
        _process.unexport(self.name)
        return drain_thread.finish(deadline)

    def _detach(self, deadline: Deadline) -> None:
        atexit.unregister(self._close_at_exit)
        _sigterm.unregister(self._started()[1].finish_or_leave)
        del _open_hubs[self.name]
        _process.detach(self.name)
        self._names.clear()
        self.route.redirect()
        for followers in self._followers:
            followers.close(deadline)

    def __enter__(self) -> Self:
        return self.start()

    def _close_at_exit(self) -> None:
        """multiprocessing waits for its children in an exit handler that may come later. They log until then."""
        util = sys.modules.get("multiprocessing.util")
        if util is not None and not util.is_exiting() and sys.modules["multiprocessing"].active_children():
            util.Finalize(None, self.__exit__, exitpriority=-1)  # Below 0, it runs once they have ended.
        else:
            self.__exit__()

    def __exit__(self, _kind: object = None, error: BaseException | None = None, _frames: object = None) -> None:
        was_open = self.is_open
        try:
            # A hub that is not exported serves one part of a program, which reports its own failures.
            if isinstance(error, Exception) and self._export and current_hub() is self:
                _uncaught.report_leaving_hub(error)
        finally:
            self._close_or_warn(was_open)

    def _close_or_warn(self, was_open: bool) -> None:
        try:
            self.close()
        finally:
            if was_open and self._closed is not None and self._closed.timed_out:  # `with` has no result to return.
                warn(f"the hub closed before its sinks had everything: {self.stats().unwritten}")

    # For pools and federations.

    def get_logger(self, name: str) -> Logger:
        """A logger that writes to this hub, whichever hub the process is attached to."""
        return make_logger(self.route, name)

    def recent_lines(self, pid: int, *, timeout_s: float) -> str:
        """The last few records of a process, as text."""
        _, drain_thread = self._started_here()
        if self._closed is None and not drain_thread.is_own_thread():
            drain_thread.flush(Deadline(timeout_s), sinks=False)
        return drain_thread.drain.recent(pid)

    @property
    def is_open(self) -> bool:
        return self._running is not None and self._closed is None


def own_hub(connection: HubConnection | None) -> LogHub | None:
    """The hub that a connection leads to, if this process runs it."""
    return _open_hubs.get(connection.control.name) if connection is not None and runs_here(connection.control) else None


def current_hub() -> LogHub | None:
    """The hub that this process logs to, if it also runs it."""
    return own_hub(_process.route.connection())
