"""An arena's value as the bytes that hold it, for copying it to another machine without reading it."""

import mmap
from typing import Any

from pbbackend.ipc import codec
from pbbackend.ipc._arena import _BLOCKS_AT, _HEADER, Arena

Image = bytes | memoryview


def _sizes(arena: Arena) -> tuple[int, int]:
    _, _, block_bytes, message_bytes = _HEADER.unpack_from(arena._mapped(_BLOCKS_AT))
    return _BLOCKS_AT + block_bytes, message_bytes


def whole(arena: Arena) -> memoryview:
    """All the bytes that hold the value, as a view that the next `put` overwrites."""
    end = sum(_sizes(arena))
    return arena._mapped(end)[:end]


def private_view(arena: Arena) -> tuple[Any, memoryview]:
    """Like `Arena.view`, but a page that is written becomes this mapping's own. Also returns the mapping."""
    message_at, message_bytes = _sizes(arena)
    memory = memoryview(mmap.mmap(arena.fileno(), message_at + message_bytes, access=mmap.ACCESS_COPY))
    return codec.unpack(memory[message_at:], memory[_BLOCKS_AT:message_at], copy=False), memory


def fill(arena: Arena, image: Image) -> None:
    """Gives the arena the value that `whole` was taken from. Nobody may be reading the arena."""
    arena._grown(len(image))[: len(image)] = image


def outline(arena: Arena) -> tuple[bytes, int, bytes]:
    """The value without the contents of its arrays and tensors: the header, the message's offset, and the message."""
    image, (message_at, _) = whole(arena), _sizes(arena)
    return bytes(image[:_BLOCKS_AT]), message_at, bytes(image[message_at:])


def fill_outline(arena: Arena, outline: tuple[bytes, int, bytes]) -> None:
    """Gives the arena the value of an `outline`, with its arrays and tensors left to be filled in."""
    header, message_at, message = outline
    memory = arena._grown(message_at + len(message))
    memory[:_BLOCKS_AT] = header
    memory[message_at : message_at + len(message)] = message
