"""Finds a pbbackend that this Python can run, and has it take the process's log. Otherwise it changes nothing."""

import builtins
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False  # A Python that is left alone should not pay for importing `typing`.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType
    from typing import Any

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_DEPENDENCIES = "msgpack", "posix_ipc"


def run() -> None:
    if "PBBACKEND_INSTALL" not in os.environ or "pbbackend_helper" in sys._xoptions:
        return
    try:
        if _choose_package():
            __import__("pbbackend.log._startup", fromlist=["start"]).start()
    except Exception as error:
        if sys.stderr is not None:
            print(f"pbbackend: process {os.getpid()} runs without the start-up hook: {error!r}", file=sys.stderr)


def _choose_package() -> bool:
    """Whether `import pbbackend` now gives one that has the hook. This Python's own is never shadowed."""
    version, *folders = os.environ.get("PBBACKEND_PYTHON", "").split(os.pathsep)
    is_our_version = version == f"{sys.implementation.cache_tag}{sys.abiflags}"
    folder = _folder_of("pbbackend")
    if folder is not None and not os.path.samefile(folder, _PACKAGE_FOLDER):
        return os.path.exists(os.path.join(folder, "log", "_startup.py"))
    if is_our_version and not (folder and all(map(_folder_of, _DEPENDENCIES))):
        _Lender(folders).lend()
    return is_our_version


def _folder_of(name: str) -> str | None:
    for finder in sys.meta_path:
        if (spec := finder.find_spec(name, None)) is not None and spec.origin is not None:
            return os.path.dirname(spec.origin)
    return None


class _Lender:
    """Imports our pbbackend in another environment. Only its own modules get our copies of its dependencies."""

    def __init__(self, dependency_folders: list[str]) -> None:
        self._folders = dict.fromkeys(_DEPENDENCIES, dependency_folders)
        self._dependencies: dict[str, ModuleType] = {}
        self._builtins = vars(builtins) | {"__import__": self._import}

    def lend(self) -> None:
        theirs = self._take_out_dependencies()
        sys.meta_path.insert(0, self)
        try:
            for name in _DEPENDENCIES:
                __import__(name)
        finally:
            self._folders = {"pbbackend": [os.path.dirname(_PACKAGE_FOLDER)]}
            self._dependencies = self._take_out_dependencies()
            sys.modules.update(theirs)

    def _take_out_dependencies(self) -> "dict[str, ModuleType]":
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _DEPENDENCIES}

    def _import(self, name: str, *arguments: "Any", **keywords: "Any") -> "ModuleType":
        return self._dependencies.get(name) or __import__(name, *arguments, **keywords)

    def find_spec(self, name: str, path: "Sequence[str] | None", _target: object = None, /) -> ModuleSpec | None:
        if name not in self._folders and not name.startswith("pbbackend."):
            return None
        spec = PathFinder.find_spec(name, self._folders.get(name, path))
        if spec is not None and name.startswith("pbbackend") and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self._builtins)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, module_builtins: dict[str, object]) -> None:
        super().__init__(name, path)
        self._builtins = module_builtins

    def exec_module(self, module: "ModuleType") -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)
