"""Members of enums, by name, and flags, by value. Reading one imports nothing, and calls no method of its class.

If the reader has not loaded the class, it makes a stand-in that has only this member, which can be sent back.
"""

import enum
import inspect
import weakref
from typing import Any

from pbbackend.errors import BadType
from pbbackend.ipc import _classes

_SCALAR_TYPES = type(None), bool, int, float, str, bytes

_stand_ins: weakref.WeakValueDictionary[tuple[_classes.Key, str, str], enum.Enum] = weakref.WeakValueDictionary()


def describe(member: enum.Enum) -> list[object]:
    """The value goes along only if it is plain data: a reader that has the class does not need it."""
    cls, name, value = type(member), member.name, member.value
    members = cls.__members__
    if members.get(name) is not member:  # The class has a `name` of its own, or this is a combination of flags.
        name = next((key for key, each in members.items() if each is member), name)
    if name not in members and not _combines_plainly(cls):
        raise BadType(f"cannot send {member!r}, which its class's `_missing_` has made: send its value")
    is_plain = all(type(each) in _SCALAR_TYPES for each in (value if type(value) is tuple else [value]))
    return [*_classes.key_of(cls), name or str(value), [value] if is_plain else []]


def rebuild(description: list[Any]) -> object:
    module, file, class_name, maker, name, values = description
    key = module, file, class_name, maker
    if (cls := _classes.find(key, _is_enum)) is None:
        return _stand_in(key, name, values)
    if name in cls.__members__:
        return cls.__members__[name]
    if _combines_plainly(cls) and [*map(type, values)] == [int]:
        return cls(*values)
    raise ValueError(f"{class_name}.{name} was sent, but here {class_name} has no such member")


def _is_enum(cls: object) -> bool:
    return issubclass(type(cls), enum.EnumType)


def _combines_plainly(cls: type) -> bool:
    """Whether it is a Flag whose combinations are made by the standard library alone."""
    return inspect.getattr_static(cls, "_missing_") is inspect.getattr_static(enum.Flag, "_missing_")


def _stand_in(key: _classes.Key, name: str, values: list[object]) -> enum.Enum:
    if not values:
        raise ValueError(f"the value of {key[2]}.{name} cannot be sent, so its reader must first import {key[0]}")
    if type(name) is not str or (name.startswith("_") and name.endswith("_")):
        raise ValueError(f"{name!r} cannot be the name of an enum's member")
    if (member := _stand_ins.get(identity := (key, name, repr(values)))) is None:
        cls: Any = enum.Enum("StandIn", {name: values[0]})  # type: ignore[misc]
        _classes.make_stand_in(cls, key)
        member = _stand_ins.setdefault(identity, cls[name])
    return member
