"""Where a Python keeps what exec must know if it dies: its name, its unfinished lines and a crash's stack.

It is a memfd with a slot for each of the first three, after which faulthandler writes. Only written pages take room.
"""

import fcntl
import os

from .link import file_identity

NAME_SLOT = 0  # Slots 1 and 2 have the unfinished lines of those descriptors.

_SLOT_BYTES = 1 << 19
_STACK_AT = 3 * _SLOT_BYTES
_MAX_STACK_BYTES = 1 << 20
_END = b"\xff"  # No UTF-8 has it.
_HIGH_FD = 200  # Out of the way of the numbers that programs choose for themselves.


class LastWords:
    """The Python's side. It does nothing until `open`, or after the program has closed its descriptor."""

    def __init__(self) -> None:
        self.fd = -1
        self._identity: object = None
        self._sizes = [0, 0, 0]

    def open(self) -> None:
        """In a forked child it replaces the parent's, under the same number, which faulthandler may have."""
        is_inherited, self._identity = self._is_open(), None
        fd = os.memfd_create("pbbackend-last-words")
        try:
            os.lseek(fd, _STACK_AT, os.SEEK_SET)
            if is_inherited:
                os.dup2(fd, self.fd, inheritable=False)
            else:
                self.fd = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, min(_HIGH_FD, os.sysconf("SC_OPEN_MAX") // 2))
            self._identity, self._sizes = file_identity(fd), [0, 0, 0]
        finally:
            os.close(fd)

    def set(self, slot: int, data: bytes) -> None:
        self._sizes[slot] = 0
        self.append(slot, data)

    def append(self, slot: int, data: bytes) -> None:
        size = self._sizes[slot]
        if size + len(data) < _SLOT_BYTES and self._is_open():
            try:
                os.pwrite(self.fd, data + _END, slot * _SLOT_BYTES + size)
            except OSError:  # A limit on the size of files.
                return
            self._sizes[slot] += len(data)

    def _is_open(self) -> bool:
        return self._identity is not None and file_identity(self.fd) == self._identity


def read_slot(fd: int, slot: int) -> bytes:
    """Empty if nothing is in it."""
    if os.pread(fd, 1, slot * _SLOT_BYTES) in (b"", b"\0", _END):
        return b""
    return os.pread(fd, _SLOT_BYTES, slot * _SLOT_BYTES).partition(_END)[0]


def read_stack(fd: int) -> list[str]:
    text = os.pread(fd, _MAX_STACK_BYTES, _STACK_AT).decode(errors="backslashreplace")
    return [line for line in text.split("\n") if line]
