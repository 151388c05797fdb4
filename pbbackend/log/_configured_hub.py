"""The hub that a `dictConfig` asks for.

A server's processes all run the same config, in any order. So the first starts the hub, the others join it, and when
its process ends the next one to log starts it again.
"""

import atexit
import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator

from pbbackend._util.console import warn
from pbbackend._util.deadline import Deadline
from pbbackend._util.wording import show
from pbbackend.errors import ConfigError, Error, HubError
from pbbackend.log import _control, _hub_settings, _process, _route, _stdlib, _succession
from pbbackend.log._claimed_file import InUse
from pbbackend.log._connection import HubGone
from pbbackend.log._hub import LogHub
from pbbackend.log._hub_settings import HubSettings
from pbbackend.log._names import NameInUse

_RIVAL_WAIT_S = 2.0  # For a process that has taken the file, but has not made its hub yet.
_RETRY_S = 0.01
_CLOSE_WAIT_S = 1.0

_current: "_ConfiguredHub | None" = None


def set_up(hub: object, *, install: object) -> None:
    try:
        if not isinstance(install, bool):
            raise ConfigError(f"install is {show(install)}, but must be true or false")
        if hub is not None:
            _configure(hub)
    except Error as error:
        warn(str(error))  # dictConfig raises an error of its own, and servers print that one without its cause.
        raise
    if install:
        _stdlib.install()


def _configure(data: object) -> None:
    """The same settings again change nothing. If new ones cannot be used, the hub stays as it was."""
    global _current
    settings, previous = _hub_settings.read(data), _current
    if previous is None or (previous.settings.given, previous.settings.paths) != (settings.given, settings.paths):
        if previous is not None and previous.closer is not None:
            raise ConfigError("two handlers have different `hub` settings, but a process logs to one hub")
        configured = _ConfiguredHub(settings)
        configured.open(previous)
        _current = configured
    assert _current is not None
    _current.close_with_logging()


class _ConfiguredHub:
    def __init__(self, settings: HubSettings) -> None:
        self.settings = settings
        self._hub: LogHub | None = None  # The last that this process, or one that it was forked from, started.
        self._used = ""  # The name of the hub that it logs to.
        self._may_start = True
        self.closer: _Closer | None = None  # None from the start of the next dictConfig.

    def open(self, previous: "_ConfiguredHub | None") -> None:
        if previous is not None and (old := previous.own_hub()) is not None:
            self._replace(old)
        elif (inherited := self._inherited()) is not None:
            self._use(inherited)
            _process.choose(inherited)
        else:
            self._join_or_start(joins_any=False)
        if previous is not None:
            previous.retire()

    def own_hub(self) -> LogHub | None:
        hub = self._hub
        return hub if hub is not None and hub.is_open and _control.runs_here(hub._started()[0]) else None

    def _inherited(self) -> str | None:
        """The hub that this process logs to already, if the same settings made it in another process."""
        if os.environ.get("GUNICORN_PID") == str(os.getppid()):  # A new master, whose parent is about to end.
            return None
        connection = _process.route.connection()
        if connection is None or not connection.control.is_live() or _control.runs_here(connection.control):
            return None
        return connection.control.name if connection.control.manifest.setup == self.settings.digest else None

    def _replace(self, old: LogHub) -> None:
        """The new hub opens before the old one closes, so that there is always one."""
        _write_files(old)
        control = old._started()[0]
        self._start(replacing=control if self._overlaps(control.manifest) else None)

    def _overlaps(self, manifest: _control.Manifest) -> bool:
        return bool(manifest.paths & self.settings.paths or (manifest.name and manifest.name == self.settings.name))

    def _join_or_start(self, *, joins_any: bool) -> None:
        """A server's next master starts its own hub beside the old master's, which is about to end."""
        settings, deadline = self.settings, Deadline(_RIVAL_WAIT_S)
        starts_first = not joins_any and _succession.predecessor(settings.name, settings.paths) is not None
        while True:
            for holder in [] if starts_first else _succession.holders(settings.name, settings.paths):
                if joins_any or holder.manifest.setup == settings.digest:
                    with contextlib.suppress(HubGone):
                        self._join(holder.name)
                        return
            try:
                self._start(replacing=None)
                return
            except (InUse, NameInUse):
                holders = _succession.holders(settings.name, settings.paths)
                has_other_settings = holders and all(each.manifest.setup != settings.digest for each in holders)
                if deadline.passed or (has_other_settings and not joins_any):
                    raise
            starts_first = False
            time.sleep(_RETRY_S)

    def _join(self, hub: str) -> None:
        _process.attach(hub)
        if self.settings.options.get("export", True):
            _process.export(hub)
        self._use(hub)

    def _start(self, *, replacing: _control.Control | None) -> None:
        self._hub = hub = self.settings.make_hub()._start(attach=True, replacing=replacing)
        atexit.unregister(hub._close_at_exit)
        self._use(hub.name)
        if _is_forked_by_multiprocessing():  # Then it runs no exit handlers.
            sys.modules["multiprocessing.util"].Finalize(None, self.close, exitpriority=-1)

    def _use(self, hub: str) -> None:
        _process.replacements.pop(self._used, None)
        _process.replacements[hub] = self._take_over
        self._used = hub

    def _take_over(self) -> Iterator[str]:
        """For a log call that finds the hub gone. If this fails, a later call tries again."""
        if not self._may_start or self.own_hub() is not None or _is_live(self._used):
            return
        ended, self._may_start = self._used, False
        try:
            with contextlib.suppress(Error, OSError, RuntimeError):
                _route.keep_worker_name()
                self._join_or_start(joins_any=True)
                _process.forget(ended)
        finally:
            self._may_start = True
        if self._used != ended:
            yield self._used

    def close_with_logging(self) -> None:
        """Call it after each dictConfig, which has closed every handler."""
        self.closer = self.closer or _Closer(self)
        atexit.unregister(self.close)

    def close(self) -> None:
        self._may_start = False
        if (hub := self.own_hub()) is not None:
            hub._close_at_exit()

    def retire(self) -> None:
        """Its sinks may need the lock of `logging`, which dictConfig holds. Then they finish after that."""
        self._may_start = False
        atexit.unregister(self.close)
        if _process.replacements.get(self._used) == self._take_over:
            del _process.replacements[self._used]
        if (hub := self.own_hub()) is not None:
            closing = threading.Thread(target=hub.__exit__, name="pbbackend-closing")
            closing.start()
            Deadline(_CLOSE_WAIT_S).join(closing)


def _is_forked_by_multiprocessing() -> bool:
    process = sys.modules.get("multiprocessing.process")
    return (
        process is not None and process.parent_process() is not None and "--multiprocessing-fork" not in sys.orig_argv
    )


def _is_live(hub: str) -> bool:
    try:
        return _control.Control.open(hub).is_live()
    except Error:
        return _control.exists(hub)


def _write_files(hub: LogHub) -> None:
    with contextlib.suppress(HubError):  # On a sink's thread.
        hub._drain_thread_to_wait_for().flush(Deadline(_CLOSE_WAIT_S), sinks=False)


class _Closer(logging.Handler):
    """No logger has it, but `logging` closes it at exit: after the exit handlers of the program, which may log."""

    def __init__(self, configured: _ConfiguredHub) -> None:
        super().__init__()
        self._configured = configured

    def createLock(self) -> None:
        self.lock = None

    def close(self) -> None:
        super().close()
        self._configured.closer = None
        if _process.is_exiting():
            self._configured.close()
            return
        # By `logging.shutdown`, or by another dictConfig such as uvicorn's, after which loggers keep their handlers.
        atexit.unregister(self._configured.close)
        atexit.register(self._configured.close)
        if (hub := self._configured.own_hub()) is not None:
            _write_files(hub)
