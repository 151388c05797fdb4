"""A record for each exception that ends a thread or a process under a hub."""

import contextlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import ModuleType, TracebackType
from typing import Any

from pbbackend._core import native
from pbbackend._util import console
from pbbackend.log import _fallback, _process, _tracebacks
from pbbackend.log._connection import HubConnection
from pbbackend.log._handler import Handler
from pbbackend.log._raw_record import RawRecord

_LOGGER = "pbbackend.uncaught"

_before_run: list[Callable[[], object]] = []


def _report(error: BaseException, what: str, *, flags: int = 0) -> HubConnection | None:
    """Logs that the error has ended `what`. Returns the connection that took the record, if one did.

    The filters and the formatter of the root logger's Handler apply, since they may be what hides a secret.
    """
    if isinstance(error, SystemExit) or _tracebacks.is_logged_already(error):
        return None
    connection: HubConnection | None = _process.route.connection()
    if connection is None or connection.threshold(_LOGGER) > logging.CRITICAL:
        return None
    without_frames = "unknown", 0, "unknown"
    if isinstance(error, SyntaxError) and error.filename:  # As in the main program.
        without_frames = error.filename, error.lineno or 0, "<module>"
    *_, (file, line, function) = [
        without_frames,
        *(
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ),
    ]
    message, exc_info = (
        f"{what} ended with an uncaught {type(error).__name__}",
        (type(error), error, error.__traceback__),
    )
    handlers = _fallback.handlers_of(logging.root)
    handler = next((each for each in handlers if isinstance(each, Handler)), None) or Handler()
    with contextlib.suppress(Exception):  # Python then prints the error, which matters more than a filter's own.
        record = handler._filtered(
            logging.getLogRecordFactory()(_LOGGER, logging.CRITICAL, file, line, message, (), exc_info, function)
        )
        if record and _process.route.send(RawRecord.of(handler._convert(record), flags=flags), may_drop=False):
            return connection
    return None


def _would_show_twice(connection: HubConnection | None) -> bool:
    """Whether Python's own printing would repeat the record that this connection took."""
    if connection is None:
        return False
    return _is_stderr_logged(connection) or console.identity(sys.stderr) in connection.control.manifest.consoles


def _is_stderr_logged(connection: HubConnection | None) -> bool:
    return connection is not None and getattr(sys.stderr, "logs_to_hub", False)


def _diverted_stderr() -> contextlib.AbstractContextManager[object]:
    """A stream that logs may also pass its text on to the user, who should see the traceback as ever."""
    stream: Any = sys.stderr
    return stream.diverted()  # type: ignore[no-any-return]


def report_leaving_hub(error: Exception) -> None:
    """For an error that closes the hub on its way up. Python may yet print it, so then only files get the record."""
    flags = native.RECORD_ECHO if _would_show_twice(_process.route.connection()) else 0
    _report(error, "the hub's `with` block", flags=flags)


class _Hook:
    """Takes the place of `sys.excepthook` or `threading.excepthook`, and calls the one that was there."""

    def __init__(self, module: ModuleType, previous: Callable[..., object] | None = None) -> None:
        self.previous: Callable[..., object] = previous or module.excepthook
        self._prints_only = self.previous is module.__excepthook__

    def _handle(self, error: BaseException | None, what: str, *arguments: object) -> None:
        if not isinstance(error, BaseException):
            self.previous(*arguments)
            return
        connection = _report(error, what)
        if self._prints_only and _is_stderr_logged(connection):
            with _diverted_stderr():
                self.previous(*arguments)
        elif not (self._prints_only and _would_show_twice(connection)):
            with contextlib.nullcontext() if connection is None else _tracebacks.logged_already(error):
                self.previous(*arguments)


class _ProcessHook(_Hook):
    def __call__(self, kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        self._handle(error, "the process", kind, error, frames)


class _ThreadHook(_Hook):
    def __call__(self, arguments: threading.ExceptHookArgs) -> None:
        thread = arguments.thread or threading.current_thread()
        self._handle(arguments.exc_value, f"the thread {thread.name}", arguments)


def report_in_place_of(module: ModuleType, previous: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    """For an exception that had reached `previous`, an `excepthook` of that module, before this one was imported."""
    (_ProcessHook if module is sys else _ThreadHook)(module, previous)(*arguments)


def _update_hooks() -> None:
    """A hook that the host has wrapped meanwhile stays where it is. With no hub it only calls the previous one."""
    is_wanted = _process.expects_hub()
    for module, kind in (sys, _ProcessHook), (threading, _ThreadHook):
        hook = vars(module)["excepthook"]
        if is_wanted != isinstance(hook, kind):
            vars(module)["excepthook"] = kind(module) if is_wanted else hook.previous


# multiprocessing catches a child's exception and prints it, without calling any hook. So the child's `run` is wrapped.


def call_before_run(function: Callable[[], object]) -> None:
    """Calls it in each child of `multiprocessing` that has this module, once that child has its name."""
    _before_run.append(function)


def _wrap_run(process: Any) -> None:
    """Call it in the child, before `run`."""
    run, own = process.run, vars(process).get("run")
    if getattr(own, "reports_to_hub", False):
        return

    def run_and_report() -> None:
        if own is None:
            del process.run
        else:
            process.run = own
        _update_hooks()
        for function in _before_run:
            function()
        try:
            run()
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # Without this frame.
            connection = _report(error, f"the process {process.name}")
            if _is_stderr_logged(connection):
                with _diverted_stderr():
                    sys.stderr.write(f"Process {process.name}:\n{''.join(traceback.format_exception(error))}")
            if _would_show_twice(connection):
                sys.exit(1)
            raise

    vars(run_and_report)["reports_to_hub"] = True
    process.run = run_and_report


def _wrap_current_run(_: object) -> None:
    _wrap_run(sys.modules["multiprocessing"].current_process())


_watches_forks = False


def _watch_forked_children() -> None:
    """For the start methods `fork` and `forkserver`."""
    global _watches_forks
    register = getattr(sys.modules.get("multiprocessing.util"), "register_after_fork", None)
    if register is not None and not _watches_forks:
        _watches_forks = True
        register(_wrap_current_run, _wrap_current_run)


def _watch_this_spawned_child() -> None:
    """A spawned child runs no callbacks as it starts. It imports modules, unpickles its Process, and runs that."""
    module = sys.modules.get("multiprocessing.process")
    if module is None or "--multiprocessing-fork" not in sys.orig_argv or module.parent_process() is not None:
        return

    def set_state(process: Any, state: Any) -> None:
        del module.BaseProcess.__setstate__
        for attributes in state if isinstance(state, tuple) else [state]:  # A pair if the class has slots.
            for name, value in (attributes or {}).items():
                object.__setattr__(process, name, value)
        _wrap_run(process)

    module.BaseProcess.__setstate__ = set_state


def watch() -> None:
    """Call it once, on import: a child may fail before its first record. With no hub, no hook is set."""
    _process.call_on_change(_update_hooks)
    os.register_at_fork(after_in_child=_watch_forked_children)
    _watch_forked_children()
    _watch_this_spawned_child()
    _update_hooks()
