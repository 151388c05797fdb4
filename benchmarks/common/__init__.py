"""What the benchmarks share."""

import math
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

T = TypeVar("T")


class BenchmarkError(Exception):
    """A trial failed or gave the wrong output, so it has no time to report."""


def show_progress(text: str = "") -> None:
    """Shows one line that the next call overwrites, on a terminal only. With no text, clears it."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def percentile(values: Iterable[float], percent: float) -> float:
    """By nearest rank, so always a value that was measured."""
    ordered = sorted(values)
    return ordered[max(math.ceil(len(ordered) * percent / 100) - 1, 0)]


def in_child(function: Callable[[], T]) -> T:
    """Calls it in a forked process, so that no handler, thread or setting reaches the next trial."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run() -> None:
        try:
            sender.send((function(), None))
        except KeyboardInterrupt:
            pass
        except Exception as error:
            sender.send((None, str(error) if isinstance(error, BenchmarkError) else traceback.format_exc()))

    child = context.Process(target=run)
    child.start()
    sender.close()
    try:
        result, failure = receiver.recv()
    except EOFError:
        result, failure = None, "the trial's process died"
    finally:
        receiver.close()
        child.join()
    if failure is not None:
        raise BenchmarkError(failure)
    return cast(T, result)
