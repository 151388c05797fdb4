"""Which hub this process logs to."""

import contextlib
import os
import sys
from collections.abc import Iterator

from pbbackend.errors import HubError, IpcError
from pbbackend.log import _control, _route

_chosen: list[str] = []  # Hubs that were started or attached to here, oldest first. A forked child inherits them.
_exported: list[str] = []
_inherited: str | None = None


def _candidates() -> Iterator[str]:
    yield from _chosen[::-1]
    if name := os.environ.get(_control.ENVIRONMENT_VARIABLE):
        yield name
    # A forkserver's children get the environment from when the server started, which may be before the hub did.
    process = sys.modules.get("multiprocessing.process")
    if process is not None and (parent := process.parent_process()) is not None:
        with contextlib.suppress(OSError):  # No /dev/shm, or no descriptor left: a log call does not raise for that.
            for hub in _control.readable_hubs():
                if hub.manifest.exported and hub.manifest.pid == parent.pid:
                    yield hub.name


route = _route.Route(_candidates)


def attach(name: str, *, worker: str | None = None) -> None:
    """Sends this process's records to the hub of that name, which must belong to the same user.

    `worker` is what the records are labelled with. Raises HubError if the hub cannot be used.
    """
    if worker is not None:
        _route.name_this_worker(worker)
    try:
        connection = _route.open_connection(name)
    except IpcError as error:
        raise HubError(str(error)) from None
    _chosen[:] = [*(other for other in _chosen if other != name), name]
    route.redirect(connection)


def detach(name: str) -> None:
    if name in _chosen:
        was_current = _chosen[-1] == name
        _chosen.remove(name)
        if was_current:
            route.redirect()


def export(name: str) -> None:
    global _inherited
    if not _exported:
        _inherited = os.environ.get(_control.ENVIRONMENT_VARIABLE)
    _exported.append(name)
    os.environ[_control.ENVIRONMENT_VARIABLE] = name


def unexport(name: str) -> None:
    """Undoes `export`, in whichever order hubs close."""
    if name not in _exported:
        return
    _exported.remove(name)
    if os.environ.get(_control.ENVIRONMENT_VARIABLE) == name:
        previous = _exported[-1] if _exported else _inherited
        if previous is None:
            del os.environ[_control.ENVIRONMENT_VARIABLE]
        else:
            os.environ[_control.ENVIRONMENT_VARIABLE] = previous
