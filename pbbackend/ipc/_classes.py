"""Names a class for another process, and finds the class that another process has named. Nothing is imported."""

import functools
import os
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

# The module's name, its file, the class's qualified name, and for a class that has no name to import, who made it.
Key = tuple[str, str, str, str]
_KEY = "__pbbackend_key__"  # Of a stand-in.

_sent: weakref.WeakValueDictionary[Key, type] = weakref.WeakValueDictionary()


def key_of(cls: type) -> Key:
    if (key := vars(cls).get(_KEY)) is None:
        maker = f"{os.getpid()}.{id(cls)}" if "<locals>" in cls.__qualname__ else ""
        _sent[key := (cls.__module__, _file_of(sys.modules.get(cls.__module__)), cls.__qualname__, maker)] = cls
    return key


def find(key: Key, is_wanted: Callable[[object], bool]) -> Any:
    """None if no such class is loaded."""
    cls = _sent.get(key)
    return cls if is_wanted(cls) else _search(key, is_wanted, len(sys.modules))


def make_stand_in(cls: type, key: Key) -> None:
    """Gives the class that name. Its instances are then sent as those of the real class."""
    setattr(cls, _KEY, key)
    cls.__module__, cls.__qualname__, cls.__name__ = key[0], key[2], key[2].rpartition(".")[2]


def _namespace(owner: object) -> Any:
    """Without `getattr`, at which a lazy module would import itself."""
    if issubclass(type(owner), types.ModuleType):
        return object.__getattribute__(owner, "__dict__")
    return vars(owner) if issubclass(type(owner), type) else {}


def _file_of(module: object) -> str:
    file = _namespace(module).get("__file__")
    return file if isinstance(file, str) else ""


@functools.lru_cache(maxsize=1024)
def _search(key: Key, is_wanted: Callable[[object], bool], _module_count: int) -> type | None:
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
        if is_wanted(found):
            return found  # type: ignore[return-value]
    return None
