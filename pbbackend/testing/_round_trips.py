"""Sending a value to another process, which rebuilds it and sends that back."""

import contextlib
import struct
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

from pbbackend.errors import BadType, IpcError, IpcTimeout, PeerGone
from pbbackend.ipc import Ring, codec
from pbbackend.log import Record
from pbbackend.pool import StubPool
from pbbackend.testing._child import Child

_HEAD = struct.Struct("<?QQ")  # Whether it is a Record, then the sizes of its blocks and of its message.
_FRAME_HEAD_BYTES = 8
_POLL_S = 0.1

_Result = TypeVar("_Result")


def _send(value: object, put: Callable[[bytes | memoryview], object], piece_bytes: int) -> None:
    """All that can refuse the value comes before the first `put`."""
    blocks = memoryview(b"")
    if isinstance(value, Record):
        message = value.to_bytes()
    else:
        packed = codec.Packed(value)
        if packed.attachments:
            raise BadType("a ring cannot carry an arena")
        message, blocks = packed.message, memoryview(bytearray(packed.block_bytes))
        packed.write_blocks(blocks)
    put(_HEAD.pack(isinstance(value, Record), len(blocks), len(message)))
    for part in blocks, memoryview(message):
        for start in range(0, len(part), piece_bytes):
            put(part[start : start + piece_bytes])


def _receive(get: Callable[[], bytes]) -> Any:
    is_record, block_bytes, message_bytes = _HEAD.unpack(get())
    blocks, message = bytearray(), bytearray()
    for part, size in (blocks, block_bytes), (message, message_bytes):
        while len(part) < size:
            part += get()
    return Record.from_bytes(message) if is_record else codec.unpack(memoryview(message), memoryview(blocks))


class RingEcho:
    """A child process between two Rings, for many round trips. A value of any size goes through in pieces."""

    def __init__(self, capacity_bytes: int = 1 << 16) -> None:
        self._piece_bytes = capacity_bytes // 2 - _FRAME_HEAD_BYTES
        self._lock = threading.Lock()
        with contextlib.ExitStack() as undo:
            self._out, self._back = (undo.enter_context(Ring(capacity_bytes)) for _ in range(2))
            self._out.put(b"")  # Once a ring has had a writer, its reader notices that writer's death.
            self._child = undo.enter_context(contextlib.closing(Child(self._echo)))
            self._undo = undo.pop_all()

    def _echo(self) -> None:
        self._out.get()
        while True:
            _send(_receive(self._out.get), self._back.put, self._piece_bytes)

    def __call__(self, value: Any) -> Any:
        """Takes a `pb.Record`, or whatever a pool can send. Anything else raises TypeError or ValueError."""
        with self._lock:
            _send(value, lambda piece: self._while_alive(partial(self._out.put, piece)), self._piece_bytes)
            return _receive(lambda: self._while_alive(self._back.get))

    def _while_alive(self, attempt: Callable[..., _Result]) -> _Result:
        while True:
            with contextlib.suppress(IpcTimeout, PeerGone):
                return attempt(timeout_s=_POLL_S)
            if (code := self._child.wait(_POLL_S)) is not None:
                raise IpcError(f"the echoing process ended with exit code {code}\n{self._child.failure()}".rstrip())

    def close(self) -> None:
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class EchoWorker:
    def value(self, value: object) -> object:
        return value

    def record(self, packed: bytes) -> bytes:
        return Record.from_bytes(packed).to_bytes()


class StubEcho:
    """A pool of one stub, for many round trips."""

    def __init__(self) -> None:
        self._pool = StubPool(f"{__name__}:{EchoWorker.__name__}", name="echo", stubs=1, preload=[]).start()

    def __call__(self, value: Any) -> Any:
        """Takes a `pb.Record`, or whatever a pool can send. Anything else raises TypeError or ValueError."""
        if isinstance(value, Record):
            return Record.from_bytes(self._pool.call("record", value.to_bytes()))
        return self._pool.call("value", value)

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def through_ring(value: Any) -> Any:
    """What comes back from one round trip through a new RingEcho."""
    with RingEcho() as echo:
        return echo(value)


def through_stub(value: Any) -> Any:
    """What comes back from one round trip through a new StubEcho."""
    with StubEcho() as echo:
        return echo(value)
