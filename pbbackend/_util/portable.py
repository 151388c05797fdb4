"""Sends users' classes, functions and objects from the parent to its stubs, with cloudpickle.

Code that a stub can import goes by name, so that its module's set-up and globals are made anew in the stub. Other code
goes by value, with copies of the globals that it uses: lambdas, nested definitions, notebooks and unguarded scripts.
So does code whose file may have been edited since this process imported it.
"""

import ast
import contextlib
import functools
import io
import marshal
import pickle
import symtable
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from pbbackend._util import edited_modules, mapped_arrays, user_code
from pbbackend.errors import BadType

_CachedFunction: Any = type(functools.cache(len))
_STANDARD_LIBRARY = f"{Path(ast.__file__).parent}/"
_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")
_registry_lock = threading.RLock()  # For cloudpickle's set of modules that go by value.


class Source(NamedTuple):
    """A module that code came from."""

    name: str
    file: str


class Description(NamedTuple):
    pickled: bytes
    arrays: list[Any]  # Kept out of the pickle, since the pool's codec moves arrays and tensors with fewer copies.
    sources: list[Source]
    imports: list[Source]  # The importable sources of code that goes by value, which may rely on their set-up.


def describe(value: object) -> Description:
    """Data for the pool's codec, which `restore` turns back into the value.

    Raises BadType, naming the variable or attribute that cannot be copied.
    """
    return _describe(value, distrusts_new_files=True)


def _describe(value: object, *, distrusts_new_files: bool) -> Description:
    pickler = _Pickler(stream := io.BytesIO(), distrusts_new_files=distrusts_new_files)
    try:
        pickler.dump(value)
    except Exception as error:  # An object's own `__reduce__` may raise anything.
        if pickler.has_distrusted and pickler.edited_file is None:
            return _describe(value, distrusts_new_files=False)  # Their functions are still those that were imported.
        causes = (f"{name}: {cause}" for name, each in _variables(pickler.copied) if (cause := _failure_of(each)))
        why = f"{pickler.edited_file} has changed since it was imported, so its code is copied, with "
        raise BadType((why if pickler.edited_file else "") + next(causes, str(error))) from error
    return Description(stream.getvalue(), pickler.arrays, list(pickler.sources), list(pickler.imports))


def sources_of(value: object) -> list[Source]:
    """As in its description, or as far as it can be described."""
    pickler = _Pickler(io.BytesIO())
    with contextlib.suppress(Exception):
        pickler.dump(value)
    return list(pickler.sources)


def restore(description: Sequence[Any]) -> Any:
    """This runs code, so call it only on what the parent sent: never on a stub's reply, or on a run's files."""
    pickled, arrays, _, imports = description
    for name, file in imports:
        user_code.import_module(name, file)
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.arrays = arrays
    return unpickler.load()


class _Unpickler(pickle.Unpickler):
    arrays: list[Any]

    def persistent_load(self, index: int) -> Any:
        return self.arrays[index]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, *, distrusts_new_files: bool = False) -> None:
        super().__init__(stream)
        self.has_distrusted = False
        self.edited_file: str | None = None  # One whose code is certainly not what was imported.
        self._new_files = functools.cache(edited_modules.written_since_start if distrusts_new_files else lambda _: [])
        self._has_other_code = functools.cache(edited_modules.has_other_code)
        self.arrays: list[Any] = []
        self.sources: dict[Source, None] = {}  # Dicts, as ordered sets.
        self.imports: dict[Source, None] = {}
        self.copied: list[object] = []  # The instances, classes and functions that went by value.
        self._indexes: dict[int, int] = {}  # Into `arrays`, by id.
        self._names_under_guard = functools.cache(_names_under_guard)

    def persistent_id(self, value: object) -> int | None:
        if not _is_plain_array(value) or mapped_arrays.is_large_map(value):
            return None
        if id(value) not in self._indexes:
            self._indexes[id(value)] = len(self.arrays)
            self.arrays.append(value)
        return self._indexes[id(value)]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_code = issubclass(kind, type | FunctionType | ModuleType | _CachedFunction)
        if is_code and (by_name := self._by_name(value)):
            return by_name
        if mapped_arrays.is_large_map(value):
            return mapped_arrays.reduce(value)
        if kind is CodeType:  # cloudpickle would drop the file's name, which tracebacks and log records show.
            return marshal.loads, (marshal.dumps(value),)
        if kind is _CachedFunction:  # pickle can only send these by name.
            return _cached, (value.__wrapped__, value.cache_parameters())
        if is_code and (module := _module_of(value)) is not None and self._new_files(module):
            with _sent_by_value(module):  # cloudpickle has modules in its table, which pickle would consult too late.
                reduced = self.dispatch_table[ModuleType](value) if value is module else super().reducer_override(value)
        else:
            reduced = super().reducer_override(value)
        if not is_code or reduced is not NotImplemented:
            self.copied.append(value)
        # pickle would ask an empty instance for `__setstate__`, and a wrapper's `__getattr__` then calls itself.
        if not is_code and hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__"):
            parts = value.__reduce_ex__(self.proto)
            if len(parts) == 5 and type(parts[2]) is dict:
                return *parts, _set_attributes
        return reduced

    def _by_name(self, code: Any) -> tuple[Callable[..., Any], tuple[str, ...]] | None:
        """How a stub imports it. None leaves it to cloudpickle, which sends by value what it cannot find by name."""
        module = _module_of(code)
        if module is None or (source := _source_of(module)) is None:
            return None
        new_files = self._new_files(module)
        self.has_distrusted |= bool(new_files)
        if edited := next(filter(self._has_other_code, new_files), None):
            self.edited_file = edited.__file__
            return None
        self.sources[source] = None
        if (hidden := self._names_under_guard(module)) is None:
            return None
        path = [] if code is module else code.__qualname__.split(".")
        if not new_files and (not path or (path[0] not in hidden and _find(module, path) is code)):
            return _import, (*source, *path)
        starts_the_run = module.__name__ != "__main__" and _running_line(module) is not None
        if isinstance(code, FunctionType) and code.__globals__ is vars(module) and not starts_the_run:
            self.imports[source] = None
        return None


@contextlib.contextmanager
def _sent_by_value(module: ModuleType) -> Iterator[None]:
    with _registry_lock, contextlib.ExitStack() as undo:
        if module.__name__ in sys.modules and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _module_of(code: Any) -> ModuleType | None:
    return code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)


def _import(module: str, file: str, *path: str) -> Any:
    return functools.reduce(getattr, path, user_code.import_module(module, file))


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _set_attributes(instance: object, attributes: dict[str, Any]) -> None:
    vars(instance).update(attributes)


def _is_plain_array(value: Any) -> bool:
    kind = type(value)
    if (kind.__module__, kind.__name__) == ("torch", "Tensor"):
        is_special = value.requires_grad or value.is_quantized or value.is_nested or value.is_meta
        return value.layout == sys.modules["torch"].strided and not is_special
    return (kind.__module__, kind.__name__) == ("numpy", "ndarray") and value.dtype.kind in "biufc"


# What a stub can import.


def _source_of(module: ModuleType) -> Source | None:
    """None for a module that has no Python file, or that every stub has."""
    file = vars(module).get("__file__") or ""
    if not file.endswith(".py") or (module.__name__ == "__main__" and not Path(file).is_file()):
        return None
    package = module.__name__.partition(".")[0]
    is_standard = package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY)
    if is_standard or package in user_code.ALWAYS_INSTALLED:
        return None
    return Source(getattr(module.__spec__, "name", module.__name__), file)


def _find(module: object, path: Sequence[str]) -> object:
    return functools.reduce(lambda found, name: getattr(found, name, None), path, module)


def _names_under_guard(module: ModuleType) -> set[str] | None:
    """What a script defines under `if __name__ == "__main__":`. None if importing it would start the run again."""
    if module.__name__ != "__main__":
        return set()
    statements = ast.parse(Path(vars(module)["__file__"]).read_bytes()).body
    guards = [node for node in statements if isinstance(node, ast.If) and ast.unparse(node.test) in _GUARDS]
    line = _running_line(module)
    if not any(line is None or guard.lineno <= line <= (guard.end_lineno or 0) for guard in guards):
        return None
    guarded = "\n".join(ast.unparse(node) for guard in guards for node in guard.body)
    return {each.get_name() for each in symtable.symtable(guarded, "", "exec").get_symbols() if each.is_namespace()}


def _running_line(module: ModuleType) -> int | None:
    """The line of the module's top level that the main thread is running, if it is running one."""
    frame, line = sys._current_frames().get(threading.main_thread().ident or 0), None
    while frame is not None:
        if frame.f_globals is vars(module) and frame.f_code.co_name == "<module>":
            line = frame.f_lineno
        frame = frame.f_back
    return line


# Finding what could not be pickled.


def _variables(owners: Sequence[Any]) -> Iterator[tuple[str, object]]:
    """What these objects refer to, each with words that name it for the user."""
    for owner in owners:
        if isinstance(owner, FunctionType):
            code = owner.__code__
            used = {name: owner.__globals__[name] for name in _names_in(code) if name in owner.__globals__}
            for name, cell in zip(code.co_freevars, owner.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # The variable has no value yet.
                    used[name] = cell.cell_contents
            user = f"{owner.__qualname__} ({code.co_filename}:{code.co_firstlineno})"
            yield from ((f"the variable `{name}`, which {user} uses", value) for name, value in used.items())
        elif not isinstance(owner, ModuleType) and not type(owner).__module__.startswith("pbbackend.data."):
            kind = owner if isinstance(owner, type) else type(owner)
            for name, value in getattr(owner, "__dict__", {}).items():
                if not name.startswith(("__", "_abc_")):  # cloudpickle handles these specially for a class.
                    yield f"the attribute `{name}` of {kind.__qualname__}", value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _failure_of(value: object) -> str | None:
    """Why it cannot be pickled. Code passes, since the variables that it uses are checked one by one."""
    if not isinstance(value, type | FunctionType | staticmethod | classmethod | property):
        try:
            _Pickler(io.BytesIO()).dump(value)
        except Exception as error:
            return str(error)
    return None
