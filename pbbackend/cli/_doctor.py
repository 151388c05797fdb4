"""pbbackend doctor"""

import inspect
import math
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import typer

from pbbackend._util.machine import ControlGroups, usable_cpus
from pbbackend._util.wording import counted
from pbbackend.cli._stdout import say
from pbbackend.ipc import shm
from pbbackend.log import LogHub, survey

_MIB = 1 << 20
_LOW_MEMORY_BYTES = 64 * _MIB


@dataclass(frozen=True)
class _Finding:
    text: str
    remedy: str | None = None  # Only if something needs action.


def _size(size_bytes: int) -> str:
    return f"{size_bytes / (1 << 30):,.1f} GiB" if size_bytes >= 1 << 30 else f"{size_bytes / _MIB:,.1f} MiB"


def _shared_memory(cpus: int) -> Iterator[_Finding]:
    folder = Path(shm.FOLDER)
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        yield _Finding(
            f"{folder} is missing, or this user cannot write it", f"mount -t tmpfs -o mode=1777 shm {folder}"
        )
        return
    status = os.statvfs(folder)
    if not status.f_blocks:
        yield _Finding(f"{folder} has no size limit")
        return
    size_bytes, free_bytes = status.f_blocks * status.f_frsize, shm.free_bytes()
    yield _Finding(f"{folder}: {_size(size_bytes)}, of which {_size(free_bytes)} is free")
    ring_bytes = inspect.signature(LogHub).parameters["ring_bytes"].default
    writer_bytes = survey.writer_bytes(ring_bytes)
    fit = max(free_bytes - survey.hub_bytes(), 0) // writer_bytes
    text = f"a new hub has room for {counted(fit, 'writer')}, at {writer_bytes >> 10:,} KiB each"
    if fit > cpus:
        yield _Finding(text + (f" (one hub takes up to {survey.MAX_WRITERS:,})" if fit > survey.MAX_WRITERS else ""))
        return
    wanted_mib = 64 * math.ceil((size_bytes + 2 * (cpus + 1) * writer_bytes) / (64 * _MIB))
    yield _Finding(
        f"{text}, but a parent and a worker for each CPU are {cpus + 1}",
        f"enlarge it (docker run --shm-size={wanted_mib}m, or mount -o remount,size={wanted_mib}m {folder}), "
        "or give LogHub a smaller ring_bytes",
    )


def _at_least(text: str, available: int, needed: int, remedy: str) -> _Finding:
    if available >= needed:
        return _Finding(text)
    return _Finding(f"{text}, but a worker for each CPU may need {needed:,}", remedy)


def _limits(cpus: int) -> Iterator[_Finding]:
    cgroups = ControlGroups()
    quota = cgroups.cpus()
    yield _Finding(f"CPUs: {cpus}" + ("" if quota is None else f", with a cgroup quota of {quota:g}"))

    descriptors, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], 64 + 4 * cpus
    remedy = f"ulimit -n {max(4096, needed)}, or docker run --ulimit nofile={max(4096, needed)}"
    yield _at_least(f"descriptors: {descriptors:,} a process", descriptors, needed, remedy)

    processes, needed = resource.getrlimit(resource.RLIMIT_NPROC)[0], 16 + 2 * cpus
    if processes == resource.RLIM_INFINITY:
        yield _Finding("processes: no limit for this user")
    else:
        yield _at_least(f"processes: {processes:,} for this user", processes, needed, f"ulimit -u {max(4096, needed)}")
    if (tasks := cgroups.tasks()) is not None:
        text = f"processes in the cgroup: {tasks.left:,} left of {tasks.limit:,}"
        yield _at_least(text, tasks.left, needed, "raise the limit (docker run --pids-limit, or systemd's TasksMax)")

    if (memory := cgroups.memory_bytes()) is None:
        yield _Finding("memory: no cgroup limit")
    else:
        remedy = "raise the limit (docker run --memory, or systemd's MemoryMax); shared memory counts towards it"
        text = f"memory in the cgroup: {_size(memory.left)} left of {_size(memory.limit)}"
        yield _Finding(text, remedy if memory.left < _LOW_MEMORY_BYTES else None)


def _live_hubs(groups: list[survey.SegmentGroup]) -> Iterator[_Finding]:
    for group in groups:
        if group.is_live and (manifest := group.manifest) is not None:
            files = ", ".join(file.path for file in manifest.files) or "no file"
            yield _Finding(f"{group.title}: pid {manifest.pid}, {counted(group.writers, 'writer')}, writes {files}")
        elif group.is_live and group.error is not None:
            yield _Finding(f"in use, but not readable from here: {group.error}")


def _leftovers(groups: list[survey.SegmentGroup]) -> Iterator[_Finding]:
    for group in groups:
        if group.is_live:
            continue
        size, removal = _size(group.size_bytes), f"rm {shm.path(group.name)}*"
        if (manifest := group.manifest) is not None:
            files = ", ".join(file.path for file in manifest.files) or "standard output"
            text = f"{group.title}: the hub of pid {manifest.pid} died, and holds {size}"
            yield _Finding(text, f"`pbbackend recover` frees it, and saves its unwritten records to {files}")
        elif isinstance(group.error, shm.OtherLayout):
            text = f"{group.name}: left by a pbbackend with another layout version, and holds {size}"
            yield _Finding(text, f"run `pbbackend recover` of that version, or give up its records: {removal}")
        elif group.error is not None and group.has_rings:
            yield _Finding(f"{group.error}; it holds {size}", f"its records cannot be saved: {removal}")
        else:
            yield _Finding(f"{group.name}: its owner is gone, and it holds {size}", "`pbbackend recover` frees it")


def doctor() -> None:
    """Check /dev/shm, limits, live hubs and leftovers.

    Nothing is changed. The exit status is 1 if something needs action.
    """
    cpus = usable_cpus()
    groups = survey.segment_groups() if os.access(shm.FOLDER, os.R_OK | os.X_OK) else []
    sections = {
        "Shared memory": list(_shared_memory(cpus)),
        "Limits": list(_limits(cpus)),
        "Live hubs": list(_live_hubs(groups)),
        "Leftovers": list(_leftovers(groups)),
    }
    lines = []
    for title, findings in sections.items():
        lines.append(title)
        for finding in findings or [_Finding("none")]:
            if finding.remedy is None:
                lines.append(f"  {finding.text}")
            else:
                lines += [f"  PROBLEM: {finding.text}", f"    remedy: {finding.remedy}"]
    problems = sum(finding.remedy is not None for findings in sections.values() for finding in findings)
    lines += ["", f"{counted(problems, 'problem')} found." if problems else "Nothing needs action."]
    say(*lines)
    if problems:
        raise typer.Exit(1)
