"""Optional libraries. A missing or broken one raises a ConfigError with the command that installs it."""

import importlib
import importlib.util
from typing import Any

from pbbackend.errors import ConfigError


def require(module: str, *, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise _missing(extra, str(error)) from None
    except Exception as error:  # As when a later install has changed the version of a library that it needs.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        remedy = f"{_install(extra)}, with all your extras in the brackets, so that their versions fit"
        raise ConfigError(f"the {extra} extra's {module} cannot be imported ({cause}): {remedy}") from error


def require_installed(package: str, *, extra: str) -> None:
    """Checks that the package is there, without importing it."""
    if importlib.util.find_spec(package) is None:
        raise _missing(extra, f"No module named {package!r}")


def _missing(extra: str, cause: str) -> ConfigError:
    return ConfigError(f"the {extra} extra is missing ({cause}): {_install(extra)}")


def _install(extra: str) -> str:
    # The command installs from a path: pbbackend is not on PyPI, where anyone could publish under its name.
    return f"in pbbackend's source folder, run pip install '.[{extra}]'"
