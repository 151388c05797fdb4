"""Numbered records, and a count of the calls that returned, kept in a mapped file that outlives a kill."""

import itertools
import mmap
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from soakbench.plan import RING_BYTES, Plan

_LARGE_EVERY = 2000
_STUB_STDERR = " <stderr>:0 "
_LINE = re.compile(r" numbered (\S+) (\d+) (.*)")


def payload(number: int) -> str:
    """What a record must hold. Some are too large for a ring, and travel in a segment of their own."""
    return f"{number:08x}" * (RING_BYTES // 12 if number % _LARGE_EVERY == _LARGE_EVERY - 1 else 1)


class CallCounter:
    """Counts one thread's calls. Its name is the kind, the pid, and a random token because pids are reused."""

    def __init__(self, kind: str) -> None:
        self.name = f"{kind}-{os.getpid()}-{os.urandom(4).hex()}"
        folder = Plan.inherited().folder / "counters"
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / self.name).open("xb+") as file:
            file.truncate(8)
            self._returned = memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")

    @property
    def returned(self) -> int:
        return self._returned[0]

    def count(self) -> None:
        self._returned[0] += 1

    def log(self, call: Callable[..., object]) -> None:
        number = self._returned[0]
        call("numbered %s %d %s", self.name, number, payload(number))
        self._returned[0] = number + 1


def pid_of(name: str) -> int:
    return int(name.split("-")[1])


def read_counters(folder: Path, *kinds: str) -> dict[str, int]:
    paths = (path for kind in kinds for path in (folder / "counters").glob(f"{kind}-*"))
    # A process that was killed while it made the file has left it empty.
    return {path.name: memoryview(path.read_bytes().ljust(8, b"\0")).cast("Q")[0] for path in paths}


def numbered(lines: Iterable[str]) -> Iterator[tuple[str, int, bool]]:
    """Yields each record's counter, number and whether it is whole. Skips the indented ones that errors quote."""
    for line in lines:
        if not line.startswith(" ") and (found := _LINE.search(line)):
            yield found[1], int(found[2]), found[3] == payload(int(found[2]))


def with_fallbacks(
    read_log: Callable[[], Iterable[str]], printed: Iterable[str] = ()
) -> Iterator[tuple[str, int, bool]]:
    """As `numbered`, with the records of processes that could not reach their hub put in their places by number.

    A writer prints those to standard error. A stub's standard error is in the log, but comes a moment late.
    """
    fallbacks: defaultdict[str, deque[tuple[str, int, bool]]] = defaultdict(deque)
    for record in numbered(itertools.chain(printed, (line for line in read_log() if _STUB_STDERR in line))):
        fallbacks[record[0]].append(record)
    for record in numbered(line for line in read_log() if _STUB_STDERR not in line):
        waiting = fallbacks[record[0]]
        while waiting and waiting[0][1] < record[1]:
            yield waiting.popleft()
        yield record
    yield from itertools.chain.from_iterable(fallbacks.values())
