"""Sockets that keep messages apart and carry descriptors, and the small messages to and from the fork server."""

import array
import os
import socket
from collections.abc import Sequence

from pbbackend.ipc import codec
from pbbackend.pool.messages import KINDS, NUMBERS, Message
from pbbackend.pool.outgoing import INLINE_BYTES

MAX_ARENAS = 200  # In one message.
CONTROL_BYTES = socket.CMSG_SPACE(4 * (MAX_ARENAS + 1))
# Plain numbers, because an operation on the socket module's enums costs as much as a system call.
NO_SIGNAL, CLOSE_ON_EXEC, TRUNCATED = map(int, (socket.MSG_NOSIGNAL, socket.MSG_CMSG_CLOEXEC, socket.MSG_CTRUNC))


class Closed(Exception):
    """The other end has gone."""


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in pair:
        end.setblocking(True)  # Whatever default timeout the host has set.
    return pair


def send_small(sock: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    """Plain data, for a socket that has no arenas beside it, such as the fork server's."""
    try:
        sock.sendmsg([codec.Packed([NUMBERS[type(message)], *message]).message], control_for(fds), NO_SIGNAL)
    except ConnectionError:
        raise Closed from None


def receive_small(sock: socket.socket) -> tuple[Message, Sequence[int] | None]:
    """Blocks for what `send_small` sent. The descriptors are the caller's to close, or None if there was no room."""
    try:
        data, control, flags, _ = sock.recvmsg(INLINE_BYTES, CONTROL_BYTES, CLOSE_ON_EXEC)
    except ConnectionError:
        raise Closed from None
    if not data:
        raise Closed
    fds = descriptors_in(control, flags)
    number, *values = codec.unpack(data)
    return tuple.__new__(KINDS[number], values), fds


def control_for(fds: Sequence[int]) -> list[tuple[int, int, bytes]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds).tobytes())] if fds else []


def descriptors_in(control: list[tuple[int, int, bytes]], flags: int) -> Sequence[int] | None:
    fds = array.array("i", control[0][2]) if control else ()
    if not flags & TRUNCATED:
        return fds
    for fd in fds:
        os.close(fd)
    return None
