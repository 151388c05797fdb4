"""Dataclass instances as plain data. Reading one imports nothing, and calls no method of its class.

The reader uses the class only if it has loaded it already. Otherwise it makes a stand-in with the same name and fields,
whose instances can be sent back.
"""

import dataclasses
import functools
import inspect
import keyword
import os
import sys
import types
import weakref
from typing import Any

from pbbackend.errors import BadType

# The module's name, its file, the class's qualified name, and for a class that has no name to import, who made it.
_Key = tuple[str, str, str, str]
_KEY = "__pbbackend_key__"  # Of a stand-in.

_sent: weakref.WeakValueDictionary[_Key, type] = weakref.WeakValueDictionary()


def describe(value: Any) -> list[object]:
    cls = type(value)
    if not _is_plain(cls):
        raise BadType(f"cannot send a {cls.__module__}.{cls.__qualname__}: this dataclass has `__new__` or `__del__`")
    if (key := vars(cls).get(_KEY)) is None:
        maker = f"{os.getpid()}.{id(cls)}" if "<locals>" in cls.__qualname__ else ""
        _sent[key := (cls.__module__, _file_of(sys.modules.get(cls.__module__)), cls.__qualname__, maker)] = cls
    names = _field_names(cls)
    # Also what `__post_init__` has set. Not the likes of `__orig_class__`.
    state = {name: each for name, each in getattr(value, "__dict__", {}).items() if not name.startswith("__")}
    state |= {name: getattr(value, name) for name in names if hasattr(value, name)}
    return [*key, names, cls.__hash__ is not None, state]


def rebuild(description: list[Any]) -> object:
    module, file, name, maker, names, is_hashable, state = description
    key = module, file, name, maker
    cls = _sent.get(key) or _find(key, len(sys.modules)) or _stand_in(key, tuple(names), bool(is_hashable))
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


def _namespace(owner: object) -> Any:
    """Without `getattr`, at which a lazy module would import itself."""
    if issubclass(type(owner), types.ModuleType):
        return object.__getattribute__(owner, "__dict__")
    return vars(owner) if issubclass(type(owner), type) else {}


def _file_of(module: object) -> str:
    file = _namespace(module).get("__file__")
    return file if isinstance(file, str) else ""


@functools.lru_cache(maxsize=1024)
def _find(key: _Key, _module_count: int) -> type | None:
    """By its file first, since one file can be `__main__` here and `app` there. It looks again after each import."""
    name, file, qualified_name, maker = key
    if maker:
        return None
    base, path = os.path.basename(file), os.path.realpath(file)
    others = [module for module in list(sys.modules.values()) if file and _file_of(module).endswith(base)]
    modules = [module for module in (sys.modules.get(name), *others) if os.path.realpath(_file_of(module)) == path]
    if name != "__main__":
        modules.append(sys.modules.get(name))  # A library need not be in the same place on another machine.
    for found in modules:
        for part in qualified_name.split("."):
            found = _namespace(found).get(part)
        if _is_plain(found):
            return found  # type: ignore[return-value]
    return None


@functools.lru_cache(maxsize=1024)
def _stand_in(key: _Key, names: tuple[str, ...], is_hashable: bool) -> type:
    for name in names:  # They become part of generated code.
        if type(name) is not str or not name.isidentifier() or keyword.iskeyword(name) or name.startswith("__"):
            raise ValueError(f"{name!r} cannot be the name of a dataclass's field")
    cls = dataclasses.make_dataclass("StandIn", names, namespace={_KEY: key}, unsafe_hash=is_hashable)
    cls.__module__, cls.__qualname__, cls.__name__ = key[0], key[2], key[2].rpartition(".")[2]
    return cls
