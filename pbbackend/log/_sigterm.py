"""Puts off a SIGTERM that the program does not handle, until the sinks of its hubs have everything.

Recovery alone would not do: a container's /dev/shm ends with the container.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable

from pbbackend._core import native
from pbbackend._util.deadline import Deadline

_FINISH_S = 5
_LIMIT_S = 7  # For a process that cannot run Python. Docker sends SIGKILL after 10 s.

Finish = Callable[[Deadline], None]

_lock = threading.RLock()
_finishes: list[Finish] = []
_thread: threading.Thread | None = None
_pythons_raise_signal = signal.raise_signal


def register(finish: Finish) -> None:
    """At SIGTERM, `finish` runs on another thread while the main thread stands still, and then the process ends."""
    global _thread
    with _lock:
        _finishes.append(finish)
        if "uvicorn" in sys.modules and signal.raise_signal is _pythons_raise_signal:
            signal.raise_signal = _raise_signal
        if native.catch_sigterm(_LIMIT_S) and _thread is None:
            thread = threading.Thread(target=_wait, name="pbbackend-sigterm", daemon=True)
            thread.start()
            _thread = thread


def unregister(finish: Finish) -> None:
    global _thread
    with _lock:
        if finish in _finishes:
            _finishes.remove(finish)
        if not _finishes:
            if signal.raise_signal is _raise_signal:
                signal.raise_signal = _pythons_raise_signal
            thread, _thread = _thread, None
            native.release_sigterm()
            if thread is not None:
                thread.join()


def _wait() -> None:
    if native.wait_for_sigterm():
        _finish_and_end()


def _finish_and_end() -> None:
    try:
        deadline = Deadline(_FINISH_S)
        for finish in _finishes[::-1]:  # A later hub may pass its records on to an earlier one.
            finish(deadline)
    finally:
        native.end_by_sigterm()


def _raise_signal(number: int, /) -> None:
    """uvicorn handles SIGTERM, then sets the default action in place of our handler, and raises the signal again."""
    is_fatal = number == signal.SIGTERM and signal.getsignal(number) == signal.SIG_DFL and os.getpid() != 1
    if is_fatal and _finishes:
        _finish_and_end()
    _pythons_raise_signal(number)


def _forget_in_child() -> None:
    global _lock, _thread
    _lock, _thread = threading.RLock(), None
    _finishes.clear()
    native.release_sigterm()


os.register_at_fork(after_in_child=_forget_in_child)
