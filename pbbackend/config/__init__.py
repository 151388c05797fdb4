"""The settings of a run, and reading them from a file."""

from pbbackend.config._config import Config
from pbbackend.config._errors import ConfigWarning

__all__ = ["Config", "ConfigWarning"]
