"""Values as msgpack, with their arrays and tensors beside it as blocks. Reading never runs code, as pickle would."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path, PurePath
from typing import Any

import msgpack

from pbbackend._util.lazy_types import is_instance
from pbbackend.errors import BadType, BadValue
from pbbackend.ipc import _blocks

# Of tuples, sets and dataclasses. Each level is a message within a message, which takes msgpack 40 KB of the C stack.
_MAX_DEPTH = 32
_TOO_DEEP = f"it contains itself or is nested too deeply (tuples, sets and dataclasses can be {_MAX_DEPTH} deep)"


class _Kind:
    """Plain numbers, because looking up an enum's member is slow."""

    APART = 0
    TUPLE = 1
    SET = 2
    FROZENSET = 3
    BIG_INT = 4
    COMPLEX = 5
    PATH = 6
    ARRAY = 7
    NUMPY_SCALAR = 8
    TENSOR = 9
    ATTACHMENT = 10
    DATACLASS = 11
    DATE = 12
    UUID = 13
    DECIMAL = 14
    ENUM = 15


class Attachable:
    """Travels as a descriptor beside the message."""

    def fileno(self) -> int:
        raise NotImplementedError


class Apart(list[object]):
    """Holds one value, and arrives as it. That shares no array with the rest of the message."""


class Packed:
    """A value ready to send. Its blocks refer to the value's own arrays until `write_blocks` has copied them."""

    def __init__(self, value: object) -> None:
        self.block_bytes = 0
        self.attachments: list[Attachable] = []
        self._blocks: dict[object, tuple[int, _blocks.ArrayBlock | _blocks.TensorBlock | _blocks.CopiedBlock]] = {}
        self.has_tied = False  # An array is there twice, and arrives as one.
        self._depth = self._scope = self._last_scope = 0
        try:
            self.message = self._pack(value)
        except (RecursionError, ValueError) as error:
            reason = _TOO_DEEP if "recursion" in str(error) else error
            raise BadValue(f"cannot send this value: {reason}") from None

    def write_blocks(self, memory: memoryview) -> None:
        for offset, block in self._blocks.values():
            if block.size:
                block.write(memory[offset : offset + block.size])

    def copy_blocks(self) -> None:
        """From here on, the value's own arrays may change."""
        self.write_blocks(memory := memoryview(bytearray(self.block_bytes)))
        self._blocks = {None: (0, _blocks.CopiedBlock(memory))}

    def _pack(self, value: object) -> bytes:
        packer = msgpack.Packer(default=self._convert, strict_types=True, unicode_errors="surrogatepass", buf_size=256)
        return packer.pack(value)  # type: ignore[no-any-return]

    def _tagged(self, kind: int, content: object) -> object:
        if self._depth >= _MAX_DEPTH and (kind == _Kind.DATACLASS or kind in _CONTAINERS.values()):
            raise ValueError(_TOO_DEEP)
        self._depth += 1
        message = self._pack(content)
        self._depth -= 1
        return msgpack.ExtType(kind, message)

    def _block(self, kind: int, block: _blocks.ArrayBlock | _blocks.TensorBlock) -> object:
        if (identity := (self._scope, block.identity)) in self._blocks:
            self.has_tied = True
        else:
            self._blocks[identity] = (self.block_bytes, block)
            self.block_bytes += _blocks.aligned(block.size or 1)
        dtype, shape = block.description
        return self._tagged(kind, [self._blocks[identity][0], dtype, list(shape)])

    def _convert(self, value: Any) -> object:
        if type(value) is tuple:
            return self._tagged(_Kind.TUPLE, [*value])
        if is_instance(value, "torch", "Tensor"):
            return self._block(_Kind.TENSOR, _blocks.TensorBlock(value))
        if is_instance(value, "numpy", "ndarray"):
            return self._block(_Kind.ARRAY, _blocks.ArrayBlock(value))
        if is_instance(value, "numpy", "generic"):
            return self._block(_Kind.NUMPY_SCALAR, _blocks.ArrayBlock(value.__array__()))
        if type(value) is Apart:
            outer, self._last_scope = self._scope, self._last_scope + 1
            self._scope = self._last_scope
            tagged, self._scope = self._tagged(_Kind.APART, value[0]), outer
            return tagged
        if isinstance(value, Attachable):
            self.attachments.append(value)
            return self._tagged(_Kind.ATTACHMENT, len(self.attachments) - 1)
        for container, kind in _CONTAINERS.items():
            if isinstance(value, container):
                return self._tagged(kind, list(value))
        if isinstance(value, int):
            return int(value) if -(1 << 63) <= value < 1 << 64 else self._tagged(_Kind.BIG_INT, hex(value))
        if isinstance(value, complex):
            return self._tagged(_Kind.COMPLEX, [value.real, value.imag])
        if isinstance(value, PurePath):
            return self._tagged(_Kind.PATH, str(value))
        for base, plain in _PLAIN:
            if isinstance(value, base):
                return plain(value)
        if any(is_instance(value, "datetime", name) for name in ("date", "time", "timedelta")):
            from pbbackend.ipc import _dates

            return self._tagged(_Kind.DATE, _dates.describe(value))
        if is_instance(value, "uuid", "UUID"):
            return self._tagged(_Kind.UUID, value.bytes)
        if is_instance(value, "decimal", "Decimal"):
            return self._tagged(_Kind.DECIMAL, sys.modules["decimal"].Decimal.__str__(value))
        if is_instance(value, "enum", "Enum"):
            from pbbackend.ipc import _enums

            return self._tagged(_Kind.ENUM, _enums.describe(value))
        if hasattr(type(value), "__dataclass_fields__"):
            from pbbackend.ipc import _dataclasses

            return self._tagged(_Kind.DATACLASS, _dataclasses.describe(value))
        raise BadType(
            f"cannot send a {type(value).__module__}.{type(value).__qualname__}: use None, numbers, text, bytes, "
            "paths, dates, UUIDs, decimals, enums, arrays and tensors, in lists, tuples, sets, dicts and dataclasses"
        )


_CONTAINERS = {tuple: _Kind.TUPLE, set: _Kind.SET, frozenset: _Kind.FROZENSET}
_PLAIN: list[tuple[type, Callable[[Any], object]]] = [
    (Mapping, dict),
    (list, list),
    (str, str.__str__),
    (float, float),
    (bytes, bytes),
]

_REBUILD: dict[int, Callable[[Any], object]] = {
    _Kind.APART: lambda value: value,
    _Kind.TUPLE: tuple,
    _Kind.SET: set,
    _Kind.FROZENSET: frozenset,
    _Kind.BIG_INT: lambda digits: int(digits, 16),
    _Kind.COMPLEX: lambda parts: complex(*parts),
    _Kind.PATH: Path,
    # These are imported when one first arrives. A message never names a module to import.
    _Kind.DATACLASS: lambda parts: import_module("pbbackend.ipc._dataclasses").rebuild(parts),
    _Kind.ENUM: lambda parts: import_module("pbbackend.ipc._enums").rebuild(parts),
    _Kind.DATE: lambda parts: import_module("pbbackend.ipc._dates").rebuild(parts),
    _Kind.UUID: lambda raw: import_module("uuid").UUID(bytes=raw),
    _Kind.DECIMAL: lambda text: import_module("decimal").Decimal(text),
}
_NO_BLOCKS = memoryview(b"")


def unpack(
    message: bytes | memoryview,
    blocks: memoryview = _NO_BLOCKS,
    *,
    attachments: Sequence[object] = (),
    copy: bool = True,
) -> Any:
    """Rebuilds a value. Without `copy`, its arrays and tensors are views of `blocks`."""
    return _Reader(blocks, attachments, copy).read(message)


class _Reader:
    def __init__(self, blocks: memoryview, attachments: Sequence[object], copy: bool) -> None:
        self._blocks = blocks
        self._attachments = attachments
        self._copy = copy
        self._seen: dict[int, object] = {}
        self._depth = 0

    def read(self, message: bytes | memoryview) -> Any:
        return msgpack.unpackb(message, ext_hook=self._rebuild, strict_map_key=False, unicode_errors="surrogatepass")

    def _rebuild(self, kind: int, data: bytes) -> object:
        if self._depth > 2 * _MAX_DEPTH:  # Only damage gets here.
            raise ValueError(_TOO_DEEP)
        self._depth += 1
        content = self.read(data)
        self._depth -= 1
        if kind in _REBUILD:
            return _REBUILD[kind](content)
        if kind == _Kind.ATTACHMENT:
            return self._attachments[content]
        offset, dtype, shape = content
        if offset not in self._seen:
            self._seen[offset] = self._read_block(kind, self._blocks[offset:], dtype, tuple(shape))
        return self._seen[offset]

    def _read_block(self, kind: int, memory: memoryview, dtype: object, shape: tuple[int, ...]) -> object:
        if kind == _Kind.TENSOR:
            tensor = _blocks.view_tensor(memory, dtype, shape)
            return tensor.clone() if self._copy else tensor
        array = _blocks.view_array(memory, dtype, shape)
        if kind == _Kind.NUMPY_SCALAR:
            return array.copy()[()]
        return _blocks.copy_array(array) if self._copy else array
