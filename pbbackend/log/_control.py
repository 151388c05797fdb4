"""A hub's control segment, as its owner, its writers and recovery open it."""

import os
import struct
import threading
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self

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

# What a line format needs of a record's origin (_core/log/origin.h). Any of them brings the thread and the process.
WANTS_THREAD, WANTS_TASK, WANTS_TRACE = 1, 2, 4

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_MANIFEST_SIZE = struct.Struct("<I")
_MANIFEST_AT = native.CONTROL_BYTES + _MANIFEST_SIZE.size


# Every writer imports these three, and `dataclasses` would add a quarter to the time that its imports take.
class Filter(NamedTuple):
    """Which records a sink gets."""

    kinds: int = LOG_RECORDS
    min_level: int = 0

    def takes(self, kind: int) -> bool:
        return bool(self.kinds >> kind & 1)

    def covers(self, other: "Filter") -> bool:
        """Whether it passes every record that the other does."""
        return not other.kinds & ~self.kinds and self.min_level <= other.min_level


class Period(NamedTuple):
    """When a file is rotated: whenever the clock shows `offset_s` past a multiple of the length, counted from 1970."""

    length: int
    unit: Literal["seconds", "months"] = "seconds"
    offset_s: int = 0
    is_local: bool = False


class FileSettings(NamedTuple):
    """A sink that is a regular file: all that the hub, or recovery in its place, needs to write it."""

    filter: Filter
    line_format: bytes
    path: str
    max_bytes: int | None = None
    period: Period | None = None
    keep: int | None = None
    compress: bool = False
    points_folder: str | None = None  # Where the files that points carry are saved.

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        period = values["period"] and Period(**values["period"])
        return cls(**values)._replace(filter=Filter(**values["filter"]), period=period)


class Manifest(NamedTuple):
    """What never changes about a hub. The pid is for people and for finding a parent's hub, not for ownership."""

    pid: int
    name: str  # The one that the user gave it, if any.
    setup: str  # Stands for the settings in a `dictConfig` that made it, if one did.
    started_at: float
    exported: bool
    ring_bytes: int
    drops_when_full: bool
    files: list[FileSettings]
    takes_points: bool
    consoles: list[str]  # The `console.identity` of each stream that shows an uncaught exception's record.
    journal: Filter | None  # Which records the journal has, if there is one.
    console_sinks: list[tuple[str, int]]  # The identity and the level of each sink that writes lines to a stream.
    first_levels: dict[str, int]
    wants: int
    redact: list[tuple[str, int]]
    fields: bytes  # Packed. Every log record gets them.
    time_zone: bytes  # The hub's, from _time_zone.py, if a recovery would need it.
    program: str  # Stands for the command line of the hub's process.

    @property
    def paths(self) -> set[str]:
        return {file.path for file in self.files}


class Control:
    def __init__(
        self, name: str, memory: native.Control, claim: native.Claim, manifest: Manifest, manifest_bytes: int
    ) -> None:
        self.name = name
        self.native = memory
        self.claim = claim
        self.manifest = manifest
        self.levels = LevelStore(memory)
        self.journal_offset = -(-(native.HEADER_BYTES + _MANIFEST_AT + manifest_bytes) // _PAGE_BYTES) * _PAGE_BYTES
        self._renewing = threading.RLock()

    @classmethod
    def create(cls, manifest: Manifest) -> Self:
        packed = msgpack.packb(_as_maps(manifest), unicode_errors="surrogatepass")
        name, mapping, claim = shm.create_owned(KIND, _MANIFEST_AT + len(packed))
        memory = native.Control(mapping, create=True)
        shm.body(mapping)[native.CONTROL_BYTES :] = _MANIFEST_SIZE.pack(len(packed)) + packed
        return cls(name, memory, claim, manifest, len(packed))

    @classmethod
    def open(cls, name: str) -> Self:
        """Raises IpcError for a hub that does not exist, is another user's, or cannot be read."""
        mapping = shm.open_existing(name, KIND, _MANIFEST_AT)
        (size,) = _MANIFEST_SIZE.unpack_from(shm.body(mapping), native.CONTROL_BYTES)
        try:
            values = msgpack.unpackb(shm.body(mapping)[_MANIFEST_AT:][:size], unicode_errors="surrogatepass")
            files = [FileSettings.from_dict(file) for file in values["files"]]
            journal = values["journal"] and Filter(**values["journal"])
            manifest = Manifest(**values | {"files": files, "journal": journal})
        except (ValueError, TypeError, KeyError, msgpack.UnpackException):
            raise IpcError(f"{name} is damaged, or was never finished") from None
        return cls(name, native.Control(mapping, create=False), shm.claim(name), manifest, size)

    def has_owner(self) -> bool:
        """Whether a process holds the hub, not counting this object's own claim."""
        return self.claim.is_held(shm.OWNER_BYTE)

    def is_live(self) -> bool:
        """For any process but the hub's own object: whether the hub still admits writers."""
        return not self.native.is_closed() and self.has_owner()

    def has_partner(self) -> bool:
        """Whether the hub that this one shares its files with has neither closed nor been recovered."""
        return exists(f"{shm.PREFIX}{KIND}-{self.native.partner_id():016x}")

    def read_journal(self) -> bytes:
        """For recovery: the lines that some sink of the dead hub was still to get."""
        start_pos, end_pos = self.native.journal_span()
        size = min(max(end_pos - start_pos, 0), native.JOURNAL_BYTES)
        at = (end_pos - size) % native.JOURNAL_BYTES
        first_bytes = min(size, native.JOURNAL_BYTES - at)
        with open(shm.path(self.name), "rb") as file:
            first = os.pread(file.fileno(), first_bytes, self.journal_offset + at)
            return first + os.pread(file.fileno(), size - first_bytes, self.journal_offset)

    # For the owner.

    def succeed(self, predecessor: "Control") -> None:
        """Makes the two hubs take turns at their files."""
        self.native.succeed(predecessor.native, _id_of(predecessor.name), _id_of(self.name))

    def change_level(self, name: str, level: int | None) -> None:
        with self._renewing:
            self.levels.change(name, level)

    def close(self) -> None:
        """Admits no more writers, and sends those that it has elsewhere."""
        with self._renewing:
            self.native.close()

    def renew(self) -> "native.Claim | None":
        """Puts a new segment under the hub's name, and closes the old one, so that its writers join again.

        Returns the claim on the old one, for the caller to close. Does nothing if the hub is closed.
        """
        with self._renewing:
            if self.native.is_closed():
                return None
            fresh = self.create(self.manifest)
            try:
                fresh.levels.write(self.levels.read())
                for name in shm.names():
                    if name.removeprefix(f"{self.name}.").isdecimal():
                        shm.unlink(name)
                os.replace(shm.path(fresh.name), shm.path(self.name))
            except BaseException:
                fresh.remove()
                raise
            old_memory, old_claim = self.native, self.claim
            self.native, self.claim, self.levels = fresh.native, fresh.claim, fresh.levels
            old_memory.close()
            return old_claim

    def remove(self) -> None:
        """Removes every segment of the hub, and releases its claim."""
        try:
            remove_segments(self.name)
        finally:
            self.claim.close()


def _as_maps(value: object) -> object:
    """Named tuples become maps, at any depth."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {name: _as_maps(member) for name, member in value._asdict().items()}
    return [_as_maps(member) for member in value] if isinstance(value, list) else value


def _id_of(hub: str) -> int:
    return int(hub.rpartition("-")[2], 16)


def remove_segments(hub: str) -> None:
    # The hub first: if this process is killed half way, recovery must not take the missing rings for lost records.
    shm.unlink(hub)
    for name in shm.names():
        if name.startswith(f"{hub}."):
            shm.unlink(name)


def exists(hub: str) -> bool:
    return os.path.exists(shm.path(hub))


def is_hub_name(name: str) -> bool:
    return name.startswith(f"{shm.PREFIX}{KIND}-") and "." not in name


def readable_hubs() -> Iterator[Control]:
    """This user's hubs, live and dead."""
    for name in filter(is_hub_name, shm.names()):
        try:
            yield Control.open(name)
        except IpcError:
            continue


def live_hubs() -> list[Control]:
    """This user's, the newest first."""
    return sorted(filter(Control.is_live, readable_hubs()), key=lambda control: -control.manifest.started_at)


def runs_here(control: Control) -> bool:
    return control.manifest.pid == os.getpid()
