"""A node's temporary folder. One that a killed actor left is removed by the next, with that actor's shared memory."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pbbackend.log.recovery import is_hub_name, remove_segments

_PREFIX = "pbbackend-node-"


@contextlib.contextmanager
def scratch_folder(hub: str) -> Iterator[Path]:
    for found in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _locked(found):
            if is_hub_name(its_hub := found.name.removeprefix(_PREFIX)):
                remove_segments(its_hub)
                shutil.rmtree(found)
    temporary = Path(tempfile.mkdtemp()).resolve()
    with _locked(temporary):  # Locked before it is renamed, or another actor could remove it as abandoned.
        folder = temporary.rename(temporary.with_name(_PREFIX + hub))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(fd).st_uid != os.geteuid():
            raise PermissionError(f"{folder} is another user's")
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(fd)


def take_files(folder: Path) -> dict[str, bytes]:
    """Empties the folder, and returns what it held by relative path."""
    if not os.listdir(folder):
        return {}
    taken = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    shutil.rmtree(folder)
    folder.mkdir()
    return taken
