"""Telling the soak's own shared memory from that of other programs."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

FOLDER = Path("/dev/shm")

_MARK = "SOAK_HAS_OWN_SHM"
_WITH_OWN = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'mount -t tmpfs soak {FOLDER} && exec "$@"', "sh"]


def is_private() -> bool:
    return _MARK in os.environ


def make_private() -> None:
    """Starts this program again with an empty /dev/shm of its own. Returns if it has one, or may not have one."""
    with contextlib.suppress(FileNotFoundError):
        if not is_private() and subprocess.run([*_WITH_OWN, "true"], capture_output=True).returncode == 0:
            os.execvpe(_WITH_OWN[0], [*_WITH_OWN, sys.executable, *sys.orig_argv[1:]], os.environ | {_MARK: "1"})


class Segments:
    """In a /dev/shm that is shared, ours are those of the hubs that the host has mapped."""

    def __init__(self) -> None:
        self._hubs: set[str] = set()

    def note(self, host: int) -> None:
        self._hubs.update(re.findall(rf"{FOLDER}/(pbbackend-\w+-\w+)", Path(f"/proc/{host}/maps").read_text()))

    def among(self, names: Iterable[str]) -> list[str]:
        return sorted(name for name in names if is_private() or name.partition(".")[0] in self._hubs)

    def present(self) -> list[str]:
        return self.among(os.listdir(FOLDER))

    def remove(self) -> None:
        for name in self.present():
            (FOLDER / name).unlink()
