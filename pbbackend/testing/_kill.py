"""Killing a real writer at a chosen point."""

import contextlib
import ctypes
import mmap
import os
import re
import signal
from collections.abc import Callable
from pathlib import Path

from pbbackend._util.deadline import Deadline
from pbbackend.errors import BadValue, Error
from pbbackend.ipc import shm
from pbbackend.log.routing import has_hub
from pbbackend.testing._child import Child

# A line of /proc/self/maps for the start of a Ring, or of a writer's ring to its hub.
_RING = re.compile(rf"^(\w+)-\w+ rw-s 0+ .*/{shm.PREFIX}(?:ring-\w+|hub-\w+\.\d+)(?: \(deleted\))?$", re.MULTILINE)
_FAULTED = int(signal.SIGSEGV)  # As an exit code.


def kill_writer(write: Callable[[int], object], *, after: int, mid_write: bool = False, timeout_s: float = 60.0) -> int:
    """Calls `write(0)`, `write(1)` and so on in a forked child, and kills it once `after` calls have returned.

    With `mid_write`, it dies inside the next call instead: in a log call or a `Ring.put` that has begun, but has not
    published. Returns the child's pid, when it is dead. Raises Error if it ended in any other way, or ran out of time.
    """
    if not isinstance(after, int) or after < 0:
        raise BadValue(f"after is {after!r}, but must be a whole number from 0 up")

    def work() -> None:
        for number in range(after):
            write(number)
        if mid_write:
            _die_at_next_store_to_a_ring_header()
            write(after)
            raise Error(f"write({after}) returned without a record or a message for a ring that was open before it")
        os.kill(os.getpid(), signal.SIGKILL)

    with contextlib.closing(Child(work)) as child:
        Deadline(timeout_s).wait(lambda wait_s: child.wait(wait_s) is not None)
        if (code := child.wait(0)) is None:
            raise Error(f"the writer was still running after {timeout_s:g} s: is it waiting for room in a full ring?")
        if code != (_FAULTED if mid_write else -signal.SIGKILL):
            raise Error(f"the writer ended by itself, with exit code {code}\n{child.failure()}".rstrip())
        return child.pid


def _die_at_next_store_to_a_ring_header() -> None:
    """Publishing is a store to the ring's first page. That is made read-only, and the fault's handler is `_exit`."""
    has_hub()  # Makes this process's ring, if it has logged nothing yet.
    libc = ctypes.CDLL(None, use_errno=True)
    libc.signal(signal.SIGSEGV, libc["_exit"])
    for start in _RING.findall(Path("/proc/self/maps").read_text(errors="replace")):
        if libc.mprotect(ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ):
            raise OSError(ctypes.get_errno(), "cannot make a ring read-only")
