"""The environment by which a child Python runs the start-up hook in _hook/, though it never imports pbbackend."""

import os
import sys
from collections.abc import Mapping

import msgpack
import posix_ipc

INSTALL_VARIABLE = "PBBACKEND_INSTALL"
WITHOUT_HOOK = "-Xpbbackend_helper"  # An option for the Pythons that we start, which see to their own output.
_PYTHON_VARIABLE = "PBBACKEND_PYTHON"  # For a Python that has no pbbackend: which version ours is for, and its needs.
_HOOK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_hook")

_before: dict[str, str | None] = {}  # The values that `export_install` replaced.


def _other_folders(path: str) -> list[str]:
    return [folder for folder in path.split(os.pathsep) if folder != _HOOK_FOLDER] if path else []


def install_variables(level: str, environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to that environment, so that each Python in it installs at this level, or at the "hub"'s."""
    folders = [os.path.dirname(module.__file__.removesuffix("/__init__.py")) for module in (msgpack, posix_ipc)]
    return {
        INSTALL_VARIABLE: level,
        _PYTHON_VARIABLE: os.pathsep.join([f"{sys.implementation.cache_tag}{sys.abiflags}", *dict.fromkeys(folders)]),
        "PYTHONPATH": os.pathsep.join([_HOOK_FOLDER, *_other_folders(environment.get("PYTHONPATH", ""))]),
    }


def export_install(level: str) -> None:
    """Has the Pythons that this process starts from now on call `install`. It may be called again."""
    for name, value in install_variables(level, os.environ).items():
        _before.setdefault(name, os.environ.get(name))
        os.environ[name] = value


def unexport_install() -> None:
    """Undoes `export_install`. Folders that the program has added to PYTHONPATH meanwhile stay."""
    while _before:
        name, value = _before.popitem()
        if name == "PYTHONPATH" and (others := _other_folders(os.environ.get(name, ""))) != _other_folders(value or ""):
            value = os.pathsep.join(others) or None
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
