"""Makes all of a pool's stubs run the same version of each module, though files change while the pool is open.

The first process to import a file records it in a memory file that they all share. A later one runs the recorded
source. Installed libraries and compiled modules are too large to keep, so one that has changed is refused.
"""

import contextlib
import importlib.util
import json
import linecache
import os
import sys
import zlib
from collections.abc import Callable, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from pbbackend._util import user_code

_STANDARD_LIBRARY = f"{Path(contextlib.__file__).parent}/"
_REMEDY = "close the pool and start it again to load the change"


class PinnedSources:
    """An import finder that leaves the finding to the others."""

    def __init__(self, fd: int) -> None:
        """`fd` appends. Each line of it is a JSON list of a path and a version, and a path's first line counts."""
        self.warn: Callable[[str], object] = lambda text: print(text, file=sys.stderr)
        self._fd = fd
        self._file = os.fstat(fd)
        self._read_bytes = 0
        self._versions: dict[str, str] = {}
        self._seen: set[str] = set()

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        user_code.adapt_spec = self._adapt

    def pin_imported(self) -> None:
        """Records the modules that were imported before `install`, for a fork server that may replace this one.

        The first stubs wait for this, so it takes only the top two levels of a package, which an upgrade changes.
        """
        for module in [sys.modules[name] for name in sys.modules if name.count(".") < 2]:
            if isinstance(module, ModuleType) and (spec := vars(module).get("__spec__")) is not None:
                with contextlib.suppress(OSError):
                    self._adapt(spec)
                    if isinstance(spec.loader, _Loader):
                        self.source_to_run(spec.origin, Path(spec.origin).read_bytes())

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)) is not None:
                self._adapt(spec)
                return spec
        return None

    def _adapt(self, spec: ModuleSpec) -> None:
        path, kind = spec.origin, type(spec.loader)
        if path is None or kind not in (SourceFileLoader, ExtensionFileLoader):
            return
        is_installed = "-packages/" in path
        if path.startswith(_STANDARD_LIBRARY) and not is_installed:
            return
        if kind is SourceFileLoader and not is_installed:
            spec.loader = _Loader(spec.name, path, self)
            return
        with open(path, "rb") as file:
            version = f"{os.fstat(file.fileno()).st_size} {zlib.crc32(file.read(1 << 20))}"
        if self._first_version(path, version) != version:
            self.warn(message := f"{path} has changed since another stub imported it: {_REMEDY}")
            raise ImportError(message, name=spec.name, path=path)

    def source_to_run(self, path: str, current: bytes) -> bytes:
        """A process that imports a file a second time, as `importlib.reload` does, wants the current version."""
        if path in self._seen:
            return current
        self._seen.add(path)
        source = self._first_version(path, current.decode("latin-1")).encode("latin-1")
        if source != current:
            self.warn(f"{path} has changed, but this stub runs the version that the others run: {_REMEDY}")
        return source

    def _first_version(self, path: str, current: str) -> str:
        with contextlib.suppress(OSError):  # The worker has closed the descriptor, which may now be another file's.
            if os.path.samestat(os.fstat(self._fd), self._file):
                self._read_new_lines()
                if path not in self._versions:
                    # The first newline ends any line that a killed writer left unfinished.
                    os.write(self._fd, f"\n{json.dumps([path, current])}\n".encode())
                    self._read_new_lines()
        return self._versions.get(path, current)

    def _read_new_lines(self) -> None:
        start = self._read_bytes
        whole, newline, _ = os.pread(self._fd, os.fstat(self._fd).st_size - start, start).rpartition(b"\n")
        for line in whole.split(b"\n"):
            if line:
                with contextlib.suppress(ValueError):
                    self._versions.setdefault(*json.loads(line))
        self._read_bytes = start + len(whole) + len(newline)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, sources: PinnedSources) -> None:
        super().__init__(name, path)
        self._sources = sources

    def get_code(self, fullname: str) -> CodeType | None:
        current = self.get_data(self.path)
        source = self._sources.source_to_run(self.path, current)
        if source == current:
            code = super().get_code(fullname)  # It uses the cached bytecode.
            if self.get_data(self.path) == source:
                return code
        lines = importlib.util.decode_source(source).splitlines(keepends=True)
        linecache.cache[self.path] = len(source), None, lines, self.path  # So that tracebacks quote what runs.
        return self.source_to_code(source, self.path)
