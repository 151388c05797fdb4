"""A compressed log file: ordinary gzip, whose header also names the inode that it replaces.

By that, a reader that has the replaced file open finds its place among the rotated files again.
"""

import os
import struct
import zlib
from collections.abc import Iterable, Iterator

_MAGIC = b"\x1f\x8b"  # No UTF-8 text starts with it.
# RFC 1952: deflate, an extra field, no time, Unix. The field has 12 bytes: the id "pb", a length of 8, and the inode.
_HEADER = _MAGIC + struct.pack("<BBIBBH2sH", 8, 4, 0, 0, 3, 12, b"pb", 8)
_INODE = struct.Struct("<Q")


def compressed(chunks: Iterable[bytes], *, inode: int) -> Iterator[bytes]:
    yield _HEADER + _INODE.pack(inode)
    deflate, checksum, size = zlib.compressobj(wbits=-zlib.MAX_WBITS), 0, 0
    for chunk in chunks:
        checksum, size = zlib.crc32(chunk, checksum), size + len(chunk)
        yield deflate.compress(chunk)
    yield deflate.flush() + struct.pack("<II", checksum, size % (1 << 32))


def is_compressed(fd: int) -> bool:
    """By its bytes. A file is compressed one rename before its name says so."""
    return os.pread(fd, len(_MAGIC), 0) == _MAGIC


def replaced_inode(fd: int) -> int | None:
    """None for a file that no hub has compressed."""
    head = os.pread(fd, len(_HEADER) + _INODE.size, 0)
    is_ours = head[: -_INODE.size] == _HEADER
    return _INODE.unpack_from(head, len(_HEADER))[0] if is_ours else None
