"""pb_utils.Logger."""

import enum
import logging
from collections.abc import Mapping
from typing import Any

import pbbackend as pb
from pbbackend.serving.triton._tensor import as_text

_SWITCHES = {logging.INFO: "log_info", logging.WARNING: "log_warning", logging.ERROR: "log_error"}

_log = pb.get_logger("pbbackend.model")
_settings: dict[str, Any] = {}


def bind_model_name(name: str) -> None:
    global _log
    _log = _log.bind(model=name)


def apply_settings(settings: Mapping[str, Any]) -> None:
    if settings != _settings:
        _settings.update(settings)
        _log.setLevel(logging.DEBUG if settings["log_verbose_level"] else logging.NOTSET)


def _write(level: int, message: object) -> None:
    if level not in _SWITCHES or _settings.get(_SWITCHES[level], True):
        if isinstance(message, bytes):
            message = as_text(message, "backslashreplace")
        _log.log(level, "%s", message, stacklevel=3)


class Logger:
    """Records carry the file and line of the call."""

    class LogLevel(enum.IntEnum):
        INFO = logging.INFO
        WARNING = logging.WARNING
        ERROR = logging.ERROR
        VERBOSE = logging.DEBUG

    INFO, WARNING, ERROR, VERBOSE = LogLevel

    @staticmethod
    def log(message: str, level: LogLevel = LogLevel.INFO) -> None:
        _write(int(level), message)

    @staticmethod
    def log_info(message: str) -> None:
        _write(logging.INFO, message)

    @staticmethod
    def log_warn(message: str) -> None:
        _write(logging.WARNING, message)

    @staticmethod
    def log_error(message: str) -> None:
        _write(logging.ERROR, message)

    @staticmethod
    def log_verbose(message: str) -> None:
        _write(logging.DEBUG, message)
