"""Keeping the peers on this machine. By default Flower sends telemetry, and Ray asks cloud metadata servers."""

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1

_NO_TELEMETRY = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Ray replaces 127.0.0.1 by an address that it detects.
    "GLOO_SOCKET_IFNAME": "lo",
}
_RAY_CONFIG = "ray_bootstrap_config.yaml"  # Without it Ray asks the metadata servers, even with its statistics off.


def offline_environment(home: Path) -> dict[str, str]:
    """The environment in which the peers contact nobody. It has `home` as its home folder."""
    (home / _RAY_CONFIG).write_text("{}\n")
    return _NO_TELEMETRY | {"HOME": str(home)}


def confine(home: Path) -> None:
    """Leaves this process and its children a network of loopback alone, permanently. Raises OSError if it cannot."""
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | (_CLONE_NEWUSER if user else 0)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if user:
        for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
            Path("/proc/self", name).write_text(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.environ.update(offline_environment(home) | ON_LOOPBACK)
    require_loopback()


def require_loopback() -> None:
    """Raises OSError unless `confine` has been applied."""
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise OSError(f"the network has {', '.join(others)} besides loopback")
    require_offline()


def require_offline() -> None:
    if not _NO_TELEMETRY.items() <= os.environ.items() or not (Path.home() / _RAY_CONFIG).exists():
        raise OSError("the peers' telemetry is not switched off")
