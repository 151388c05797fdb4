"""Values between two processes: small ones in a socket message, and arrays and large ones in an arena."""

import array
import os
import socket
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import msgpack

from pbbackend.errors import BadValue, IpcError
from pbbackend.ipc import Arena, codec

_INLINE_BYTES = 32 << 10
_MAX_DESCRIPTORS = 200
_CONTROL_BYTES = socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
_INLINE, _IN_ARENA = b"i", b"a"
# Plain numbers, because an operation on the socket module's enums costs as much as a system call.
_NO_SIGNAL, _CLOSE_ON_EXEC, _TRUNCATED = map(int, (socket.MSG_NOSIGNAL, socket.MSG_CMSG_CLOEXEC, socket.MSG_CTRUNC))

Message = tuple[bytes, list[tuple[int, int, bytes]], int, Any]  # As from recvmsg.


class Closed(Exception):
    """The other end has gone."""


class _NotPlain(Exception):
    """The message holds something that only the codec can rebuild."""


def _not_plain(*_: object) -> NoReturn:
    raise _NotPlain


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in pair:
        end.setblocking(True)  # Whatever default timeout the host has set.
    return pair


def send_message(sock: socket.socket, data: bytes, fds: Sequence[int] = ()) -> None:
    try:
        if fds:
            sock.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))], _NO_SIGNAL)
        else:
            sock.send(data, _NO_SIGNAL)
    except ConnectionError:
        raise Closed from None


def receive_message(sock: socket.socket, flags: int = 0) -> Message:
    try:
        message = sock.recvmsg(_INLINE_BYTES + 1, _CONTROL_BYTES, flags | _CLOSE_ON_EXEC)
    except (ConnectionError, BlockingIOError):
        raise Closed from None
    if not message[0]:
        raise Closed
    return message


def descriptors(message: Message) -> Sequence[int]:
    """They are the caller's to close."""
    _, control, flags, _ = message
    fds = array.array("i", control[0][2]) if control else ()
    if flags & _TRUNCATED:
        for fd in fds:
            os.close(fd)
        raise IpcError("this process has too many open files to receive more: raise `ulimit -n`")
    return fds


def _descriptors_of(arenas: Sequence[codec.Attachable]) -> Sequence[int]:
    if len(arenas) > _MAX_DESCRIPTORS:
        raise BadValue(f"cannot send {len(arenas)} arenas at once: the limit is {_MAX_DESCRIPTORS}")
    return [arena.fileno() for arena in arenas]


class Channel:
    """The two ends take turns, so an arena is never written while it is being read.

    `encode` and `decode` can fail for one value and leave the turns in step. Sending and receiving cannot.
    """

    def __init__(self, sock: socket.socket, *, outgoing: Arena, incoming: Arena) -> None:
        self.socket = sock
        self.outgoing = outgoing
        self.incoming = incoming
        # An arena that the receiver has kept arrives as the same object, with its pages already mapped.
        self._known: weakref.WeakValueDictionary[int, Arena] = weakref.WeakValueDictionary()

    def encode(self, packed: codec.Packed) -> tuple[bytes, Sequence[int]]:
        """Returns what `send_message` takes."""
        fds = _descriptors_of(packed.attachments) if packed.attachments else ()
        if packed.block_bytes or len(packed.message) > _INLINE_BYTES:
            self.outgoing.put_packed(packed)
            return _IN_ARENA, fds
        return _INLINE + packed.message, fds

    def decode(self, message: Message) -> Any:
        data, control, flags, _ = message
        arenas = self._arenas(descriptors(message)) if control or flags & _TRUNCATED else ()
        if data == _IN_ARENA:
            return self.incoming.get_with(arenas)
        try:  # Most messages are plain data, and setting up the codec takes longer than reading them.
            return msgpack.unpackb(data[1:], ext_hook=_not_plain, strict_map_key=False)
        except (_NotPlain, UnicodeDecodeError):
            return codec.unpack(data[1:], attachments=arenas)

    def send(self, packed: codec.Packed) -> None:
        send_message(self.socket, *self.encode(packed))

    def receive(self, flags: int = 0) -> Any:
        return self.decode(receive_message(self.socket, flags))

    def _arenas(self, fds: Sequence[int]) -> Sequence[Arena]:
        try:
            return [self._arena(fd) for fd in fds]
        finally:
            for fd in fds:
                os.close(fd)

    def _arena(self, fd: int) -> Arena:
        inode = os.fstat(fd).st_ino
        arena = self._known.get(inode)
        try:
            if arena is not None and arena.fileno() >= 0:
                return arena
        except IpcError:  # Its receiver has closed it.
            pass
        arena = self._known[inode] = Arena.from_fd(fd)
        return arena

    def close(self) -> None:
        self.socket.close()
        self.outgoing.close()
        self.incoming.close()
