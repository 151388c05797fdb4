"""One log for many processes. Importing it loads what a writer needs, and the hub's side when that is named."""

from typing import TYPE_CHECKING

from pbbackend._util.lazy_names import lazy_names
from pbbackend.log import _uncaught
from pbbackend.log._handler import Handler
from pbbackend.log._levels import parse as parse_level
from pbbackend.log._logger import Logger, get_logger
from pbbackend.log._process import attach
from pbbackend.log._record import Record, Sink
from pbbackend.log._stdlib import install, install_inherited, uninstall
from pbbackend.log.fields import context

if TYPE_CHECKING:
    from pbbackend.log._hub import LogHub
    from pbbackend.log._logging_sink import LoggingSink
    from pbbackend.log._results import Flushed, Stats
    from pbbackend.log._sinks import ConsoleSink, FileSink, JsonSink
    from pbbackend.log._styles import Style
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "_hub": ["LogHub"],
            "_logging_sink": ["LoggingSink"],
            "_results": ["Flushed", "Stats"],
            "_sinks": ["ConsoleSink", "FileSink", "JsonSink"],
            "_styles": ["Style"],
            "routing": [],
        },
    )

__all__ = [
    "ConsoleSink",
    "FileSink",
    "Flushed",
    "Handler",
    "JsonSink",
    "LogHub",
    "Logger",
    "LoggingSink",
    "Record",
    "Sink",
    "Stats",
    "Style",
    "attach",
    "context",
    "get_logger",
    "install",
    "parse_level",
    "uninstall",
]

_uncaught.watch()
install_inherited()
