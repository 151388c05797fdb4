"""Users' files on their way to the nodes: finding them by following imports, and putting copies in place."""

import contextlib
import importlib.util
import modulefinder
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any, NamedTuple

from pbbackend._util import user_code
from pbbackend.errors import ConfigError

MAX_BYTES = 256 << 20

_SUFFIXES = all_suffixes()


class Bundle(NamedTuple):
    contents: dict[str, bytes]  # By absolute path.
    import_path: list[str]
    working_folder: str


def collect(code: Iterable[str], listed: Iterable[str]) -> Bundle:
    """`code` holds paths of Python files and names of modules. Nothing is imported, and libraries are left out."""
    code = list(code)
    named = [Path(where) for where in code if where.endswith(".py") and not user_code.is_installed(where)]
    finder = _ImportFinder(sorted({str(path.parent) for path in named}))
    listed_files = list(_walk(listed))
    finder.follow([where for where in code if not where.endswith(".py")], [*named, *listed_files])
    if (size := sum(path.stat().st_size for path in finder.files)) > MAX_BYTES:
        largest = max(finder.files, key=lambda path: path.stat().st_size)
        raise ConfigError(
            f"runtime.files and your code come to {size:,} bytes, but at most {MAX_BYTES:,} are copied to the nodes. "
            f"The largest is {largest}"
        )
    contents = {str(path): path.read_bytes() for path in sorted(finder.files)}
    order = {os.path.abspath(entry): place for place, entry in reversed(list(enumerate(sys.path)))}
    # Also the folders of listed modules, which no import statement may have led to.
    import_path = finder.import_path | {str(path.parent) for path in listed_files if path.suffix == ".py"} & set(order)
    return Bundle(contents, sorted(import_path, key=lambda entry: order.get(entry, len(order))), os.getcwd())


def install(bundle: Bundle, folder: Path) -> str:
    """Copies the files into the folder, unless this machine has the same files at the same paths.

    Returns the prefix that turns a path of the parent's into the path to use here.
    """
    if all(_has_content(Path(path), content) for path, content in bundle.contents.items()):
        return ""
    for path, content in bundle.contents.items():
        copy = Path(f"{folder}{path}")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    Path(f"{folder}{bundle.working_folder}").mkdir(parents=True, exist_ok=True)
    return str(folder)


def _has_content(path: Path, content: bytes) -> bool:
    try:
        return path.stat().st_size == len(content) and path.read_bytes() == content
    except OSError:
        return False


def _walk(listed: Iterable[str]) -> Iterator[Path]:
    for path in map(Path, listed):
        if path.is_dir():
            yield from (each for each in path.rglob("*") if each.is_file() and "__pycache__" not in each.parts)
        else:
            yield path


class _ImportFinder(modulefinder.ModuleFinder):
    """modulefinder reads the import statements, also those inside functions. This class says where modules are.

    Its own search would enter libraries, and fails on namespace packages and on files that do not compile.
    """

    def __init__(self, script_folders: Sequence[str]) -> None:
        """`script_folders` hold the files that are loaded by their paths, which puts them at the end of `sys.path`."""
        super().__init__()
        self.files: set[Path] = set()
        self.import_path: set[str] = set()
        self._script_folders = script_folders
        self._unread: list[Path] = []  # A queue, since a long chain of imports would pass the recursion limit.

    def follow(self, modules: Iterable[str], files: Iterable[Path]) -> None:
        for module in modules:
            self.import_hook(module)
        self._unread += files
        while self._unread:
            if (path := self._unread.pop()) not in self.files:
                self.files.add(path)
                if path.suffix == ".py":
                    with contextlib.suppress(SyntaxError, ValueError):  # The stub that imports it reports that.
                        code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
                        self.scan_code(code, modulefinder.Module(path.stem, str(path)))

    def determine_parent(self, caller: Any, level: int = -1) -> Any:
        """The package of a relative import is found by its folder, since a file that is given by path has no other."""
        if level < 1:
            return None
        folder = os.path.normpath(Path(caller.__file__, *[".."] * level))
        package: Any = self.add_module(os.fsencode(folder).hex())  # Any name without dots will do.
        package.__path__ = [folder]
        return package

    def import_module(self, partname: str, fqname: str, parent: Any) -> Any:
        """A library or a missing module is empty. After a failure, modulefinder would skip the name everywhere."""
        if fqname not in self.modules:
            folders = self._folders_with(partname) if parent is None else parent.__path__
            stems = [Path(folder, partname) for folder in folders]
            files = (
                Path(f"{stem}{end}{suffix}") for stem in stems for end in ("/__init__", "") for suffix in _SUFFIXES
            )
            self._unread += filter(Path.is_file, files)
            module: Any = self.add_module(fqname)
            module.__path__ = [stem for stem in stems if stem.is_dir()]
        return self.modules[fqname]

    def _folders_with(self, name: str) -> Sequence[str]:
        """Where a top-level module is, unless it is a library."""
        if name in (*user_code.ALWAYS_INSTALLED, "__main__"):
            return []
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            spec = None
        if spec is None:
            return self._script_folders
        places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
        folders = [os.path.dirname(os.path.abspath(place)) for place in places if not user_code.is_installed(place)]
        self.import_path.update(folders)
        is_namespace = spec.origin is None  # Such a package may have parts in any folder.
        return [*folders, *(self._script_folders if is_namespace else ())]
