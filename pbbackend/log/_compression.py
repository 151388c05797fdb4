"""The thread that compresses a log's rotated files.

It writes a hidden file, renames that over `path.N`, and then renames `path.N` to `path.N.gz`. So at every step each
record is in exactly one rotated file, and the next hub can tell from the files alone what is left to do.
"""

import contextlib
import errno
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from pbbackend._core import native
from pbbackend._util.console import write_all
from pbbackend._util.deadline import Deadline
from pbbackend.log import _gzip_file
from pbbackend.log._claimed_file import ClaimedFile, InUse, is_claimed, is_same_file
from pbbackend.log._rotated_files import COMPRESSED, PLAIN, claim_next_file, endings_of, listed_numbers, numbered

_CHUNK_BYTES = 1 << 20
_RETRY_S = 0.5  # While a partner hub has a file.
_RENAMING_WAIT_S = 0.1
_STOP_S = 1.0
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM}  # Other files would fail too.


class _Abandoned(Exception):
    pass


def _refuse_twin(name: str, status: os.stat_result) -> None:
    """Another program's compressed file is never replaced."""
    if os.path.lexists(name + COMPRESSED) and is_same_file(name, status):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), name + COMPRESSED)


class Compressor:
    """`numbers` is `RotatedFiles.to_compress`. `report` gets the first failure of each kind, on this thread."""

    def __init__(self, path: Path, numbers: deque[int], report: Callable[[str], None]) -> None:
        self._path = path
        self._numbers = numbers
        self._report = report
        self._reported: set[int | None] = set()
        self._has_work = threading.Event()
        self._is_closing = False
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._run, name="pbbackend-compression", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """After a rotation."""
        self._has_work.set()

    def close(self, deadline: Deadline) -> None:
        """Compresses what there is time for. The rest is left for the next hub."""
        self._is_closing = True
        self.wake()
        try:
            deadline.join(self._thread)
        finally:
            self._is_abandoned = True
        Deadline(_STOP_S).join(self._thread)

    def _run(self) -> None:
        native.mark_hub_thread(0)
        self._list_files()
        with contextlib.suppress(_Abandoned):
            while True:
                self._has_work.clear()
                if is_last := self._is_closing:
                    self._list_files()  # A partner may have left some.
                must_retry = self._compress_all()
                if is_last:
                    return
                if not self._is_closing:
                    self._has_work.wait(_RETRY_S if must_retry else None)

    def _list_files(self) -> None:
        try:
            self._numbers.extend(sorted(listed_numbers(self._path, (PLAIN,))))
        except OSError as error:
            self._report_once(error)

    def _compress_all(self) -> bool:
        """Newest first, since `keep` may delete the oldest meanwhile. Returns whether a partner is in the way."""
        try:
            for number in itertools.count(1):
                if not (endings := endings_of(self._path, number)):
                    break
                if PLAIN in endings:
                    self._compress_or_skip(number)
            while self._numbers:
                self._compress_or_skip(self._numbers[0])
                self._numbers.popleft()
        except InUse:
            return True
        except OSError as error:
            self._report_once(error)
        return False

    def _compress_or_skip(self, number: int) -> None:
        try:
            self._compress(number)
        except FileNotFoundError:  # Renamed by a rotation, which wakes this thread again.
            pass
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise
            self._report_once(error)

    def _compress(self, number: int) -> None:
        fd = os.open(name := numbered(self._path, number), os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
        status = os.fstat(fd)
        try:
            if is_same_file(self._path, status):  # A rotation is half done.
                return
            if is_claimed(fd):  # A partner has not seen the rotation yet, and may still append.
                raise InUse(self._path)
            status = os.fstat(fd)
            _refuse_twin(name, status)
            if _gzip_file.is_compressed(fd):
                self._rename(number, status, None)
                return
            copy = ClaimedFile(self._path.with_name(f".{self._path.name}.part"), mode=0o600)
            try:
                self._write(copy, fd, status)
                self._rename(number, status, copy)
            finally:
                copy.discard()
        finally:
            if is_same_file(fd, status):
                os.close(fd)

    def _write(self, copy: ClaimedFile, fd: int, status: os.stat_result) -> None:
        os.ftruncate(copy.fd, 0)
        for data in _gzip_file.compressed(self._chunks(fd), inode=status.st_ino):
            # A program that turns into a daemon closes every descriptor, and the numbers may then be other files'.
            if not (copy.is_open() and is_same_file(fd, status)):
                raise OSError(errno.EBADF, "the program has closed its descriptors")
            write_all(copy.fd, data)
        with contextlib.suppress(OSError):  # Anybody may give a file to their own group, and only root to a user.
            os.fchown(copy.fd, -1, status.st_gid)
            os.fchown(copy.fd, status.st_uid, -1)
        os.fchmod(copy.fd, status.st_mode & 0o777)
        os.utime(copy.fd, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.fsync(copy.fd)  # Or a loss of power could take records that had long been on the disk.

    def _chunks(self, fd: int) -> Iterator[bytes]:
        offset = 0
        while chunk := os.pread(fd, _CHUNK_BYTES, offset):
            self._check_abandoned()
            offset += len(chunk)
            yield chunk

    def _rename(self, number: int, status: os.stat_result, copy: ClaimedFile | None) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._await_renaming().discard)
            if (name := self._name_of(status, number)) is None:  # Deleted, or a partner has taken it over.
                return
            _refuse_twin(name, status)
            if os.stat(name).st_size != status.st_size:
                raise OSError(errno.EBUSY, "another program still writes to it", name)
            if copy is not None:
                os.replace(copy.path, name)
            os.replace(name, name + COMPRESSED)

    def _await_renaming(self) -> ClaimedFile:
        while True:
            self._check_abandoned()
            with contextlib.suppress(InUse):
                return claim_next_file(self._path, timeout_s=_RENAMING_WAIT_S)

    def _name_of(self, status: os.stat_result, number: int) -> str | None:
        """Where the file is that had this number."""
        higher = itertools.takewhile(lambda each: endings_of(self._path, each), itertools.count(number + 1))
        # No rotation can add to the numbers while this thread may rename.
        names = (numbered(self._path, each) for each in itertools.chain([number], higher, reversed(self._numbers)))
        return next((name for name in names if is_same_file(name, status)), None)

    def _check_abandoned(self) -> None:
        if self._is_abandoned:
            raise _Abandoned

    def _report_once(self, error: OSError) -> None:
        if error.errno not in self._reported:
            self._reported.add(error.errno)
            self._report(f"{self._path} has a rotated file that stays as it is, since it cannot be compressed: {error}")
