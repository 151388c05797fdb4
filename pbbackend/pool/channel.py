"""Carries messages both ways between two processes, each in a frame that names its kind and its call.

A small message is in its frame, after the bytes of its arrays. A large one is in the sender's arena, or in a spare
arena while that one is still unread. A channel that may never be used has no arenas at first: each end makes its own
when it needs one, and sends its descriptor with each message that is in it.
"""

import contextlib
import mmap
import os
import select
import socket
import struct
import sys
import time
import weakref
from collections.abc import Sequence
from typing import Any, Self

import msgpack

from pbbackend._core import native
from pbbackend.errors import BadValue, IpcError
from pbbackend.ipc import Arena, codec
from pbbackend.ipc.inline import unpack_array
from pbbackend.pool.messages import KINDS, Message
from pbbackend.pool.outgoing import INLINE_BYTES, Outgoing, holds_tensor
from pbbackend.pool.sockets import (
    CLOSE_ON_EXEC,
    CONTROL_BYTES,
    MAX_ARENAS,
    NO_SIGNAL,
    TRUNCATED,
    Closed,
    control_for,
    descriptors_in,
    socket_pair,
)

# The kind, the form, whether it is slow to decode, the bytes of arrays that follow, and the call id.
_HEADER = struct.Struct("<BB?xIq")
_HEADER_BYTES = _HEADER.size
_pack_header, _unpack_header = _HEADER.pack, _HEADER.unpack_from
# The forms. All but the first need the codec.
_PLAIN, _IN_FRAME, _IN_SPARE_ARENA, _IN_ARENA = range(4)
_FRAME_BYTES = _HEADER_BYTES + INLINE_BYTES
_DO_NOT_WAIT = int(socket.MSG_DONTWAIT) | CLOSE_ON_EXEC
_SEND_NOW = int(socket.MSG_DONTWAIT) | NO_SIGNAL
_unpack = msgpack.unpackb
_new = tuple.__new__  # Makes a named tuple without running Python code.
_NO_ROOM = "this process has too many open files to receive more: raise `ulimit -n`"

# Waking a process that sleeps takes longer than a short call does, so an end whose last waits were this short polls.
_SPIN_S = 120e-6
_MOST_SKIPPED_SPINS = 256
_now = time.perf_counter

# The words of the page that the two ends share.
_LAST_TAKEN = 0  # The id of the last call that the stub has received. Only the stub writes it.
_PARENTS_UNREAD, _STUBS_UNREAD = 1, 2  # Set by the end that has filled its arena, and cleared by the one that reads it.
_CALLER_SPINS = 3  # Set by the parent, and cleared by the stub. It is only a hint.

Encoded = tuple[bytes, Sequence[codec.Attachable], Sequence[int]]  # A frame, its arenas and their descriptors.


class Frame:
    """A message that has arrived and is not yet decoded. `Channel.receive` fills it in: a constructor is slower."""

    __slots__ = ("block_bytes", "call_id", "data", "fds", "form", "is_slow_to_copy", "kind")

    kind: type[Message]
    call_id: int
    is_slow_to_copy: bool
    form: int
    block_bytes: int
    data: bytearray  # What follows the header.
    fds: Sequence[int] | None  # None if this process had no room for them. Not set in a plain frame.

    @property
    def fits_frame(self) -> bool:
        return self.form <= _IN_FRAME


class Channel:
    """One end. Either end may send at any time, from one thread at a time. Every frame received must be decoded.

    `encode` and `decode` copy the arrays, and a failure in them costs only that message. `send` and `receive` are
    quick, and raise Closed once the other end has gone.
    """

    def __init__(self, sock: socket.socket, page_fd: int, arenas: Sequence[Arena], *, is_stub: bool) -> None:
        """`arenas` is the outgoing one and the incoming one, or empty."""
        self.socket = sock
        self._is_stub = is_stub
        self.last_taken = 0  # In a stub, the id of the last call that it has received.
        self._buffer = bytearray(_FRAME_BYTES)  # For receiving. Allocating one for each frame is slow.
        # The parent may have to import numpy or torch to decode the first of each, which its I/O loop must not do.
        self._has_sent_array = self._has_sent_tensor = not is_stub
        self._outgoing = arenas[0] if arenas else None
        self._incoming = arenas[1] if arenas else None
        self._sends_its_arena = not arenas
        self._page = native.Mapping(page_fd, mmap.PAGESIZE).view().cast("Q")
        self._ours_unread = _STUBS_UNREAD if is_stub else _PARENTS_UNREAD
        self._theirs_unread = _PARENTS_UNREAD if is_stub else _STUBS_UNREAD
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        self._spins_to_skip = self._spin_penalty = 0
        # An arena that the receiver has kept arrives as the same object, with its pages already mapped.
        self._known: weakref.WeakValueDictionary[int, Arena] = weakref.WeakValueDictionary()

    @classmethod
    def create(cls, *, with_arenas: bool = True) -> tuple[Self, list[int]]:
        """The parent's end, and the descriptors that `attach` takes. Those are the caller's to close."""
        with contextlib.ExitStack() as undo:
            ours, theirs = map(undo.enter_context, socket_pair())
            arenas = [undo.enter_context(Arena()) for _ in range(2 if with_arenas else 0)]
            fds = [os.memfd_create("pbbackend-channel")]
            undo.callback(os.close, fds[0])
            os.ftruncate(fds[0], mmap.PAGESIZE)
            for arena in arenas:
                fds.append(os.dup(arena.fileno()))
                undo.callback(os.close, fds[-1])
            self = cls(ours, fds[0], arenas, is_stub=False)
            undo.pop_all()
        return self, [theirs.detach(), *fds]

    @classmethod
    def attach(cls, fds: Sequence[int]) -> Self:
        """The stub's end. It takes the descriptors over."""
        socket_fd, page_fd, *arena_fds = fds
        sock = socket.socket(fileno=socket_fd)
        sock.setblocking(True)  # Whatever default timeout a preloaded module has set.
        self = cls(sock, page_fd, [Arena.from_fd(fd) for fd in reversed(arena_fds)], is_stub=True)
        for fd in page_fd, *arena_fds:
            os.close(fd)
        return self

    def encode(self, message: Outgoing, call_id: int = 0) -> Encoded:
        """Send the result, or drop it, before encoding another. A call id of 0 means no call."""
        if message.plain:
            if is_slow := message.has_arrays and not self._has_sent_array:
                self._has_sent_array = True
            return _pack_header(message.number, _PLAIN, is_slow, 0, call_id) + message.plain, (), ()
        packed = message.packed
        arenas, is_slow = packed.attachments, message.is_slow_to_copy
        if packed.block_bytes and not self._has_sent_tensor:
            is_first_tensor = "torch" in sys.modules and holds_tensor(message.fields)
            is_slow = is_slow or is_first_tensor or not self._has_sent_array
            self._has_sent_array, self._has_sent_tensor = True, is_first_tensor  # torch imports numpy.
        if arenas and len(arenas) > MAX_ARENAS:
            raise BadValue(f"cannot send {len(arenas)} arenas at once: the limit is {MAX_ARENAS}")
        if message.fits_frame:
            data = _pack_header(message.number, _IN_FRAME, is_slow, packed.block_bytes, call_id)
            if packed.block_bytes:
                packed.write_blocks(blocks := memoryview(bytearray(packed.block_bytes)))
                data += blocks
            data += packed.message
        elif not self._page[self._ours_unread]:
            self._outgoing = self._outgoing or Arena()
            self._outgoing.put_packed(packed)
            if self._sends_its_arena:
                arenas = [*arenas, self._outgoing]
            data = _pack_header(message.number, _IN_ARENA, is_slow, 0, call_id)
        else:
            arenas = [*arenas, spare := Arena()]
            spare.put_packed(packed)
            data = _pack_header(message.number, _IN_SPARE_ARENA, is_slow, 0, call_id)
        return data, arenas, [arena.fileno() for arena in arenas] if arenas else ()

    def send(self, encoded: Encoded, flags: int = NO_SIGNAL) -> None:
        data, _, fds = encoded
        if data[1] == _IN_ARENA:
            self._page[self._ours_unread] = 1
        try:
            if fds:
                self.socket.sendmsg([data], control_for(fds), flags)
            else:
                self.socket.send(data, flags)
        except ConnectionError:
            raise Closed from None
        except OSError:
            if data[1] == _IN_ARENA:
                self._page[self._ours_unread] = 0
            raise

    def send_now(self, encoded: Encoded) -> None:
        """Raises BlockingIOError if the socket is full."""
        self.send(encoded, _SEND_NOW)

    def receive(self, flags: int = CLOSE_ON_EXEC) -> Frame:
        buffer = self._buffer
        try:
            size, control, flags, _ = self.socket.recvmsg_into((buffer,), CONTROL_BYTES, flags)
        except ConnectionResetError:  # It left messages unread. This is said once, ahead of those that it had sent.
            return self.receive(flags)
        if not size:
            raise Closed
        frame = Frame()
        number, frame.form, frame.is_slow_to_copy, frame.block_bytes, call_id = _unpack_header(buffer)
        frame.kind, frame.call_id, frame.data = KINDS[number], call_id, buffer[_HEADER_BYTES:size]
        if self._is_stub and call_id > self.last_taken:
            self._page[_LAST_TAKEN] = self.last_taken = call_id
        if frame.form != _PLAIN:
            frame.fds = descriptors_in(control, flags) if control or flags & TRUNCATED else ()
        return frame

    def spin(self) -> None:
        """Polls for a moment. A stub does only if its caller did, who is then likely to call again at once."""
        page = self._page
        if self._is_stub:
            if not page[_CALLER_SPINS]:
                return
            page[_CALLER_SPINS] = 0
        if self._spins_to_skip:
            self._spins_to_skip -= 1
            return
        if not self._is_stub:
            page[_CALLER_SPINS] = 1
        poll, ends_at = self._poll.poll, _now() + _SPIN_S
        while not poll(0):
            if _now() > ends_at:  # Each time that it is in vain, it is tried half as often.
                self._spins_to_skip = self._spin_penalty
                self._spin_penalty = min(2 * self._spin_penalty + 1, _MOST_SKIPPED_SPINS)
                return
        if self._spin_penalty:
            self._spin_penalty //= 2

    def receive_now(self) -> Frame | None:
        """None if nothing has arrived."""
        try:
            return self.receive(_DO_NOT_WAIT)
        except BlockingIOError:
            return None

    def has_ended(self) -> bool:
        """Whether the other end has gone and left nothing to receive."""
        try:
            return not self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except ConnectionResetError:
            return self.has_ended()
        except BlockingIOError:
            return False

    def wait(self, wait_s: float) -> bool:
        """Blocks until `receive` would not, for `wait_s` or an hour at most. False if nothing has arrived."""
        return self._poll.poll(wait_s * 1000 if wait_s < 3600 else 3_600_000) != []

    def decode(self, frame: Frame) -> Message:
        return _new(frame.kind, self.decode_fields(frame))

    def decode_fields(self, frame: Frame) -> Any:
        """The message's fields as a list, which is quicker to make than an instance of `frame.kind`."""
        if frame.form == _PLAIN:
            return _unpack(frame.data, strict_map_key=False, ext_hook=unpack_array)
        form, fds = frame.form, frame.fds
        try:
            if fds is None:
                raise IpcError(_NO_ROOM)
            arenas = self._open_arenas(fds) if fds else ()
            if form == _IN_SPARE_ARENA:
                return arenas[-1].get_with(arenas)
            if form == _IN_ARENA:
                if self._sends_its_arena:
                    self._incoming = arenas[-1]  # Kept, so that its pages stay mapped.
                assert self._incoming is not None
                return self._incoming.get_with(arenas)
        finally:
            if form == _IN_ARENA:
                self._page[self._theirs_unread] = 0
        data, message_at = memoryview(frame.data), frame.block_bytes
        return codec.unpack(data[message_at:], data[:message_at], attachments=arenas)

    def discard_received(self) -> None:
        """In place of decoding the last frame, if no other is on its way."""
        self._page[self._theirs_unread] = 0

    def was_taken(self, call_id: int) -> bool:
        """If not, and the stub is dead, the call has had no effect. Ids must rise in the order that calls are sent."""
        return self._page[_LAST_TAKEN] >= call_id

    def _open_arenas(self, fds: Sequence[int]) -> Sequence[Arena]:
        try:
            return [self._open_arena(fd) for fd in fds]
        finally:
            for fd in fds:
                os.close(fd)

    def _open_arena(self, fd: int) -> Arena:
        inode = os.fstat(fd).st_ino
        arena = self._known.get(inode)
        try:
            if arena is not None and arena.fileno() >= 0:
                return arena
        except IpcError:  # Its receiver has closed it.
            pass
        arena = self._known[inode] = Arena.from_fd(fd)
        return arena

    def shut_down(self) -> None:
        """Wakes a thread that waits on this end. A stub's death does not, while a child of it holds the socket."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
        for arena in self._outgoing, self._incoming:
            if arena is not None:
                arena.close()
