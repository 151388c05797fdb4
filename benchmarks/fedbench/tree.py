"""The processes under this one: their memory, and their end."""

import contextlib
import ctypes
import os
import re
import signal
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_SHARED_FILES = ("/memfd:", "/dev/shm/")


def adopt_orphans() -> None:
    """So that no process leaves the tree when its parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def descendants(ancestor: int | None = None) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            after_name = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2]
            children.setdefault(int(after_name.split()[1]), []).append(int(name))
    found = children.pop(ancestor or os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def end_descendants() -> None:
    while left := descendants():
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.wait()


def _shared_files(process: Path) -> dict[tuple[int, int], int]:
    """The bytes in each memfd or /dev/shm file that it has open or mapped, by device and inode."""
    paths = set(re.findall(r" (/dev/shm/.+)", (process / "maps").read_text(errors="replace")))
    for link in (process / "fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith(_SHARED_FILES):
                paths.add(link)
    files = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            files[status.st_dev, status.st_ino] = status.st_blocks * 512
    return files


def memory_bytes() -> int:
    """The descendants' PSS, with each shared-memory file counted once and in full.

    PSS alone misses the pages of such a file that no process has mapped and touched.
    """
    pss = mapped_shared = 0
    files: dict[tuple[int, int], int] = {}
    for pid in descendants():
        process = Path("/proc", str(pid))
        with contextlib.suppress(OSError):
            kib = dict(re.findall(r"^(Pss\w*):\s+(\d+)", (process / "smaps_rollup").read_text(), re.MULTILINE))
            pss += int(kib.get("Pss", 0)) << 10
            mapped_shared += int(kib.get("Pss_Shmem", 0)) << 10
            files |= _shared_files(process)
    return pss + max(sum(files.values()) - mapped_shared, 0)
