"""Dataclass instances as plain data. Reading one imports nothing, and calls no method of its class.

The reader uses the class only if it has loaded it already. Otherwise it makes a stand-in with the same name and fields,
whose instances can be sent back.
"""

import dataclasses
import functools
import inspect
import keyword
import types
from typing import Any

from pbbackend.errors import BadType
from pbbackend.ipc import _classes


def describe(value: Any) -> list[object]:
    cls = type(value)
    if not _is_plain(cls):
        raise BadType(f"cannot send a {cls.__module__}.{cls.__qualname__}: this dataclass has `__new__` or `__del__`")
    names = _field_names(cls)
    # Also what `__post_init__` has set. Not the likes of `__orig_class__`.
    state = {name: each for name, each in getattr(value, "__dict__", {}).items() if not name.startswith("__")}
    state |= {name: getattr(value, name) for name in names if hasattr(value, name)}
    return [*_classes.key_of(cls), names, cls.__hash__ is not None, state]


def rebuild(description: list[Any]) -> object:
    module, file, name, maker, names, is_hashable, state = description
    key = module, file, name, maker
    cls = _classes.find(key, _is_plain) or _stand_in(key, tuple(names), bool(is_hashable))
    if set(names) != set(_field_names(cls)):
        raise ValueError(f"{name} was sent with the fields {names}, but here it has {_field_names(cls)}")
    value: object = object.__new__(cls)
    for attribute, each in state.items():
        slot = inspect.getattr_static(cls, attribute, None) if hasattr(cls, "__slots__") else None
        if attribute.startswith("__"):
            raise ValueError(f"{name} was sent with the attribute {attribute}")
        if isinstance(slot, types.MemberDescriptorType):
            slot.__set__(value, each)
        else:
            object.__getattribute__(value, "__dict__")[attribute] = each
    return value


def _is_plain(cls: object) -> bool:
    """Whether it is a dataclass whose instances come and go without running its code."""
    if not issubclass(type(cls), type) or not dataclasses.is_dataclass(cls):
        return False
    return cls.__new__ is object.__new__ and not hasattr(cls, "__del__")


def _field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


@functools.lru_cache(maxsize=1024)
def _stand_in(key: _classes.Key, names: tuple[str, ...], is_hashable: bool) -> type:
    for name in names:  # They become part of generated code.
        if type(name) is not str or not name.isidentifier() or keyword.iskeyword(name) or name.startswith("__"):
            raise ValueError(f"{name!r} cannot be the name of a dataclass's field")
    cls = dataclasses.make_dataclass("StandIn", names, unsafe_hash=is_hashable)
    _classes.make_stand_in(cls, key)
    return cls
