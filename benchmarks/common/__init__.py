"""What the benchmarks share: the machine's description, tables, statistics, memory and a clean process."""

import contextlib
import math
import multiprocessing
import os
import platform
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import TypeVar, cast

T = TypeVar("T")


class BenchmarkError(Exception):
    """A trial failed or gave the wrong output, so it has no time to report."""


@contextlib.contextmanager
def as_command(*errors: type[Exception], under: Path | None = None) -> Iterator[Path]:
    """Gives a scratch folder. BenchmarkError and `errors` end the program with one line, and Ctrl-C with none."""
    expected: tuple[type[Exception], ...] = BenchmarkError, *errors
    try:
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=under) as folder:
            yield Path(folder)
    except expected as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def describe_machine(*, packages: Iterable[str] = (), folder: Path | None = None) -> dict[str, str]:
    """With `folder`, also the type of the file system that holds it."""
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    description = {
        "processor": f"{len(os.sched_getaffinity(0))} x {model[1] if model else platform.machine()}",
        "memory": f"{memory_bytes / (1 << 30):.0f} GiB",
        "system": f"Linux {platform.release()}, Python {platform.python_version()}",
        "packages": ", ".join(f"{name} {_version(name)}" for name in ("pbbackend", *packages)),
        "load at the start": f"{os.getloadavg()[0]:.2f}",
    }
    if folder is not None:
        description["file system"] = _file_system(folder.resolve())
    return description


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _file_system(folder: Path) -> str:
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    kinds = {Path(mount[1]): mount[2] for mount in mounts}
    return next((kinds[each] for each in (folder, *folder.parents) if each in kinds), "unknown")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    """Prints Markdown that also lines up in a terminal. Columns after the first `text_columns` are set right."""
    body = list(rows)
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * width if at < text_columns else "-" * (width - 1) + ":" for at, width in enumerate(widths)]
    print(f"\n{title}\n")
    for row in (header, rule, *body):
        cells = (cell.ljust(widths[at]) if at < text_columns else cell.rjust(widths[at]) for at, cell in enumerate(row))
        print(f"| {' | '.join(cells)} |", flush=True)


def show_progress(text: str = "") -> None:
    """One line that overwrites itself, on a terminal only. No text clears it."""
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
