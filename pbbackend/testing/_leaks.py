"""Finding the named segments that a block has left, among those of everything else that runs on the machine."""

import contextlib
import gc
import os
from collections.abc import Iterator

from pbbackend.errors import IpcError
from pbbackend.ipc import shm


@contextlib.contextmanager
def no_leaked_segments() -> Iterator[None]:
    """Raises AssertionError if a segment that was made during the block is still in /dev/shm after it.

    It sees those of this process, and of processes started in the block that inherit its environment. What dead ones
    left is then removed.
    """
    tag, outer = os.urandom(shm.TAG_BYTES).hex(), os.environ.get(shm.TAG_VARIABLE)
    os.environ[shm.TAG_VARIABLE] = tag
    try:
        yield
        if _tagged(tag):
            gc.collect()  # A handle that is collected removes its name.
    finally:
        if outer is None:
            os.environ.pop(shm.TAG_VARIABLE, None)
        else:
            os.environ[shm.TAG_VARIABLE] = outer
        is_open = {name: _has_owner(name) for name in _tagged(tag)}
        for name in is_open:
            if not is_open[name]:
                shm.unlink(name)
    if is_open:
        lines = (f"\n  {name}: {'still open' if is_open[name] else 'its owner died'}" for name in is_open)
        raise AssertionError(f"segments were left in {shm.FOLDER}:{''.join(lines)}")


def _tagged(tag: str) -> list[str]:
    return [name for name in shm.names() if f"-{tag}" in name]


def _has_owner(name: str) -> bool:
    try:
        with contextlib.closing(shm.claim(name.partition(".")[0])) as claim:
            return claim.is_held(shm.OWNER_BYTE)
    except IpcError:
        return False
