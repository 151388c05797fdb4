"""One of a log's files, open to read: plain or compressed, or a pipe."""

import contextlib
import gzip
import os
import stat
import zlib
from collections.abc import Iterator

from pbbackend.log import _gzip_file

_CHUNK_BYTES = 1 << 16


class LogPart:
    """A block is whole lines. Only the last line of a file may lack its newline."""

    def __init__(self, name: str, number: int) -> None:
        self.name = name
        self.number = number  # Where it was last seen.
        self.was_shortened = False
        self.is_damaged = False  # It is compressed, and cannot be read to its end.
        self._unfinished = bytearray()
        with contextlib.ExitStack() as undo:
            self._file = undo.enter_context(open(name, "rb", buffering=0))
            self.fd = self._file.fileno()
            self._is_regular = stat.S_ISREG(self.status().st_mode)
            is_compressed = self._is_regular and _gzip_file.is_compressed(self.fd)
            self._unpacked = gzip.GzipFile(fileobj=self._file) if is_compressed else None
            undo.pop_all()

    def close(self) -> None:
        self._file.close()

    def status(self) -> os.stat_result:
        return os.fstat(self.fd)

    def is_named(self, name: str) -> bool:
        """Whether the name is that of this file or of its compressed copy. Raises FileNotFoundError."""
        found, own = os.stat(name), self.status()
        if os.path.samestat(found, own):
            return True
        if found.st_mtime_ns != own.st_mtime_ns or self._unpacked:  # A copy has the same time, also one by `gzip`.
            return False
        with open(name, "rb", buffering=0) as file:
            if (inode := _gzip_file.replaced_inode(file.fileno())) is not None:
                return inode == own.st_ino
            return not own.st_nlink and _gzip_file.is_compressed(file.fileno())

    def blocks(self, *, is_finished: bool) -> Iterator[bytes]:
        """From where the last call ended. Half a line at the end is kept for the next, unless the file is finished."""
        if self.can_go_back and (size := self.status().st_size) < self._file.tell():
            self.was_shortened = True
            self._file.seek(size)
            self._unfinished.clear()
        while chunk := self._read():
            if end := chunk.rfind(b"\n") + 1:
                block, self._unfinished = b"".join([self._unfinished, chunk[:end]]), bytearray(chunk[end:])
                yield block
            else:
                self._unfinished += chunk
        if is_finished and self._unfinished:
            block, self._unfinished = bytes(self._unfinished), bytearray()
            yield block

    def _read(self) -> bytes:
        if self._unpacked is None:
            return self._file.read(_CHUNK_BYTES)
        try:
            return b"" if self.is_damaged else self._unpacked.read1(_CHUNK_BYTES)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.is_damaged = True
            return b""

    @property
    def can_go_back(self) -> bool:
        return self._is_regular and self._unpacked is None

    def blocks_from_end(self, *, is_finished: bool) -> Iterator[bytes]:
        """The last block first. There is always one, and once it is taken, `blocks` goes on after it."""
        size = self.status().st_size
        end = size if is_finished else self._line_start(size)
        self._file.seek(end)
        while True:
            start = self._line_start(max(end - _CHUNK_BYTES, 0))
            yield os.pread(self.fd, end - start, start)
            if not (end := start):
                return

    def _line_start(self, offset: int) -> int:
        """The last one that is not after the offset."""
        size = 1 << 10
        while offset:
            start = max(offset - size, 0)
            if after := os.pread(self.fd, offset - start, start).rfind(b"\n") + 1:
                return start + after
            offset, size = start, _CHUNK_BYTES
        return 0
