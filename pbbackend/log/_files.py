"""A log file that one hub holds: opening it, rotating it, and undoing half a batch."""

import contextlib
import itertools
import os
from pathlib import Path

from pbbackend._core import native
from pbbackend.errors import HubError
from pbbackend.log._control import FileSettings

CLAIMED_BYTE = 1 << 62  # Far from any byte that another program would lock.


class InUse(HubError):
    """Another hub holds the file."""


class _ClaimedFile:
    """A file that is open to append, and claimed."""

    def __init__(self, path: Path) -> None:
        while True:
            with contextlib.ExitStack() as undo:
                self.fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_CLOEXEC, 0o666)
                undo.callback(os.close, self.fd)
                self._claim = native.Claim(path)
                undo.callback(self._claim.close)
                if not self._claim.take(CLAIMED_BYTE):
                    raise InUse(
                        f"{path} is already in use by a hub: give each sink its own file, "
                        "or join the running hub with pb.attach(name)"
                    )
                # Its holder may have rotated it away between the opening and the claim.
                if os.fstat(self.fd).st_ino == self._claim.inode() == path.stat().st_ino:
                    undo.pop_all()
                    return

    def close(self) -> None:
        self._claim.close()
        os.close(self.fd)


class LogFile:
    def __init__(self, settings: FileSettings) -> None:
        self.settings = settings
        self.path = Path(settings.path)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = _ClaimedFile(self.path)
        except OSError as error:
            raise HubError(f"cannot write the log {self.path}: {error.strerror}") from None

    @property
    def fd(self) -> int:
        return self._file.fd

    def undo_write(self, inode: int, start: int, end: int, head: bytes) -> None:
        """Removes a batch that a dead hub did not commit, unless someone else has changed the file since."""
        status = os.fstat(self.fd)
        if status.st_ino == inode and start < status.st_size <= end:
            found = os.pread(self.fd, len(head), start)
            if head.startswith(found):
                os.ftruncate(self.fd, start)

    def end_line(self) -> None:
        """Keeps the first record from running into half a line that something else left."""
        with contextlib.suppress(OSError):  # A full disk is reported when a record meets it.
            size = os.fstat(self.fd).st_size
            if size and os.pread(self.fd, 1, size - 1) != b"\n":
                os.write(self.fd, b"\n")

    def _numbered(self, number: int) -> Path:
        return self.path.with_name(f"{self.path.name}.{number}")

    def rotate(self) -> None:
        """The path always names a claimed file, and a hub killed at any step loses and repeats nothing."""
        fresh_path = self.path.with_name(f".{self.path.name}.next")
        fresh = _ClaimedFile(fresh_path)
        try:
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(fresh.fd, self.path.stat().st_mode & 0o777)
                self._keep_current()
            fresh_path.replace(self.path)
        except OSError:
            fresh.close()
            fresh_path.unlink(missing_ok=True)
            raise
        self._file, previous = fresh, self._file
        previous.close()

    def _keep_current(self) -> None:
        keep, first = self.settings.keep, self._numbered(1)
        if keep == 0 or (first.exists() and first.samefile(self.path)):
            return
        gap = next(number for number in itertools.count(1) if number == keep or not self._numbered(number).exists())
        for number in range(gap, 1, -1):
            self._numbered(number - 1).replace(self._numbered(number))
        first.unlink(missing_ok=True)
        try:
            os.link(self.path, first)
        except OSError:  # Not every file system has hard links.
            self.path.replace(first)

    def close(self) -> None:
        self._file.close()
