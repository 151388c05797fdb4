"""A queue of messages from one process to another."""

import errno
from collections.abc import Callable
from enum import IntEnum
from typing import TypeVar

from pbbackend._core import native
from pbbackend._util.deadline import Deadline
from pbbackend.errors import BadType, BadValue, IpcError, IpcTimeout, PeerGone
from pbbackend.ipc import shm
from pbbackend.ipc._segment import Handle, NamedObject
from pbbackend.ipc.shm import check_capacity

T = TypeVar("T")

_ROLES_BYTES = 128  # A flag for each role that has ever been taken. The ring follows.


class _Role(IntEnum):
    """Also the byte that its holder claims."""

    WRITER = 1
    READER = 2


class Ring(NamedObject):
    """Messages of bytes, in order, from one writer to one reader.

    Other processes open it by `name`, or receive it as a multiprocessing argument. The first `put` makes this handle
    the writer and the first `get` makes it the reader, until it is closed or its process dies; then another may take
    over. Threads may share a handle. A writer that is killed has put a whole message or none.
    """

    _kind = "ring"

    def __init__(self, capacity_bytes: int = 1 << 20) -> None:
        check_capacity("capacity_bytes", capacity_bytes, 64)
        self._attach(Handle.create(self._kind, _ROLES_BYTES + native.RING_HEADER_BYTES + capacity_bytes))

    def _attach(self, handle: Handle) -> None:
        super()._attach(handle)
        self._handle = handle
        try:
            self._frames = native.Frames(handle.mapping, native.HEADER_BYTES + _ROLES_BYTES)
        except ValueError:
            raise IpcError(f"{self.name} is damaged: no ring has its size") from None
        self._role_was_taken = shm.body(handle.mapping)
        self._max_message_bytes = (len(self._role_was_taken) - _ROLES_BYTES - native.RING_HEADER_BYTES) // 2 - 8
        self._claim = shm.claim(self.name)
        self._roles: set[_Role] = set()
        self._closed = False

    def put(self, message: bytes | bytearray | memoryview, *, timeout_s: float | None = None) -> None:
        """Copies in a message of up to half the capacity less 8 bytes, waiting for room.

        Raises IpcTimeout, or PeerGone if the ring is full and its reader has gone.
        """
        if not isinstance(message, bytes | bytearray | memoryview):
            raise BadType(f"a ring takes bytes, not {type(message).__name__}")
        view = memoryview(message)
        if view.nbytes > self._max_message_bytes:
            raise BadValue(f"the message has {view.nbytes:,} bytes, but this ring takes {self._max_message_bytes:,}")
        data = view if view.c_contiguous else view.tobytes()
        self._retry(_Role.WRITER, _Role.READER, lambda wait_s: self._frames.put(data, wait_s), timeout_s)

    def get(self, *, timeout_s: float | None = None) -> bytes:
        """Waits for the next message.

        Raises IpcTimeout, or PeerGone if the ring is empty and its writer has gone. Overwritten bytes raise IpcError,
        and the next call goes on after them.
        """
        return self._retry(_Role.READER, _Role.WRITER, self._frames.get, timeout_s)

    def _retry(self, role: _Role, peer: _Role, attempt: Callable[[float], T | None], timeout_s: float | None) -> T:
        deadline = Deadline(timeout_s)
        wait_s, gone, late = 0.0, False, False
        while True:
            self._take(role)
            try:
                if (result := attempt(wait_s)) is not None:
                    return result
            except OSError as error:
                if error.errno != errno.EBADMSG:  # From a signal handler, such as an alarm's TimeoutError.
                    raise
                raise IpcError(f"{self.name} is damaged: some of its bytes were overwritten") from error
            # `gone` and `late` date from before that attempt, so it saw all that the peer did in time.
            if gone:
                raise PeerGone(f"the {peer.name.lower()} of {self.name} has closed it or died")
            if late:
                raise IpcTimeout(f"{self.name} stayed {'full' if role is _Role.WRITER else 'empty'} for {timeout_s} s")
            gone = bool(self._role_was_taken[peer]) and peer not in self._roles and not self._claim.is_held(peer)
            late = deadline.passed
            wait_s = 0.0 if gone else deadline.left_s

    def _take(self, role: _Role) -> None:
        if self._closed:
            raise IpcError(f"{self.name} is closed")
        if self._claim.inode() is None:  # A forked child inherits no role.
            self._claim, self._roles = shm.claim(self.name), set()
        if role not in self._roles:
            if not self._claim.take(role):
                raise IpcError(f"{self.name} already has a {role.name.lower()}: a ring takes one at a time")
            self._roles.add(role)
            self._role_was_taken[role] = 1

    def close(self) -> None:
        """Gives up this handle's roles. In the process that made the ring, also removes its name."""
        self._closed = True
        self._claim.close()
        self._handle.close()
