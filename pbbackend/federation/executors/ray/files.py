"""Users' files on their way to the nodes: finding them by following imports, and putting copies in place."""

import ast
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import NamedTuple

from pbbackend.errors import ConfigError

MAX_BYTES = 256 << 20

_ON_EVERY_NODE = ("pbbackend", "torch", "numpy", "ray", "__main__")  # Also where they run from a source folder.


class Bundle(NamedTuple):
    contents: dict[str, bytes]  # By absolute path.
    import_path: list[str]
    working_folder: str


def collect(code: Iterable[str], listed: Iterable[str]) -> Bundle:
    """`code` holds paths of Python files and names of modules. Nothing is imported, and libraries are left out."""
    code = list(code)
    named = [Path(where) for where in code if where.endswith(".py") and not _is_installed(where)]
    finder = _Finder(sorted({path.parent for path in named}))
    for module in (where for where in code if not where.endswith(".py")):
        finder.add_module(module)
    for path in *named, *_walk(listed):
        finder.add_file(path)
    if (size := sum(path.stat().st_size for path in finder.files)) > MAX_BYTES:
        largest = max(finder.files, key=lambda path: path.stat().st_size)
        raise ConfigError(
            f"runtime.files and your code come to {size:,} bytes, but at most {MAX_BYTES:,} are copied to the nodes. "
            f"The largest is {largest}"
        )
    contents = {str(path): path.read_bytes() for path in sorted(finder.files)}
    order = {os.path.abspath(entry): place for place, entry in reversed(list(enumerate(sys.path)))}
    return Bundle(contents, sorted(finder.import_path, key=lambda entry: order.get(entry, len(order))), os.getcwd())


def install(bundle: Bundle, folder: Path) -> str:
    """Returns what goes before a path of the parent's to find it here: nothing, if the same files are in place."""
    if all(_holds(Path(path), content) for path, content in bundle.contents.items()):
        return ""
    for path, content in bundle.contents.items():
        copy = Path(f"{folder}{path}")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    Path(f"{folder}{bundle.working_folder}").mkdir(parents=True, exist_ok=True)
    return str(folder)


def _holds(path: Path, content: bytes) -> bool:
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


def _is_installed(path: str) -> bool:
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    libraries.append(str(Path(__file__).parents[2]))
    return "-packages/" in path or path.startswith(tuple(f"{folder}/" for folder in libraries))


class _Finder:
    def __init__(self, folders: Sequence[Path]) -> None:
        """`folders` hold the files that are loaded by their paths, which puts them at the end of `sys.path`."""
        self._folders = folders
        self.files: set[Path] = set()
        self.import_path: set[str] = set()

    def add_file(self, path: Path) -> None:
        if path in self.files:
            return
        self.files.add(path)
        for node in _statements(path):
            names = [alias.name for alias in node.names]
            if isinstance(node, ast.Import):
                for name in names:
                    self.add_module(name)
                continue
            for name in names:  # Each may be a module itself.
                dotted = f"{node.module}.{name}" if node.module else name
                if not node.level:
                    self.add_module(dotted)
                elif node.level <= len(path.parents):
                    self._descend([path.parents[node.level - 1]], dotted.split("."))

    def add_module(self, name: str) -> None:
        parts = name.split(".")
        if parts[0] in _ON_EVERY_NODE:
            return
        try:
            spec = importlib.util.find_spec(parts[0])
        except (ImportError, ValueError):
            spec = None
        if spec is None:
            self._descend(self._folders, parts)
            return
        places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
        folders = [Path(os.path.abspath(place)).parent for place in places if not _is_installed(place)]
        self.import_path.update(map(str, folders))
        is_namespace = spec.origin is None  # It may go on in any folder.
        self._descend([*folders, *(self._folders if is_namespace else ())], parts)

    def _descend(self, folders: Sequence[Path], parts: Sequence[str]) -> None:
        for part in parts:
            stems = [stem for folder in folders for stem in (folder / part / "__init__", folder / part)]
            for file in (Path(f"{stem}{suffix}") for stem in stems for suffix in all_suffixes()):
                if file.is_file():
                    self.add_file(file)
            folders = [folder / part for folder in folders if (folder / part).is_dir()]


def _statements(path: Path) -> list[ast.Import | ast.ImportFrom]:
    """Those inside functions too. A file that does not parse has none, and is told of when a stub imports it."""
    try:
        nodes = ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ()
    except (SyntaxError, ValueError):
        return []
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
