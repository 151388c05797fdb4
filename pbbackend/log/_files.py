"""A log file that a hub holds: opening it, rotating it, and opening it again after it was moved."""

import contextlib
import os
from pathlib import Path

from pbbackend.errors import HubError
from pbbackend.log._claimed_file import ClaimedFile, is_same_file
from pbbackend.log._control import FileSettings
from pbbackend.log._rotated_files import RotatedFiles, claim_next_file, numbered


class LogFile:
    """With `may_share`, one other hub may hold the file too. Points are never shared: their readers count on that."""

    def __init__(self, settings: FileSettings, *, may_share: bool = False) -> None:
        self.settings = settings
        self.path = Path(settings.path)
        self.rotated = RotatedFiles(self.path, settings.keep, compresses=settings.compress)
        try:
            self._file = self._open(may_share, 0o666)
        except OSError as error:
            raise HubError(f"cannot write the log {self.path}: {error.strerror}") from None

    def _open(self, may_share: bool, mode: int) -> ClaimedFile:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return ClaimedFile(self.path, may_share=may_share and self.settings.points_folder is None, mode=mode)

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
            status = os.fstat(self.fd)
            if status.st_size and os.pread(self.fd, 1, status.st_size - 1) != b"\n":
                os.write(self.fd, b"\n")
                os.utime(self.fd, ns=(status.st_atime_ns, status.st_mtime_ns))  # That time says the file's period.

    def rotate(self, *, timeout_s: float) -> None:
        """The path always names a claimed file, and a hub killed at any step loses and repeats nothing."""
        fresh = claim_next_file(self.path, timeout_s=timeout_s)
        try:
            if self.settings.keep is not None:
                os.write(fresh.fd, b"\n")  # Fails on a full disk, before the oldest file is deleted.
            if os.fstat(fresh.fd).st_size:
                os.ftruncate(fresh.fd, 0)
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(fresh.fd, self.path.stat().st_mode & 0o777)
                self._keep_current()
            fresh.path.replace(self.path)
        except OSError:
            fresh.discard()
            raise
        self._replace(fresh)

    def _keep_current(self) -> None:
        first = numbered(self.path, 1)
        if self.settings.keep == 0 or is_same_file(first, self.path.stat()):
            return
        self.rotated.free_first()
        try:
            os.link(self.path, first)
        except OSError:  # Not every file system has hard links.
            self.path.replace(first)

    def _replace(self, file: ClaimedFile) -> None:
        self._file, previous = file, self._file
        previous.close()

    def close(self) -> None:
        self._file.close()
