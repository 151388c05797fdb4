"""A hub's control segment, as its owner, its writers and recovery open it."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Self

import msgpack

from pbbackend._core import native
from pbbackend.errors import HubError, IpcError
from pbbackend.ipc import shm

KIND = "hub"
ENVIRONMENT_VARIABLE = "PBBACKEND_HUB"


@dataclass(frozen=True, kw_only=True)
class FileSettings:
    path: str
    style: int
    level: int
    max_bytes: int | None
    keep: int | None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What never changes about a hub. The pid is for people and for finding a parent's hub, not for ownership."""

    pid: int
    exported: bool
    ring_bytes: int
    drops: bool
    files: list[FileSettings]
    takes_points: bool = False


class Control:
    def __init__(self, name: str, memory: native.Control, claim: native.Claim, manifest: Manifest) -> None:
        self.name = name
        self.native = memory
        self.claim = claim
        self.manifest = manifest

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
            manifest = Manifest(**values | {"files": [FileSettings(**file) for file in values["files"]]})
        except (ValueError, TypeError, KeyError, msgpack.UnpackException):
            raise IpcError(f"{name} is damaged, or was never finished") from None
        return cls(name, native.Control(mapping, create=False), shm.claim(name), manifest)

    def has_owner(self) -> bool:
        """Whether a process holds the hub, not counting this object's own claim."""
        return self.claim.is_held(shm.OWNER_BYTE)

    def levels(self) -> dict[str, int]:
        try:
            levels = msgpack.unpackb(self.native.read_levels(), unicode_errors="surrogatepass")
            return {name: int(level) for name, level in levels.items()}
        except (OSError, ValueError, TypeError, AttributeError, msgpack.UnpackException):
            return {}  # A log call must not raise because of this, and the default level is a safe answer.

    def set_levels(self, levels: dict[str, int]) -> None:
        try:
            self.native.write_levels(msgpack.packb(levels, unicode_errors="surrogatepass"))
        except OSError as error:
            raise HubError(f"cannot set levels for {len(levels):,} logger names: {error.strerror}") from None

    def remove(self) -> None:
        """For the owner: removes every segment of the hub, and gives it up."""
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


def is_mine(control: Control) -> bool:
    return control.manifest.pid == os.getpid()
