"""A file that a hub holds, by a lock that the kernel ends when its process dies."""

import contextlib
import fcntl
import os
import struct
from pathlib import Path

from pbbackend._core import native
from pbbackend.errors import HubError

# A hub claims the first, and its partner the other. They are far from any byte that another program would lock.
_CLAIMED_BYTES = range(1 << 62, (1 << 62) + 2)
_FLOCK = struct.Struct("hhqqi4x")


class InUse(HubError):
    """Another hub holds the file."""


def is_claimed(fd: int) -> bool:
    """Whether a hub holds the file. Unlike a Claim, this needs no permission to write."""
    question = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, _CLAIMED_BYTES.start, len(_CLAIMED_BYTES), 0)
    try:
        answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, question)
    except OSError:  # A file system without locks, on which no hub could have started.
        return False
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def is_same_file(file: int | str | Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(file), status)
    except OSError:
        return False


class ClaimedFile:
    """A file that is open to append, and claimed."""

    def __init__(self, path: Path, *, may_share: bool = False, mode: int = 0o666) -> None:
        self.path = path
        while True:
            with contextlib.ExitStack() as undo:
                self.fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_CLOEXEC, mode)
                undo.callback(os.close, self.fd)
                with contextlib.suppress(FileNotFoundError):  # Its holder may rename it at any of these steps.
                    self._claim = native.Claim(path)
                    undo.callback(self._claim.close)
                    if not (any(map(self._claim.take, _CLAIMED_BYTES)) if may_share else self._take_alone()):
                        raise InUse(
                            f"{path} is already in use by a hub: give each sink its own file, "
                            "or join the running hub with pb.attach(name)"
                        )
                    self.status = os.fstat(self.fd)
                    if self.status.st_ino == self._claim.inode() == path.stat().st_ino:
                        undo.pop_all()
                        return

    def _take_alone(self) -> bool:
        return not self.is_shared() and self._claim.take(_CLAIMED_BYTES[0])

    def is_shared(self) -> bool:
        return any(map(self._claim.is_held, _CLAIMED_BYTES))

    def is_open(self) -> bool:
        """False once the program has closed the descriptor, whose number may then be another file's."""
        return self.fd >= 0 and is_same_file(self.fd, self.status)

    def close(self) -> None:
        self._claim.close()
        fd, self.fd = self.fd if self.is_open() else -1, -1
        if fd >= 0:
            os.close(fd)

    def discard(self) -> None:
        """Closes the file, and removes it unless it has been renamed. Until it is closed, nobody else can have it."""
        try:
            if is_same_file(self.path, self.status):
                self.path.unlink()
        finally:
            self.close()
