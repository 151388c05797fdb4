"""A hub's control segment, as its owner, its writers and recovery open it."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Self

import msgpack

from pbbackend._core import native
from pbbackend.errors import IpcError
from pbbackend.ipc import shm
from pbbackend.log._levels import LevelStore

KIND = "hub"
ENVIRONMENT_VARIABLE = "PBBACKEND_HUB"

# Sets of the kinds of record, a bit for each.
LOG_RECORDS = 1 << native.KIND_LOG | 1 << native.KIND_NOTICE
POINTS = 1 << native.KIND_POINT


@dataclass(frozen=True)
class Filter:
    """Which records a sink gets."""

    kinds: int = LOG_RECORDS
    min_level: int = 0

    def takes(self, kind: int) -> bool:
        return bool(self.kinds >> kind & 1)


@dataclass(frozen=True, kw_only=True)
class FileSettings:
    """A sink that is a regular file: all that the hub, or recovery in its place, needs to write it."""

    filter: Filter
    line_format: bytes
    path: str
    max_bytes: int | None = None
    keep: int | None = None
    points_folder: str | None = None  # Where the files that points carry are saved.


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What never changes about a hub. The pid is for people and for finding a parent's hub, not for ownership."""

    pid: int
    exported: bool
    ring_bytes: int
    drops_when_full: bool
    files: list[FileSettings]
    takes_points: bool


class Control:
    def __init__(self, name: str, memory: native.Control, claim: native.Claim, manifest: Manifest) -> None:
        self.name = name
        self.native = memory
        self.claim = claim
        self.manifest = manifest
        self.levels = LevelStore(memory)

    @classmethod
    def create(cls, manifest: Manifest) -> Self:
        packed = msgpack.packb(asdict(manifest), unicode_errors="surrogatepass")
        name, mapping, claim = shm.create_owned(KIND, native.CONTROL_BYTES + len(packed))
        memory = native.Control(mapping, create=True)
        shm.body(mapping)[native.CONTROL_BYTES :] = packed
        return cls(name, memory, claim, manifest)

    @classmethod
    def open(cls, name: str) -> Self:
        """Raises IpcError for a hub that does not exist, is another user's, or cannot be read."""
        mapping = shm.open_existing(name, KIND, native.CONTROL_BYTES)
        try:
            values = msgpack.unpackb(shm.body(mapping)[native.CONTROL_BYTES :], unicode_errors="surrogatepass")
            files = [FileSettings(**file | {"filter": Filter(**file["filter"])}) for file in values["files"]]
            manifest = Manifest(**values | {"files": files})
        except (ValueError, TypeError, KeyError, msgpack.UnpackException):
            raise IpcError(f"{name} is damaged, or was never finished") from None
        return cls(name, native.Control(mapping, create=False), shm.claim(name), manifest)

    def has_owner(self) -> bool:
        """Whether a process holds the hub, not counting this object's own claim."""
        return self.claim.is_held(shm.OWNER_BYTE)

    def remove(self) -> None:
        """For the owner: removes every segment of the hub, and releases its claim."""
        try:
            remove_segments(self.name)
        finally:
            self.claim.close()


def remove_segments(hub: str) -> None:
    # The hub first: if this process is killed half way, recovery must not take the missing rings for lost records.
    shm.unlink(hub)
    for name in shm.names():
        if name.startswith(f"{hub}."):
            shm.unlink(name)


def exists(hub: str) -> bool:
    return (shm.FOLDER / hub).exists()


def is_hub_name(name: str) -> bool:
    return name.startswith(f"{shm.PREFIX}{KIND}-") and "." not in name


def readable_hubs() -> Iterator[Control]:
    """This user's hubs, live and dead."""
    for name in filter(is_hub_name, shm.names()):
        try:
            yield Control.open(name)
        except IpcError:
            continue


def runs_here(control: Control) -> bool:
    return control.manifest.pid == os.getpid()
