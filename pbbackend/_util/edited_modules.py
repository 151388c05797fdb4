"""Finds users' modules that a stub would not import as this process did, because a file has been edited since."""

import ast
import contextlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pbbackend._util import user_code

_START_UP_S = 0.02  # The kernel rounds a process's start down, and Python imports no user's file sooner than this.
_STANDARD_LIBRARY = f"{Path(ast.__file__).parent}/"


def _started_at() -> float:
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _file_of(module: object) -> str | None:
    """None for a library, or a module with no Python file."""
    file = getattr(module, "__dict__", {}).get("__file__") or ""
    is_library = "-packages/" in file or file.startswith((_STANDARD_LIBRARY, f"{user_code.PACKAGE_FOLDER}/"))
    return file if file.endswith(".py") and not is_library else None


def written_since_start(module: ModuleType) -> list[ModuleType]:
    """Those among a module and all that it imports whose files are newer than this process, or gone.

    Python keeps no record of what it read, so a file that was written before its import is among them too.
    """
    if _file_of(module) is None:
        return []
    found, seen, unread, started_at = [], {id(module)}, [module], _started_at() + _START_UP_S
    while unread:
        path = Path(_file_of(each := unread.pop()) or "")
        if not path.exists() or path.stat().st_ctime > started_at:
            found.append(each)
        for imported in map(sys.modules.get, _imported_names(each, path)):
            if imported is not None and id(imported) not in seen and _file_of(imported):
                seen.add(id(imported))
                unread.append(imported)
    return found


def _imported_names(module: ModuleType, path: Path) -> Iterator[str]:
    with contextlib.suppress(OSError, SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield (base := importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__))
                yield from (f"{base}.{alias.name}" for alias in node.names)


def has_other_code(module: ModuleType) -> bool:
    """Whether one of its functions or methods is no longer in its file. A changed constant does not show."""
    file = _file_of(module) or ""
    try:
        in_file = set(map(_essence, _nested(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True))))
    except (OSError, SyntaxError, ValueError):
        return True
    values = list(vars(module).values())
    values += [member for value in values if isinstance(value, type) for member in vars(value).values()]
    codes = [value.__code__ for value in values if isinstance(value, FunctionType)]
    return any(code.co_filename == file and _essence(code) not in in_file for code in codes)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _essence(code: CodeType) -> tuple[Any, ...]:
    """All but its place in the file."""
    constants = (_essence(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.co_qualname, code.co_code, code.co_names, *constants
