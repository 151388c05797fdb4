"""Imports our pbbackend in another environment. Only its own modules get our copies of its dependencies."""

from __future__ import annotations

import builtins
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

from ._package import DEPENDENCIES, FOLDER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType
    from typing import Any


class Lender:
    def __init__(self, dependency_folders: list[str]) -> None:
        self._folders = dict.fromkeys(DEPENDENCIES, dependency_folders)
        self._dependencies: dict[str, ModuleType] = {}
        self._builtins = vars(builtins) | {"__import__": self._import}

    def lend(self) -> None:
        theirs = self._take_out_dependencies()
        sys.meta_path.insert(0, self)
        try:
            for name in DEPENDENCIES:
                __import__(name)
        finally:
            self._folders = {"pbbackend": [os.path.dirname(FOLDER)]}
            self._dependencies = self._take_out_dependencies()
            sys.modules.update(theirs)
        __import__("pbbackend")

    def _take_out_dependencies(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in DEPENDENCIES}

    def _import(self, name: str, *arguments: Any, **keywords: Any) -> ModuleType:
        return self._dependencies.get(name) or __import__(name, *arguments, **keywords)

    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None, /) -> ModuleSpec | None:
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

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)
