"""pb.install(): `logging`'s own loggers on the native path.

The hub then acts as one more handler of the root logger. It is in no list of handlers, so basicConfig and dictConfig
neither count it nor remove it. Where nobody could tell, a call makes no LogRecord: see _core/log/py_stdlib.c.
"""

from pbbackend.log._stdlib._install import (
    install,
    install_in_stub,
    install_inherited,
    is_installed,
    uninstall,
)

__all__ = [
    "install",
    "install_in_stub",
    "install_inherited",
    "is_installed",
    "uninstall",
]
