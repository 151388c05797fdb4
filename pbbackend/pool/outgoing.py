"""Checks that a message can be sent, and packs all of it but its arrays."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ParamSpec

import msgpack

from pbbackend._util.lazy_types import is_instance
from pbbackend.ipc import codec
from pbbackend.ipc.inline import pack_array
from pbbackend.pool.messages import NUMBERS, Message, Request

INLINE_BYTES = 32 << 10  # The most that a frame holds.
_INLINE_BLOCK_BYTES = 4 << 10  # Arrays take more copies in a frame than in an arena, but fewer steps.
_LARGE_BYTES = 128 << 10  # Copying less takes less time than waking another thread to do it.
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCE_TYPES = list, tuple, set, frozenset

_Fields = ParamSpec("_Fields")


class _NotPlain(Exception):
    pass


class _PlainPacker:
    def __init__(self) -> None:
        self.arrays: dict[int, int] = {}  # By the id of each array so far: the bytes of all up to and with it.
        self.pack = msgpack.Packer(default=partial(_inline, self.arrays), strict_types=True, buf_size=256).pack


def _inline(arrays: dict[int, int], value: Any) -> object:
    """An array that is there twice is left to the codec, with which it arrives as one."""
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and (identity := id(value)) not in arrays:
        size = arrays[identity] = value.nbytes + (next(reversed(arrays.values())) if arrays else 0)
        if size < INLINE_BYTES and (packed := pack_array(value)) is not None:
            return packed
    raise _NotPlain


_idle_packers: list[_PlainPacker] = []  # Those that no thread is using.


class Outgoing:
    """A message that is known to be sendable. Unless it is `plain`, its arrays are read when a channel encodes it."""

    __slots__ = ("fields", "fits_frame", "has_arrays", "is_slow_to_copy", "number", "packed", "plain")

    number: int  # Of its kind.
    plain: bytes  # All of it, if it fits a frame and needs no codec. Otherwise empty.
    has_arrays: bool  # Set only with `plain`.
    packed: codec.Packed  # This and `fields` are set only if `plain` is empty.
    fields: Sequence[object]
    fits_frame: bool
    is_slow_to_copy: bool


def pack(kind: Callable[_Fields, Message], /, *values: _Fields.args, **_: _Fields.kwargs) -> Outgoing:
    """Takes all of the kind's fields, in order. Not an instance of it, which every call would pay to make."""
    return _with_codec(NUMBERS[kind], values, codec.Packed([*values]))


def pack_likely_plain(kind: Callable[_Fields, Message], /, *values: _Fields.args, **_: _Fields.kwargs) -> Outgoing:
    """Like `pack`, but quicker if it holds only msgpack's own types and small arrays, and slower if it does not."""
    return _pack_plain(NUMBERS[kind], [*values])


def pack_value(kind: Callable[[object], Message], value: object) -> Outgoing:
    """For a kind with one field."""
    return _pack_plain(NUMBERS[kind], [value])


def pack_request(
    kind: type[Request], method: str, args: Sequence[object], kwargs: Mapping[str, object], fields: dict[str, object]
) -> Outgoing:
    return _pack_plain(NUMBERS[kind], [method, [*args], kwargs, fields])


def pack_apart(pack_items: Callable[[list[object]], Outgoing], items: list[object]) -> Outgoing:
    """For a batch. An array that is in two of its items arrives as two, or a change to one would reach both."""
    message = pack_items(items)
    if message.plain or not message.packed.has_tied:
        return message
    return pack_items([codec.Apart([item]) for item in items])


def _pack_plain(number: int, values: list[object]) -> Outgoing:
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = _PlainPacker()
    try:
        data = packer.pack(values)
    except (_NotPlain, ValueError, RecursionError):  # The codec can pack it, or says why not.
        data = b""
    if has_arrays := bool(packer.arrays):
        packer.arrays.clear()
    if not data:
        return _with_codec(number, values, codec.Packed(values))
    if len(data) > INLINE_BYTES:  # The packer is not used again, because it would keep its large buffer.
        if has_arrays:
            return _with_codec(number, values, codec.Packed(values))
        packed = codec.Packed(None)
        packed.message = data
        return _with_codec(number, values, packed)
    _idle_packers.append(packer)
    message = Outgoing()
    message.number, message.plain, message.has_arrays = number, data, has_arrays
    message.fits_frame, message.is_slow_to_copy = True, False
    return message


def _with_codec(number: int, fields: Sequence[object], packed: codec.Packed) -> Outgoing:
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
        else:
            pending += [getattr(value, name, None) for name in getattr(type(value), "__dataclass_fields__", ())]
    return False


def _uses_cuda() -> bool:
    """Copying a tensor from a GPU waits for the work that is queued there, however small the tensor is."""
    is_initialized = getattr(sys.modules["torch.cuda"], "is_initialized", None)
    return is_initialized is not None and is_initialized()
