"""Hubs by the names that users give them. A name is only in its hub's manifest, so it ends with the hub."""

import contextlib
import fcntl
import os
import time
import unicodedata
from collections.abc import Iterator

from pbbackend._util import short_names
from pbbackend._util.deadline import Deadline
from pbbackend.errors import BadValue, HubError
from pbbackend.ipc import shm
from pbbackend.log import _control, _succession

_LOCK_WAIT_S = 5.0


class NameInUse(HubError):
    """Another live hub has the name."""


def checked(name: object) -> str:
    name = short_names.checked(name)
    if name.startswith(shm.PREFIX):
        raise BadValue(f"name is {name!r}, but names that start with {shm.PREFIX!r} are pbbackend's own")
    return name


def describe(control: _control.Control) -> str:
    return f"{control.manifest.name or control.name} (pid {control.manifest.pid})"


def find(name: str) -> list[_control.Control]:
    """The live hubs of that name, the newest first: two during a server's upgrade. Raises HubError if there is none."""
    try:
        live = _control.live_hubs()
    except OSError as error:
        raise HubError(f"cannot look for hubs in {shm.FOLDER}: {error.strerror}") from None
    wanted = unicodedata.normalize("NFC", name)
    if found := [hub for hub in live if wanted in (hub.name, hub.manifest.name or hub.name)]:
        return found
    others = f"The live ones are {', '.join(map(describe, live))}" if live else "This user has none"
    raise HubError(f"{name!r} is not the name of a live hub. {others}")


@contextlib.contextmanager
def reserving(name: str, predecessor: _control.Control | None) -> Iterator[None]:
    """For the block that makes a hub. Raises NameInUse if a live hub other than the predecessor has the name."""
    if not name:
        yield
        return
    with _one_at_a_time():
        for hub in _succession.holders(name, set()):
            if predecessor is None or hub.name != predecessor.name:
                raise NameInUse(
                    f"the name {name!r} is already in use by the hub of process {hub.manifest.pid}: "
                    f"give this hub another, or join that one with pb.attach({name!r})"
                )
        yield


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Locks the folder itself, which leaves nothing behind. A holder that is stopped only delays the others."""
    try:
        fd = os.open(shm.FOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC)
    except OSError as error:
        raise HubError(f"cannot look for hubs in {shm.FOLDER}: {error.strerror}") from None

    def lock(wait_s: float) -> bool:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(min(wait_s, 0.002))
            return False
        return True

    try:
        Deadline(_LOCK_WAIT_S).wait(lock)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # A child that was forked meanwhile shares the descriptor.
        os.close(fd)
