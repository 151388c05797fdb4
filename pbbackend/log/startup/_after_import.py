"""Calling a function once the program has imported a module."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class AfterImport:
    """A finder that finds nothing itself. It stays in `sys.meta_path`, which another thread may be going through."""

    def __init__(self, calls: Mapping[str, Callable[[], None]]) -> None:
        self._calls = dict(calls)

    def start(self) -> None:
        """The calls for modules that are there already are made now."""
        sys.meta_path.insert(0, self)
        for name in list(self._calls):
            if name in sys.modules:
                self.call_for(name)

    def call_for(self, name: str) -> None:
        if (call := self._calls.pop(name, None)) is not None:
            call()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if name not in self._calls:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)) is not None:
                if hasattr(spec.loader, "exec_module"):
                    vars(spec)["loader"] = _Loader(spec, self)
                return spec
        return None


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, finder: AfterImport) -> None:
        self._loader: Any = spec.loader
        self._spec, self._finder = spec, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._finder.call_for(self._spec.name)
