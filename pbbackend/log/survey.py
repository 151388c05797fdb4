"""What this user has in /dev/shm, and whether its owners live. Claims are tested, and never taken."""

import contextlib
import math
import mmap
import os
import time
from dataclasses import dataclass

from pbbackend._core import native
from pbbackend.errors import IpcError
from pbbackend.ipc import shm
from pbbackend.log import _control
from pbbackend.log._connection import FIRST_SLOT_BYTE

_RESCAN_DELAY_S = 0.1

MAX_WRITERS = native.MAX_SLOTS  # Of one hub.


def hub_bytes() -> int:
    """What a hub takes of /dev/shm before any writer joins, apart from the few bytes of its manifest."""
    return _in_whole_pages(native.CONTROL_BYTES)


def writer_bytes(ring_bytes: int) -> int:
    """What each writer takes of /dev/shm."""
    return _in_whole_pages(native.WRITER_OVERHEAD + ring_bytes)


def _in_whole_pages(body_bytes: int) -> int:
    return math.ceil((native.HEADER_BYTES + body_bytes) / mmap.PAGESIZE) * mmap.PAGESIZE


@dataclass(frozen=True, kw_only=True)
class SegmentGroup:
    """A segment, together with those that are named after it, such as a hub's rings."""

    name: str
    size_bytes: int
    is_live: bool = False
    has_rings: bool = False
    manifest: _control.Manifest | None = None  # Of a hub that can be read.
    writers: int = 0
    error: IpcError | None = None  # Why it cannot be read.

    @property
    def title(self) -> str:
        """With the name that a hub was given."""
        return f"{self.manifest.name} ({self.name})" if self.manifest is not None and self.manifest.name else self.name


def segment_groups() -> list[SegmentGroup]:
    """Raises OSError if /dev/shm cannot be listed."""
    first = _scan()
    if all(group.is_live for group in first):
        return first
    # A segment that is just being made or removed has no owner for a moment.
    time.sleep(_RESCAN_DELAY_S)
    abandoned = {group.name for group in first if not group.is_live}
    return [group for group in _scan() if group.is_live or group.name in abandoned]


def _scan() -> list[SegmentGroup]:
    members: dict[str, list[str]] = {}
    for name in shm.names():
        members.setdefault(name.partition(".")[0], []).append(name)
    return [_examine(name, names) for name, names in members.items()]


def _examine(name: str, members: list[str]) -> SegmentGroup:
    size_bytes = 0
    for member in members:
        with contextlib.suppress(FileNotFoundError):
            size_bytes += os.stat(shm.path(member)).st_blocks * 512
    is_live, manifest, writers, error = False, None, 0, None
    try:
        with contextlib.closing(shm.claim(name)) as claim:
            is_live = claim.is_held(shm.OWNER_BYTE)
            if _control.is_hub_name(name):
                control = _control.Control.open(name)
                control.claim.close()
                manifest = control.manifest
                writers = sum(claim.is_held(FIRST_SLOT_BYTE + slot) for slot in range(MAX_WRITERS))
    except shm.NoSuchSegment:
        pass
    except IpcError as problem:
        error = problem
    return SegmentGroup(
        name=name,
        size_bytes=size_bytes,
        is_live=is_live,
        has_rings=members != [name],
        manifest=manifest,
        writers=writers,
        error=error,
    )
