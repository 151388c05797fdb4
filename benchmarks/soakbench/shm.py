"""Tells the soak's own shared memory from that of other programs."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

FOLDER = Path("/dev/shm")

_PRIVATE_VARIABLE = "SOAK_HAS_OWN_SHM"
_WITH_PRIVATE_SHM = [
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    f'mount -t tmpfs soak {FOLDER} && exec "$@"',
    "sh",
]


def is_private() -> bool:
    return _PRIVATE_VARIABLE in os.environ


def make_private() -> None:
    """Starts this program again with an empty /dev/shm of its own. Returns if it has one, or is refused one."""
    with contextlib.suppress(FileNotFoundError):
        if not is_private() and subprocess.run([*_WITH_PRIVATE_SHM, "true"], capture_output=True).returncode == 0:
            os.execvpe(
                _WITH_PRIVATE_SHM[0],
                [*_WITH_PRIVATE_SHM, sys.executable, *sys.orig_argv[1:]],
                os.environ | {_PRIVATE_VARIABLE: "1"},
            )


def _hubs_of(host: int) -> set[str]:
    return set(re.findall(rf"{FOLDER}/(pbbackend-\w+-\w+)", Path(f"/proc/{host}/maps").read_text()))


def remove_names(host: int) -> None:
    """Of the host's hubs and their rings, as systemd does at a logout."""
    assert is_private()
    hubs = _hubs_of(host)
    for path in FOLDER.iterdir():
        if path.name.partition(".")[0] in hubs:
            path.unlink(missing_ok=True)


class Segments:
    """In a /dev/shm that is shared, ours are those of the hubs that the host has mapped."""

    def __init__(self) -> None:
        self._hubs: set[str] = set()

    def note(self, host: int) -> None:
        self._hubs |= _hubs_of(host)

    def present(self) -> list[str]:
        return sorted(name for name in os.listdir(FOLDER) if is_private() or name.partition(".")[0] in self._hubs)

    def remove(self) -> None:
        for name in self.present():
            (FOLDER / name).unlink()
