"""What this user has in /dev/shm, and whether its owners live. Claims are tested, and never taken."""

import contextlib
import time
from dataclasses import dataclass

from pbbackend._core import native
from pbbackend.errors import IpcError
from pbbackend.ipc import shm
from pbbackend.log import _control
from pbbackend.log._link import _FIRST_SLOT_BYTE

_SECOND_LOOK_S = 0.1


@dataclass(frozen=True, kw_only=True)
class Family:
    """A segment, together with those that are named after it, such as a hub's rings."""

    name: str
    size_bytes: int
    is_live: bool = False
    has_rings: bool = False
    manifest: _control.Manifest | None = None  # Of a hub that can be read.
    writers: int = 0
    error: IpcError | None = None  # Why it cannot be read.


def survey() -> list[Family]:
    """Raises OSError if /dev/shm cannot be listed."""
    first = _look()
    if all(family.is_live for family in first):
        return first
    # A segment that is just being made or removed has no owner for a moment.
    time.sleep(_SECOND_LOOK_S)
    abandoned = {family.name for family in first if not family.is_live}
    return [family for family in _look() if family.is_live or family.name in abandoned]


def _look() -> list[Family]:
    members: dict[str, list[str]] = {}
    for name in shm.names():
        members.setdefault(name.partition(".")[0], []).append(name)
    return [_examine(name, names) for name, names in members.items()]


def _examine(name: str, members: list[str]) -> Family:
    size_bytes = 0
    for member in members:
        with contextlib.suppress(FileNotFoundError):
            size_bytes += (shm.FOLDER / member).stat().st_blocks * 512
    is_live, manifest, writers, error = False, None, 0, None
    try:
        with contextlib.closing(shm.claim(name)) as claim:
            is_live = claim.is_held(shm.OWNER_BYTE)
            if _control.is_hub_name(name):
                control = _control.Control.open(name)
                control.claim.close()
                manifest = control.manifest
                writers = sum(claim.is_held(_FIRST_SLOT_BYTE + slot) for slot in range(native.MAX_SLOTS))
    except shm.NoSuchSegment:
        pass
    except IpcError as problem:
        error = problem
    return Family(
        name=name,
        size_bytes=size_bytes,
        is_live=is_live,
        has_rings=members != [name],
        manifest=manifest,
        writers=writers,
        error=error,
    )
