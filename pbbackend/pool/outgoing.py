"""Checks that a message can be sent, and packs all of it but its arrays."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ParamSpec

import msgpack

from pbbackend._util.lazy_types import is_instance
from pbbackend.ipc import codec
from pbbackend.pool.messages import NUMBERS, Message, Request

INLINE_BYTES = 32 << 10  # The most that a frame holds.
_INLINE_BLOCK_BYTES = 4 << 10  # Arrays take more copies in a frame than in an arena, but fewer steps.
_LARGE_BYTES = 128 << 10  # Copying less takes less time than waking another thread to do it.
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCE_TYPES = list, tuple, set, frozenset
PLAIN_TYPES = _SCALAR_TYPES | {list, dict}  # Those that msgpack has.

_Fields = ParamSpec("_Fields")

# Packers that no thread is using. Each skips the values that msgpack has no type for, and adds them to its list.
_idle_packers: list[tuple[msgpack.Packer, list[object]]] = []


class Outgoing:
    """A message that is known to be sendable. Its arrays are not read until a channel encodes it."""

    __slots__ = ("fields", "fits_frame", "is_slow_to_copy", "number", "packed", "plain")

    number: int  # Of its kind.
    plain: bytes  # All of it, if it fits a frame and holds only PLAIN_TYPES. Otherwise empty.
    packed: codec.Packed  # This and `fields` are set only if `plain` is empty.
    fields: tuple[object, ...]
    fits_frame: bool
    is_slow_to_copy: bool


def pack(kind: Callable[_Fields, Message], /, *values: _Fields.args, **_: _Fields.kwargs) -> Outgoing:
    """Takes all of the kind's fields, in order. Not an instance of it, which every call would pay to make."""
    return _with_codec(NUMBERS[kind], values, codec.Packed([*values]))


def pack_likely_plain(kind: Callable[_Fields, Message], /, *values: _Fields.args, **_: _Fields.kwargs) -> Outgoing:
    """Like `pack`, but quicker if the message holds only PLAIN_TYPES, and slower if it does not."""
    try:
        packer, skipped = idle = _idle_packers.pop()
    except IndexError:
        skipped = []
        packer = msgpack.Packer(default=skipped.append, strict_types=True, buf_size=256)
        idle = packer, skipped
    try:
        data = packer.pack([*values])
    except (ValueError, RecursionError):  # The codec can pack it, or says why not.
        skipped.append(None)
    if skipped:
        return _with_codec(NUMBERS[kind], values, codec.Packed([*values]))
    if len(data) > INLINE_BYTES:  # The packer is not used again, because it would keep its large buffer.
        packed = codec.Packed(None)
        packed.message = data
        return _with_codec(NUMBERS[kind], values, packed)
    _idle_packers.append(idle)
    message = Outgoing()
    message.number, message.plain, message.fits_frame, message.is_slow_to_copy = NUMBERS[kind], data, True, False
    return message


def pack_value(kind: Callable[[object], Message], value: object) -> Outgoing:
    """For a kind with one field."""
    return (pack_likely_plain if type(value) in PLAIN_TYPES else pack)(kind, value)


def pack_request(
    kind: type[Request], method: str, args: Sequence[object], kwargs: Mapping[str, object], fields: dict[str, object]
) -> Outgoing:
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) not in PLAIN_TYPES:
            return pack(kind, method, [*args], kwargs, fields)
    return pack_likely_plain(kind, method, [*args], kwargs, fields)


def _with_codec(number: int, fields: tuple[object, ...], packed: codec.Packed) -> Outgoing:
    message, block_bytes = Outgoing(), packed.block_bytes
    size = block_bytes + len(packed.message)
    message.number, message.plain, message.packed, message.fields = number, b"", packed, fields
    message.fits_frame = size <= INLINE_BYTES and block_bytes <= _INLINE_BLOCK_BYTES
    message.is_slow_to_copy = size > _LARGE_BYTES or (block_bytes > 0 and "torch.cuda" in sys.modules and _uses_cuda())
    return message


def holds_tensor(values: Iterable[object]) -> bool:
    """For values that have been packed, so that none contains itself."""
    pending = [*values]
    for value in pending:
        if type(value) in _SCALAR_TYPES:
            continue
        if isinstance(value, _SEQUENCE_TYPES):
            pending += value
        elif is_instance(value, "torch", "Tensor"):
            return True
        elif isinstance(value, Mapping):
            pending += *value, *value.values()
    return False


def _uses_cuda() -> bool:
    """Copying a tensor from a GPU waits for the work that is queued there, however small the tensor is."""
    is_initialized = getattr(sys.modules["torch.cuda"], "is_initialized", None)
    return is_initialized is not None and is_initialized()
