"""Optional libraries. A missing one raises a ConfigError with the command that installs it."""

import importlib
import importlib.util
from typing import Any

from pbbackend.errors import ConfigError


def require(module: str, *, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise _missing(extra, str(error)) from None


def require_installed(package: str, *, extra: str) -> None:
    """Checks that the package is there, without importing it."""
    if importlib.util.find_spec(package) is None:
        raise _missing(extra, f"No module named {package!r}")


def _missing(extra: str, cause: str) -> ConfigError:
    # The command installs from a path: pbbackend is not on PyPI, where anyone could publish under its name.
    return ConfigError(
        f"the {extra} extra is missing ({cause}): in pbbackend's source folder, run pip install '.[{extra}]'"
    )
