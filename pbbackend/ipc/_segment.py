"""Segment, and the life cycle that it shares with Lock, Condition and Ring."""

import os
import weakref
from collections.abc import Callable
from typing import ClassVar, Self

from pbbackend._core import native
from pbbackend.errors import BadValue, IpcError
from pbbackend.ipc import shm


class Handle:
    """A mapped segment. The handle that made it removes its name when it is closed or collected, or at exit."""

    def __init__(self, name: str, mapping: native.Mapping, ownership: native.Claim | None = None) -> None:
        self.name = name
        self.mapping = mapping
        self.close = weakref.finalize(self, _remove_if_owner, name, ownership, os.getpid())

    @classmethod
    def create(cls, kind: str, body_bytes: int) -> Self:
        return cls(*shm.create_owned(kind, body_bytes))

    @classmethod
    def open(cls, name: str, kind: str, min_body_bytes: int = 0) -> Self:
        return cls(name, shm.open_existing(name, kind, min_body_bytes))


def _remove_if_owner(name: str, ownership: native.Claim | None, pid: int) -> None:
    if ownership is not None and os.getpid() == pid:
        shm.unlink(name)
        ownership.close()


class NamedObject:
    """Something in a segment that other processes open by its name, or receive as a multiprocessing argument."""

    _kind: ClassVar[str]

    @classmethod
    def open(cls, name: str) -> Self:
        self = cls.__new__(cls)
        self._attach(Handle.open(name, cls._kind))
        return self

    def _attach(self, handle: Handle) -> None:
        self.name = handle.name

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[str], Self], tuple[str]]:
        return type(self).open, (self.name,)


class Segment(NamedObject):
    """Zeroed bytes that other processes of the same user open by `name`, or receive as a multiprocessing argument.

    The pages are reserved at once, so too small a /dev/shm raises IpcError here.
    """

    _kind = "segment"

    def __init__(self, size_bytes: int) -> None:
        if not isinstance(size_bytes, int) or not 1 <= size_bytes <= 1 << 62:
            raise BadValue(f"size_bytes is {size_bytes!r}, but must be a whole number from 1 to 2**62")
        self._attach(Handle.create(self._kind, size_bytes))

    def _attach(self, handle: Handle) -> None:
        super()._attach(handle)
        self._handle: Handle | None = handle

    @property
    def buffer(self) -> memoryview:
        """The bytes. A view stays valid for as long as it is kept, also after `close`."""
        if self._handle is None:
            raise IpcError(f"{self.name} is closed")
        return shm.body(self._handle.mapping)

    def close(self) -> None:
        """In the process that made the segment, also removes its name."""
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.close()
