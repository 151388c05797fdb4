"""Multiprocess shared-memory logging and federated training.

PYTEST_DONT_REWRITE, or pytest would warn wherever this package is imported before it, since it brings a plugin.
"""

from typing import TYPE_CHECKING

from pbbackend._util.lazy_names import lazy_names
from pbbackend.errors import (
    ConfigError,
    DataError,
    Error,
    HubError,
    IpcError,
    PoolClosed,
    PoolFull,
    RunError,
    StubDied,
    StubError,
    StubTimeout,
)
from pbbackend.log import Handler, Logger, Record, Sink, attach, context, get_logger, install, uninstall

if TYPE_CHECKING:
    from pbbackend.log import ConsoleSink, FileSink, JsonSink, LoggingSink, LogHub
    from pbbackend.pool import StubPool, is_cancelled, parent
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "log": ["ConsoleSink", "FileSink", "JsonSink", "LoggingSink", "LogHub"],
            "pool": ["StubPool", "is_cancelled", "parent"],
        },
    )

__all__ = [
    "ConfigError",
    "ConsoleSink",
    "DataError",
    "Error",
    "FileSink",
    "Handler",
    "HubError",
    "IpcError",
    "JsonSink",
    "LogHub",
    "Logger",
    "LoggingSink",
    "PoolClosed",
    "PoolFull",
    "Record",
    "RunError",
    "Sink",
    "StubDied",
    "StubError",
    "StubPool",
    "StubTimeout",
    "attach",
    "context",
    "get_logger",
    "install",
    "is_cancelled",
    "parent",
    "uninstall",
]
