"""Nameless shared memory for arrays and tensors."""

import fcntl
import mmap
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

from pbbackend._core import native
from pbbackend.errors import BadType, IpcError
from pbbackend.ipc import _blocks, codec

_HEADER = struct.Struct("<12sIQQ")  # Magic, layout version, then the sizes of the blocks and of the message.
_SIZES = struct.Struct("<QQ")
_MAGIC = b"pbbackend-a\0"
_BLOCKS_AT = _blocks.aligned(_HEADER.size)


class Arena(codec.Attachable):
    """Holds one value: arrays and tensors, and plain data around them.

    An arena has no name, so it cannot leak and does not count against /dev/shm. Another process gets it by fork, as
    a multiprocessing argument, or through `fileno` and `from_fd`. It grows to fit, and keeps its largest size. It has
    no lock: tell the reader, by a Ring or a Condition, when `put` has returned.
    """

    def __init__(self) -> None:
        fd = os.memfd_create("pbbackend-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        self._attach(fd)
        os.ftruncate(fd, mmap.PAGESIZE)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # So no mapping of it can ever raise SIGBUS.
        _HEADER.pack_into(self._mapped(_BLOCKS_AT), 0, _MAGIC, native.LAYOUT_VERSION, 0, 0)

    @classmethod
    def from_fd(cls, fd: int) -> Self:
        """Opens the arena behind a descriptor, which stays the caller's to close."""
        try:
            magic, version, _, _ = _HEADER.unpack(os.pread(fd, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))
        except OSError as error:
            raise IpcError(f"descriptor {fd} is not an arena: {error.strerror}") from None
        if magic != _MAGIC:
            raise IpcError(f"descriptor {fd} is not an arena")
        if version != native.LAYOUT_VERSION:
            raise IpcError(f"the arena has layout version {version}, but this pbbackend reads {native.LAYOUT_VERSION}")
        self = cls.__new__(cls)
        self._attach(os.dup(fd))
        return self

    def _attach(self, fd: int) -> None:
        self._fd = fd
        self._memory = memoryview(b"")
        self._close_fd = weakref.finalize(self, os.close, fd)
        self._close_fd.atexit = False

    def fileno(self) -> int:
        if not self._close_fd.alive:
            raise IpcError("the arena is closed")
        return self._fd

    def put(self, value: object) -> None:
        """Replaces the value. What cannot be sent raises TypeError or ValueError, and leaves the last value."""
        packed = codec.Packed(value)
        if packed.attachments:
            raise BadType("an arena cannot hold another arena")
        self._write(packed)

    def get(self) -> Any:
        """A copy of the value, which nothing that happens to the arena can change. Tensors arrive on the CPU."""
        return self._read(copy=True)

    def view(self) -> Any:
        """The value without a copy: its arrays and tensors are the shared memory itself, until the next `put`."""
        return self._read(copy=False)

    def reserve(self, like: object) -> None:
        """Like `put`, but copies no array or tensor. Whoever has the arena fills them in through `view`."""
        self._write(codec.Packed(like), blank=True)

    def put_packed(self, packed: codec.Packed) -> None:
        """Like `put`. The caller sends the descriptors of `packed.attachments` by itself."""
        self._write(packed)

    def get_with(self, attachments: Sequence[object]) -> Any:
        """Like `get`, for a value from `put_packed` and the arenas that were sent beside it."""
        return self._read(copy=True, attachments=attachments)

    def _write(self, packed: codec.Packed, *, blank: bool = False) -> None:
        message_at = _BLOCKS_AT + packed.block_bytes
        end = message_at + len(packed.message)
        memory = self._grown(end)
        # Not pack_into, which first zeroes what it writes: another process may be checking the magic.
        sizes = memory[_HEADER.size - _SIZES.size : _HEADER.size]
        sizes[:] = _SIZES.pack(0, 0)  # So a writer that is killed from here on leaves an empty arena.
        if not blank:
            packed.write_blocks(memory[_BLOCKS_AT:message_at])
        memory[message_at:end] = packed.message
        sizes[:] = _SIZES.pack(packed.block_bytes, len(packed.message))

    def _read(self, *, copy: bool, attachments: Sequence[object] = ()) -> Any:
        _, _, block_bytes, message_bytes = _HEADER.unpack_from(self._mapped(_BLOCKS_AT))
        if not message_bytes:
            raise IpcError("the arena is empty: nothing was put, or the last put did not finish")
        message_at = _BLOCKS_AT + block_bytes
        memory = self._mapped(message_at + message_bytes)
        message, blocks = memory[message_at : message_at + message_bytes], memory[_BLOCKS_AT:message_at]
        try:
            return codec.unpack(message, blocks, attachments=attachments, copy=copy)
        except (
            ValueError,
            TypeError,
            LookupError,
            ArithmeticError,
            AttributeError,
            RuntimeError,
            SyntaxError,
        ) as error:
            raise IpcError(f"the arena's value cannot be read: {error}") from error

    def _grown(self, size: int) -> memoryview:
        if size > len(self._memory) and size > os.fstat(self.fileno()).st_size:
            os.ftruncate(self._fd, size + size // 4)  # Pages that are never touched cost nothing.
        return self._mapped(size)

    def _mapped(self, size: int) -> memoryview:
        if size > len(self._memory):
            actual = os.fstat(self.fileno()).st_size
            if size > actual:
                raise IpcError(f"the arena is damaged: it claims {size:,} bytes and has {actual:,}")
            self._memory = native.Mapping(self._fd, actual).view()
        return self._memory

    def close(self) -> None:
        """The memory is freed once every process has closed it or died."""
        self._close_fd()
        self._memory = memoryview(b"")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[Any], "Arena"], tuple[object]]:
        from multiprocessing.reduction import DupFd

        return _receive, (DupFd(self.fileno()),)


def _receive(duplicate: Any) -> Arena:
    fd = duplicate.detach()
    try:
        return Arena.from_fd(fd)
    finally:
        os.close(fd)
