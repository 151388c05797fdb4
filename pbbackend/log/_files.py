"""A log file that a hub holds: opening it, rotating it, and opening it again after it was moved."""

import contextlib
import os
from pathlib import Path

from pbbackend._core import native
from pbbackend.errors import HubError
from pbbackend.log._control import FileSettings
from pbbackend.log._rotated_files import RotatedFiles, numbered

# A hub claims the first, and its partner the other. They are far from any byte that another program would lock.
CLAIMED_BYTES = range(1 << 62, (1 << 62) + 2)


class InUse(HubError):
    """Another hub holds the file."""


class _ClaimedFile:
    """A file that is open to append, and claimed."""

    def __init__(self, path: Path, *, may_share: bool = False, mode: int = 0o666) -> None:
        while True:
            with contextlib.ExitStack() as undo:
                self.fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_CLOEXEC, mode)
                undo.callback(os.close, self.fd)
                self._claim = native.Claim(path)
                undo.callback(self._claim.close)
                if not (any(map(self._claim.take, CLAIMED_BYTES)) if may_share else self._take_alone()):
                    raise InUse(
                        f"{path} is already in use by a hub: give each sink its own file, "
                        "or join the running hub with pb.attach(name)"
                    )
                # Its holder may have rotated it away between the opening and the claim.
                self.status = os.fstat(self.fd)
                if self.status.st_ino == self._claim.inode() == path.stat().st_ino:
                    undo.pop_all()
                    return

    def _take_alone(self) -> bool:
        return not self.is_shared() and self._claim.take(CLAIMED_BYTES[0])

    def is_shared(self) -> bool:
        return any(map(self._claim.is_held, CLAIMED_BYTES))

    def is_open(self) -> bool:
        """False once the program has closed the descriptor, whose number may then be another file's."""
        try:
            return os.path.samestat(os.fstat(self.fd), self.status)
        except OSError:
            return False

    def close(self) -> None:
        self._claim.close()
        fd, self.fd = self.fd if self.is_open() else -1, -1
        if fd >= 0:
            os.close(fd)


class LogFile:
    """With `may_share`, one other hub may hold the file too. Points are never shared: their readers count on that."""

    def __init__(self, settings: FileSettings, *, may_share: bool = False) -> None:
        self.settings = settings
        self.path = Path(settings.path)
        self._rotated = RotatedFiles(self.path, settings.keep)
        try:
            self._file = self._open(may_share, 0o666)
        except OSError as error:
            raise HubError(f"cannot write the log {self.path}: {error.strerror}") from None

    def _open(self, may_share: bool, mode: int) -> _ClaimedFile:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return _ClaimedFile(self.path, may_share=may_share and self.settings.points_folder is None, mode=mode)

    @property
    def fd(self) -> int:
        return self._file.fd

    @property
    def size_bytes(self) -> int:
        return os.fstat(self.fd).st_size

    def is_shared(self) -> bool:
        return self._file.is_shared()

    def is_open(self) -> bool:
        return self._file.is_open()

    def is_moved(self) -> bool:
        """Whether the path names another file, or none."""
        try:
            return not os.path.samestat(self.path.stat(), os.fstat(self.fd))
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)

    def reopen(self, *, may_share: bool) -> None:
        """Goes on with the file that is at the path, or a new one. After OSError or InUse, the old one stays open."""
        if not (was_open := self.is_open()):
            self._file.close()  # Its claim is still held, and the new descriptor may get its number.
        status = os.fstat(self.fd) if was_open else self._file.status
        self._replace(self._open(may_share, status.st_mode & 0o777))

    def end_line(self) -> None:
        """Keeps the first record from running into half a line that something else left."""
        with contextlib.suppress(OSError):  # A full disk is reported when a record meets it.
            size = self.size_bytes
            if size and os.pread(self.fd, 1, size - 1) != b"\n":
                os.write(self.fd, b"\n")

    def rotate(self) -> None:
        """The path always names a claimed file, and a hub killed at any step loses and repeats nothing."""
        fresh_path = self.path.with_name(f".{self.path.name}.next")
        fresh = _ClaimedFile(fresh_path)
        try:
            if self.settings.keep is not None:
                os.write(fresh.fd, b"\n")  # Fails on a full disk, before the oldest file is deleted.
            if os.fstat(fresh.fd).st_size:
                os.ftruncate(fresh.fd, 0)
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(fresh.fd, self.path.stat().st_mode & 0o777)
                self._keep_current()
            fresh_path.replace(self.path)
        except OSError:
            fresh.close()
            fresh_path.unlink(missing_ok=True)
            raise
        self._replace(fresh)

    def _keep_current(self) -> None:
        first = numbered(self.path, 1)
        if self.settings.keep == 0 or (first.exists() and first.samefile(self.path)):
            return
        self._rotated.free_first()
        try:
            os.link(self.path, first)
        except OSError:  # Not every file system has hard links.
            self.path.replace(first)

    def _replace(self, file: _ClaimedFile) -> None:
        self._file, previous = file, self._file
        previous.close()

    def close(self) -> None:
        self._file.close()
