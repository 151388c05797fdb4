"""Finding users' classes and functions by "file.py:Name" or "package.module:Name"."""

import importlib
import importlib.util
import site
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Callable
from functools import reduce
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from pbbackend.errors import ConfigError

PACKAGE_FOLDER = str(Path(__file__).parents[1])

# Every stub has these, on whichever machine, even where they are run from a source folder.
ALWAYS_INSTALLED = ("pbbackend", "cloudpickle", "torch", "numpy", "ray")

root = ""  # On a Ray node with copies of users' files: the prefix that turns a file's own path into that of its copy.
adapt_spec: Callable[[ModuleSpec], None] | None = None  # In a stub: does for a file what its import finder would.


def is_installed(path: str) -> bool:
    """Whether that file is a library's, and not one of the user's own."""
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), PACKAGE_FOLDER]
    return "-packages/" in path or path.startswith(tuple(f"{folder}/" for folder in libraries))


def resolve(target: str) -> str:
    """Checks the form, and makes a file's path absolute. Imports nothing."""
    where, _, name = target.rpartition(":") if isinstance(target, str) else ("", "", "")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f'{target!r} must be of the form "file.py:Name" or "package.module:Name"')
    if not where.endswith(".py"):
        return target
    path = Path(where).expanduser().absolute()
    if not path.is_file():
        raise ConfigError(f"{target!r}: there is no file {path}")
    return f"{path}:{name}"


def load(target: str) -> Any:
    """Imports the module, once in each process, and returns what the name refers to.

    A file can import the modules beside it.
    """
    where, _, name = target.rpartition(":")
    module = _import_file(Path(root + where)) if where.endswith(".py") else importlib.import_module(where)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ConfigError(f"{where} does not define {name}") from None


def import_module(name: str, file: str) -> ModuleType:
    """Imports the module that the parent knows by this name and file: by its name if that finds the same file."""
    try:
        spec = importlib.util.find_spec(name) if name != "__main__" else None
    except (ImportError, ValueError):
        spec = None
    here = root + file
    # A library need not be in the same place on another machine.
    by_name = (spec is not None and spec.origin == here) or not Path(here).is_file()
    return importlib.import_module(name) if by_name else _import_file(Path(here))


def _import_file(path: Path) -> ModuleType:
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Last, so that a file named like a library does not hide it.
    name = path.stem
    if not name.isidentifier() or _origin(name) != path.resolve():
        name = f"{name.replace('.', '_')}_{zlib.crc32(bytes(path)):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        if adapt_spec is not None:
            adapt_spec(spec)
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _origin(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:
        return None
    return Path(spec.origin).resolve() if spec is not None and spec.origin else None


def where_raised(error: BaseException, *, ours: tuple[str, ...] = ()) -> tuple[str, int]:
    """The file and line of the innermost frame in the user's code: not in ours, Python's or an installed library's."""
    if isinstance(error, SyntaxError) and error.filename:
        return error.filename, error.lineno or 0
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    outside = [frame for frame in frames if not frame[0].startswith((f"{PACKAGE_FOLDER}/", "<frozen", *ours))]
    python = f"{Path(traceback.__file__).parent}/"
    users = [frame for frame in outside if not frame[0].startswith(python) and "-packages/" not in frame[0]]
    return (users[-1:] or outside[:1] or frames[-1:] or [("", 0)])[0]
