"""Lists, measures and kills the processes below this one."""

import contextlib
import ctypes
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_SHARED_FILES = ("/memfd:", "/dev/shm/")


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent ends, so that none leaves the tree."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def descendants(pid: int | None = None) -> list[psutil.Process]:
    return psutil.Process(pid).children(recursive=True)


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def end_descendants() -> None:
    """Kills and reaps them all. Call `adopt_orphans` before starting them."""
    while left := descendants():
        kill(left)
        with contextlib.suppress(ChildProcessError):
            os.wait()


def pss_bytes(processes: Iterable[psutil.Process]) -> Counter[str]:
    """Their proportional set size: "Pss", and its parts "Pss_Anon", "Pss_File" and "Pss_Shmem", which psutil lacks."""
    total: Counter[str] = Counter()
    for process in processes:
        with contextlib.suppress(OSError):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total.update({name: int(kib) << 10 for name, kib in re.findall(r"^(Pss\w*):\s+(\d+)", rollup, re.M)})
    return total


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
    processes = descendants()
    pss = pss_bytes(processes)
    files: dict[tuple[int, int], int] = {}
    for process in processes:
        with contextlib.suppress(OSError):
            files |= _shared_files(Path("/proc", str(process.pid)))
    return pss["Pss"] + max(sum(files.values()) - pss["Pss_Shmem"], 0)
