"""Users' classes, functions and plain objects, described by name so that a stub can import them for itself."""

import ast
import enum
import functools
import importlib
import importlib.util
import sys
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from pbbackend._util import user_code
from pbbackend.errors import ConfigError

_INLINE = 'or set runtime.executor = "inline"'


def describe(value: Any) -> list[Any]:
    """Data that `restore` turns back into the value. Raises ConfigError, which says what to move, if none can."""
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return ["code", *_locate(value)]
    if isinstance(value, enum.Enum):
        return ["member", describe(type(value)), value.name]
    if isinstance(value, functools.partial):
        return ["partial", describe(value.func), describe(value.args), describe(value.keywords)]
    if type(value) in (list, tuple):
        return [type(value).__name__, *map(describe, value)]
    if isinstance(value, MethodType):
        return ["call", describe(getattr), describe(value.__self__), describe(value.__name__)]
    if type(value) is defaultdict:
        return ["call", describe(defaultdict), describe(value.default_factory), describe(dict(value))]
    if type(value) in (OrderedDict, Counter):
        return ["call", describe(type(value)), describe(dict(value))]
    if isinstance(value, dict):
        return ["dict", *([describe(key), describe(item)] for key, item in value.items())]
    if type(value).__module__.partition(".")[0] == "torch" and hasattr(value, "data_ptr"):
        return ["value", value]
    if type(value).__module__ != "builtins" and hasattr(value, "__dict__"):
        return ["object", describe(type(value)), describe(vars(value))]
    return ["value", value]


def restore(description: list[Any]) -> Any:
    kind, *parts = description
    if kind == "value":
        return parts[0]
    if kind == "code":
        return _import(*parts)
    if kind == "member":
        return restore(parts[0])[parts[1]]
    if kind == "dict":
        return {restore(key): restore(item) for key, item in parts}
    restored = [restore(part) for part in parts]
    if kind == "partial":
        return functools.partial(restored[0], *restored[1], **restored[2])
    if kind == "call":
        return restored[0](*restored[1:])
    if kind == "object":
        instance = object.__new__(restored[0])
        vars(instance).update(restored[1])
        return instance
    return restored if kind == "list" else tuple(restored)


def sources(description: list[Any]) -> Iterator[tuple[str, str | None]]:
    """The module and the file of each class and function in it."""
    kind, *parts = description
    if kind == "code":
        yield parts[0], parts[1]
    elif kind != "value":
        for part in chain.from_iterable(parts) if kind == "dict" else parts[: 1 if kind == "member" else None]:
            yield from sources(part)


def _import(module: str, file: str | None, name: str) -> Any:
    try:
        spec = importlib.util.find_spec(module) if module != "__main__" else None
    except (ImportError, ValueError):
        spec = None
    here = file and user_code.root + file
    # A library need not be in the same place on another machine.
    by_name = not here or (spec is not None and spec.origin == here) or not Path(here).is_file()
    return user_code.load(f"{module if by_name else file}:{name}")


def _locate(code: Any) -> tuple[str, str | None, str]:
    name = code.__name__ if isinstance(code, BuiltinFunctionType) else code.__qualname__
    module = sys.modules.get(code.__module__)
    if "<" in name:
        what = "a lambda" if code.__name__ == "<lambda>" else f"{code.__name__}, which is defined inside a function"
        raise ConfigError(f"a stub cannot import {what}: define it by name at the top level of a file, {_INLINE}")
    found: object = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if module is None or found is not code:
        raise ConfigError(f"a stub cannot import {name} from {code.__module__}: define it in a file, {_INLINE}")
    file = getattr(module, "__file__", None)
    if code.__module__ == "__main__":
        _check_script(module, name.partition(".")[0])
    return getattr(module.__spec__, "name", code.__module__), file if file and file.endswith(".py") else None, name


def _check_script(script: ModuleType, name: str) -> None:
    """A stub may import the running script only if that defines the name without starting the run again."""
    file = getattr(script, "__file__", "")
    if not file.endswith(".py") or not Path(file).is_file():
        raise ConfigError(
            f"a stub cannot import {name} from a notebook or a prompt: move it into a .py file, {_INLINE}"
        )
    guards = [
        node
        for node in ast.parse(Path(file).read_bytes()).body
        if isinstance(node, ast.If) and ast.unparse(node.test) in ("__name__ == '__main__'", "'__main__' == __name__")
    ]
    line = _running_line(script)
    if not any(line is None or guard.lineno <= line <= (guard.end_lineno or 0) for guard in guards):
        raise ConfigError(
            f"stubs import {file} to find {name}, and would start the run again: move line {line} and the rest of "
            f'the script\'s work under `if __name__ == "__main__":`, or move {name} into a file of its own'
        )
    for node in (node for guard in guards for node in guard.body):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            raise ConfigError(
                f"{file}:{node.lineno}: move {name} above `if __name__ == ...`, where stubs can import it"
            )


def _running_line(script: ModuleType) -> int | None:
    frame, line = sys._current_frames().get(threading.main_thread().ident or 0), None
    while frame is not None:
        if frame.f_globals is vars(script) and frame.f_code.co_name == "<module>":
            line = frame.f_lineno
        frame = frame.f_back
    return line
