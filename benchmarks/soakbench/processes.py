"""The host's processes as /proc shows them: which is which, and what they hold."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_MIB = 1 << 20


def _state_and_parent(pid: int) -> tuple[bytes, int]:
    try:
        state, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return b"", 0
    return state, int(parent)


def is_running(pid: int) -> bool:
    return _state_and_parent(pid)[0] == b"R"


def parent(pid: int) -> int:
    """0 for a process that has gone."""
    return _state_and_parent(pid)[1]


def children() -> defaultdict[int, list[int]]:
    """Of every process, by its pid."""
    found = defaultdict(list)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        found[parent(pid)].append(pid)
    return found


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    kind: str
    stubs: tuple[int, ...] = ()


def under(host: int) -> list[Process]:
    """Its writers, its templates and their stubs. One that is between fork and exec, or has ended, is left out."""
    found, family = [], children()
    for pid in family[host]:
        with contextlib.suppress(OSError):
            command = Path(f"/proc/{pid}/cmdline").read_bytes()
            if b"soakbench.writer" in command:
                found.append(Process(pid, host, "writer"))
            elif b"stub/__main__.py" in command:
                job = "training" if b"pbbackend.training" in command else "serving"
                found.append(Process(pid, host, f"{job} template", tuple(family[pid])))
                found += [Process(stub, pid, f"{job} stub") for stub in family[pid]]
    return found


def _held(pid: int) -> tuple[float, int, int]:
    """Pages of files are left out: their share changes whenever any program on the machine loads torch."""
    try:
        sizes = re.findall(r"^Pss_(?:Anon|Shmem):\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE)
        descriptors, threads = (len(os.listdir(f"/proc/{pid}/{folder}")) for folder in ("fd", "task"))
    except OSError:
        return 0, 0, 0
    return (sum(map(int, sizes)) << 10) / _MIB, descriptors, threads


def measure(host: int, others: Iterable[Process]) -> dict[str, float]:
    held = [_held(pid) for pid in (host, *(process.pid for process in others))]
    gauges = "PSS, MiB", "descriptors", "threads"
    return {
        **{f"host's {gauge}": value for gauge, value in zip(gauges, held[0], strict=True)},
        **{f"tree's {gauge}": sum(values) for gauge, values in zip(gauges, zip(*held, strict=True), strict=True)},
    }
