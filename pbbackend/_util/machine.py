"""What this process may use of the machine, under either version of control groups."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_NO_LIMIT = 1 << 60  # Version 1 writes "none" as a number above this.


@dataclass(frozen=True)
class Allowance:
    limit: int
    used: int

    @property
    def left(self) -> int:
        return max(self.limit - self.used, 0)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _number(*paths: Path) -> int | None:
    """From the first of the files that exists. None stands for no limit."""
    word = next((words[0] for words in map(_words, paths) if words), "")
    return int(word) if word.isdecimal() and int(word) < _NO_LIMIT else None


class ControlGroups:
    """A group is bound by its ancestors' limits too, so each answer is the tightest of them, or None."""

    def __init__(self, membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> None:
        self._root = root
        try:
            self._groups = [line.split(":", 2)[1:] for line in membership.read_text().splitlines()]
        except OSError:
            self._groups = []

    def _folders(self, controller: str) -> Iterator[Path]:
        for controllers, group in self._groups:
            if not controllers or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                yield from (self._root / controllers / each for each in (own, *own.parents))

    def memory_bytes(self) -> Allowance | None:
        """Cached files do not count as used, because the kernel takes them back."""
        found = []
        for folder in self._folders("memory"):
            if (limit := _number(folder / "memory.max", folder / "memory.limit_in_bytes")) is not None:
                words = _words(folder / "memory.stat")
                counts = dict(zip(words[::2], words[1::2], strict=False))
                kinds = "active_file", "inactive_file"
                cached = sum(int(counts.get(f"total_{kind}", counts.get(kind, 0))) for kind in kinds)
                used = _number(folder / "memory.current", folder / "memory.usage_in_bytes") or 0
                found.append(Allowance(limit, max(used - cached, 0)))
        return min(found, key=lambda each: each.left, default=None)

    def tasks(self) -> Allowance | None:
        """Processes and threads together."""
        found = [
            Allowance(limit, _number(folder / "pids.current") or 0)
            for folder in self._folders("pids")
            if (limit := _number(folder / "pids.max")) is not None
        ]
        return min(found, key=lambda each: each.left, default=None)

    def cpus(self) -> float | None:
        found = []
        for folder in self._folders("cpu"):
            words = _words(folder / "cpu.max") or [
                *_words(folder / "cpu.cfs_quota_us"),
                *_words(folder / "cpu.cfs_period_us"),
            ]
            if len(words) == 2 and all(map(str.isdecimal, words)):
                found.append(int(words[0]) / int(words[1]))
        return min(found, default=None)


def usable_cpus() -> int:
    """The CPUs that it may run on, or its control groups' quota, rounded up, if that is less."""
    cpus, quota = len(os.sched_getaffinity(0)), ControlGroups().cpus()
    return cpus if quota is None else min(cpus, math.ceil(quota))
