"""Finds a pbbackend that this Python can run."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
DEPENDENCIES = "msgpack", "posix_ipc"


def choose() -> Callable[[], object] | None:
    """A function that imports it, or None if there is none. This Python's own is never shadowed."""
    version, *dependency_folders = os.environ.get("PBBACKEND_PYTHON", "").split(os.pathsep)
    folder = _folder_of("pbbackend")
    if folder is not None and not os.path.samefile(folder, FOLDER):
        return _import if os.path.isdir(os.path.join(folder, "log", "startup")) else None
    if version != f"{sys.implementation.cache_tag}{sys.abiflags}":
        return None
    if folder is not None and all(map(_folder_of, DEPENDENCIES)):
        return _import

    def borrow() -> None:
        from ._lender import Lender

        Lender(dependency_folders).lend()

    return borrow


def _import() -> object:
    return __import__("pbbackend")


def _folder_of(name: str) -> str | None:
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, None)) and spec.origin is not None:
            return os.path.dirname(spec.origin)
    return None
