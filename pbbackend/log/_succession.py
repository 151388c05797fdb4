"""Hubs that take another's place: a server's next master, or a hub that is started again under the same name."""

import os
import sys
from collections.abc import Iterator

from pbbackend.log import _control

_places: dict[str, tuple[str, set[str]]] = {}  # The name and the files of hubs that this process has logged to.
_imported_in = os.getpid()


def program() -> str:
    """The same for processes with the same command line. It is a digest, since that may hold a password."""
    import hashlib  # Too slow for every writer to import.

    return hashlib.blake2b(ascii(sys.argv).encode(), digest_size=16).hexdigest()


def holders(name: str, paths: set[str]) -> list[_control.Control]:
    """The live hubs that have this name or any of these files, the newest first."""
    if not name and not paths:
        return []
    return [hub for hub in _control.live_hubs() if (name and hub.manifest.name == name) or paths & hub.manifest.paths]


def predecessor(name: str, paths: set[str]) -> _control.Control | None:
    """The parent's hub with this name or file, if the parent has run its own command again, as gunicorn does."""
    process = sys.modules.get("multiprocessing.process")
    if _imported_in != os.getpid() or (process is not None and process.parent_process() is not None):
        return None
    parent = os.getppid(), program()
    return next((hub for hub in holders(name, paths) if (hub.manifest.pid, hub.manifest.program) == parent), None)


def remember(control: _control.Control) -> None:
    """Notes how to know the hub's successor. Files count only for a `dictConfig`, whose hub changes hands."""
    manifest = control.manifest
    if manifest.name or manifest.setup:
        _places[control.name] = manifest.name, manifest.paths if manifest.setup else set()


def successors(hub: str) -> list[str]:
    """The live hubs that have taken its place."""
    return [other.name for other in holders(*_places[hub]) if other.name != hub] if hub in _places else []


def with_successors(hub: str) -> Iterator[str]:
    """They are searched for only if the caller goes past the hub itself."""
    yield hub
    yield from successors(hub)
