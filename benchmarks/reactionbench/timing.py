"""Timing a call or a condition, and checking its outcome."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterable

import psutil

from common import BenchmarkError

_TIMEOUT_S = 60


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise BenchmarkError(otherwise)


def seconds_until(condition: Callable[[], object]) -> float:
    started = time.monotonic()
    while not condition():
        require(time.monotonic() - started < _TIMEOUT_S, f"nothing happened for {_TIMEOUT_S} s")
        time.sleep(0.002)
    return time.monotonic() - started


def seconds_of(call: Callable[[], object]) -> float:
    started = time.monotonic()
    call()
    return time.monotonic() - started


def seconds_to_raise(expected: type[Exception], call: Callable[[], object], *, saying: str = "") -> float:
    started = time.monotonic()
    try:
        call()
    except expected as error:
        require(saying in str(error), f"the error does not say {saying!r}: {error}")
        return time.monotonic() - started
    raise BenchmarkError(f"it did not raise {expected.__name__}")


def have_ended(processes: Iterable[psutil.Process]) -> bool:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def fork(function: Callable[[], object]) -> psutil.Process:
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    return psutil.Process(child.pid)
