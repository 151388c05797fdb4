"""Libraries that only an extra installs."""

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
    """For one that this process must not load."""
    if importlib.util.find_spec(package) is None:
        raise _missing(extra, f"No module named {package!r}")


def _missing(extra: str, cause: str) -> ConfigError:
    # By path: pbbackend is not on PyPI, where its name could be anyone's.
    return ConfigError(
        f"the {extra} extra is missing ({cause}): in pbbackend's source folder, run pip install '.[{extra}]'"
    )
