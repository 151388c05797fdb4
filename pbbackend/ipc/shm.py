"""Named POSIX shared memory with our header: making it, mapping it, owning it and removing it."""

import contextlib
import errno
import os
import re
import struct

import posix_ipc

from pbbackend._core import native
from pbbackend.errors import BadValue, IpcError

FOLDER = "/dev/shm"
PREFIX = "pbbackend-"
OWNER_BYTE = 0
TAG_VARIABLE, TAG_BYTES = "PBBACKEND_SEGMENT_TAG", 4  # The start of new ids, by which a test knows its own segments.

_HEADER = struct.Struct("<12sI16s")  # The front of pb_segment_header.
_MAGIC = b"pbbackend".ljust(12, b"\0")
_NAME = re.compile(rf"{PREFIX}[a-z]+-[0-9a-f]{{16}}(\.\w+)?", re.ASCII)


class NoSuchSegment(IpcError, FileNotFoundError):
    """The name is not in use."""


class OtherLayout(IpcError):
    """Another version of pbbackend made the segment."""


def path(name: str) -> str:
    return f"{FOLDER}/{name}"


def names() -> list[str]:
    """This user's segments. Root's include those that its hubs' children made after changing their user."""
    owners = {}
    for entry in os.scandir(FOLDER):
        with contextlib.suppress(FileNotFoundError):
            if _NAME.fullmatch(entry.name):
                owners[entry.name] = entry.stat(follow_symlinks=False).st_uid
    user = os.geteuid()
    if user == 0:  # `hub.part` goes with its hub, and is root's to remove once that is gone.
        owners = {name: owners.get(name.partition(".")[0], 0) for name in owners}
    return sorted(name for name, owner in owners.items() if owner == user)


def create(name: str, kind: str, body_bytes: int) -> native.Mapping:
    """Makes a segment that only this user can open."""
    memory = _create_empty(name)
    return _fill(memory, name, kind, body_bytes)


def create_owned(kind: str, body_bytes: int) -> tuple[str, native.Mapping, native.Claim]:
    """Makes a segment under a new name. It counts as abandoned once the claim is closed or this process has died."""
    while True:
        name = f"{PREFIX}{kind}-{_new_id()}"
        memory = _create_empty(name)
        try:
            ownership = claim(name)
            # Until it is claimed, a clean-up elsewhere may take the segment for abandoned and remove it.
            owned = ownership.take(OWNER_BYTE) and os.fstat(memory.fd).st_nlink > 0
        except NoSuchSegment:
            owned = False
        except BaseException:
            memory.close_fd()
            unlink(name)
            raise
        if owned:
            return name, _fill(memory, name, kind, body_bytes), ownership
        memory.close_fd()
        unlink(name)


def _new_id() -> str:
    tag = os.environ.get(TAG_VARIABLE, "")
    is_tagged = len(tag) == 2 * TAG_BYTES and not tag.strip("0123456789abcdef")
    return tag + os.urandom(8 - TAG_BYTES).hex() if is_tagged else os.urandom(8).hex()


def _create_empty(name: str) -> posix_ipc.SharedMemory:
    try:
        return posix_ipc.SharedMemory(f"/{name}", posix_ipc.O_CREX, mode=0o600)
    except (posix_ipc.Error, OSError, ValueError) as error:
        raise IpcError(f"cannot make shared memory in {FOLDER}: {error}") from None


def _fill(memory: posix_ipc.SharedMemory, name: str, kind: str, body_bytes: int) -> native.Mapping:
    size = native.HEADER_BYTES + body_bytes
    try:
        # Reserving the pages now turns a full /dev/shm into this error, and not into SIGBUS on some later store.
        os.posix_fallocate(memory.fd, 0, size)
        os.pwrite(memory.fd, _HEADER.pack(_MAGIC, native.LAYOUT_VERSION, kind.encode()), 0)
        return native.Mapping(memory.fd, size)
    except BaseException as error:
        unlink(name)
        if isinstance(error, OSError):
            raise IpcError(_no_room(size) if error.errno == errno.ENOSPC else f"cannot make {name}: {error}") from None
        raise
    finally:
        memory.close_fd()


def free_bytes() -> int:
    status = os.statvfs(FOLDER)
    return status.f_bavail * status.f_frsize


def _no_room(size: int) -> str:
    status = os.statvfs(FOLDER)
    wanted_mib = 64 * ((status.f_blocks * status.f_frsize + size) // (64 << 20) + 1)
    return (
        f"{FOLDER} is too small: {size:,} bytes are needed and {free_bytes():,} are free. Enlarge it "
        f"(docker run --shm-size={wanted_mib}m, or mount -o remount,size={wanted_mib}m {FOLDER}), "
        "or free it with `pbbackend recover`"
    )


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise NoSuchSegment(f"{name!r} is not the name of a pbbackend segment")


def _not_ours(name: str) -> IpcError:
    return IpcError(f"{name} belongs to another user")


def open_existing(name: str, kind: str, min_body_bytes: int = 0) -> native.Mapping:
    _check_name(name)
    try:
        memory = posix_ipc.SharedMemory(f"/{name}")
    except posix_ipc.ExistentialError:
        raise NoSuchSegment(f"{name} does not exist: its owner has closed it, or uses another {FOLDER}") from None
    except posix_ipc.PermissionsError:
        raise _not_ours(name) from None
    except (posix_ipc.Error, OSError, ValueError) as error:
        raise IpcError(f"cannot open {name}: {error}") from None
    try:
        status = os.fstat(memory.fd)
        if status.st_uid != os.geteuid():
            raise _not_ours(name)
        magic, version, found = _HEADER.unpack(os.pread(memory.fd, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))
        if magic == _MAGIC and version != native.LAYOUT_VERSION:
            raise OtherLayout(
                f"{name} has layout version {version}, but this pbbackend reads version {native.LAYOUT_VERSION}: "
                "use the same pbbackend in every process"
            )
        too_small = status.st_size < native.HEADER_BYTES + min_body_bytes
        if magic != _MAGIC or found.rstrip(b"\0") != kind.encode() or too_small:
            raise IpcError(f"{name} is not a {kind}, or is damaged")
        return native.Mapping(memory.fd, status.st_size)
    finally:
        memory.close_fd()


def claim(name: str) -> native.Claim:
    """Opens the segment for taking and testing claims. Nothing is taken yet."""
    _check_name(name)
    try:
        return native.Claim(path(name))
    except FileNotFoundError:
        raise NoSuchSegment(f"{name} does not exist: its owner has closed it") from None
    except PermissionError:
        raise _not_ours(name) from None
    except OSError as error:
        raise IpcError(f"cannot open {name}: {error.strerror}") from None


def body(mapping: native.Mapping) -> memoryview:
    return mapping.view()[native.HEADER_BYTES :]


def unlink(name: str) -> None:
    """Removes the name. Processes that have mapped the segment keep it."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path(name))


def check_capacity(name: str, size: int, smallest: int) -> None:
    if not isinstance(size, int) or not smallest <= size <= 1 << 30 or size & (size - 1):
        raise BadValue(f"{name} is {size!r}, but must be a power of two from {smallest:,} to {1 << 30:,}")
