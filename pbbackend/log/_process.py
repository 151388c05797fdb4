"""Which hub this process logs to."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator

from pbbackend.errors import HubError, IpcError
from pbbackend.ipc import shm
from pbbackend.log import _control, _route, _succession
from pbbackend.log._connection import HubConnection, HubGone

_chosen: list[str] = []  # Hubs that were started or attached to here, oldest first. A forked child inherits them.
_exported: list[str] = []
_inherited: str | None = None
_on_change: list[Callable[[], None]] = []
_parents_hub: tuple[int, str] | None = None  # The last that was found, with the parent's pid.

replacements: dict[str, Callable[[], Iterator[str]]] = {}  # By hub: what finds or starts another, once that has ended.


def _named_hubs() -> list[str]:
    """Those that are known without a search, the first choice first."""
    return [*_chosen[::-1], *filter(None, [os.environ.get(_control.ENVIRONMENT_VARIABLE)])]


def _candidates() -> Iterator[str]:
    global _parents_hub
    for name in _named_hubs():
        yield name
        if (replace := replacements.get(name)) is not None:
            yield from replace()
        yield from _succession.successors(name)
    # A forkserver's children get the environment from when the server started, which may be before the hub did.
    process = sys.modules.get("multiprocessing.process")
    if process is not None and (parent := process.parent_process()) is not None:
        if _parents_hub is not None and _parents_hub[0] == parent.pid:
            yield _parents_hub[1]  # If it has closed, the search below would not show that there was one.
        with contextlib.suppress(OSError) if _named_hubs() else contextlib.nullcontext():
            for hub in _control.readable_hubs():
                if hub.manifest.exported and hub.manifest.pid == parent.pid:
                    _parents_hub = parent.pid, hub.name
                    yield hub.name


route = _route.Route(_candidates)
os.register_at_fork(after_in_child=lambda: _route.open_while_root(next(iter(_named_hubs()), None)))


def expects_hub() -> bool:
    """Whether this process has a hub to log to, reachable or not. It does not connect."""
    try:
        return any(map(_control.is_hub_name, _candidates()))
    except OSError:
        return False


def call_on_change(function: Callable[[], None]) -> None:
    """Calls the function after each change to the hubs that this process has chosen."""
    _on_change.append(function)


def _changed() -> None:
    for function in _on_change:
        function()


def is_exiting() -> bool:
    """Whether this is an exit handler. A hub that closes there leaves threads and other handlers that still log."""
    return threading.current_thread() is threading.main_thread() and not threading.main_thread().is_alive()


def attach(name: str, *, worker: str | None = None) -> None:
    """Sends this process's records to the hub of that name, which must belong to the same user.

    The name is one that was given to `LogHub`, or any hub's `name`. `worker` is what the records are labelled with.
    Raises HubError if the hub cannot be used.
    """
    if isinstance(name, str) and not name.startswith(shm.PREFIX):
        from pbbackend.log import _names  # Most writers start without it.

        name = _names.find(name)[0].name
    if worker is not None:
        _route.name_this_worker(worker)
    try:
        connection = _route.open_connection_patiently(name)
    except IpcError as error:
        raise (HubGone if isinstance(error, shm.NoSuchSegment) else HubError)(str(error)) from None
    choose(name, connection)


def choose(name: str, connection: HubConnection | None = None) -> None:
    """Makes the hub this process's first choice. With no connection, the next record looks for it."""
    _chosen[:] = [*(other for other in _chosen if other != name), name]
    route.redirect(connection)
    _changed()


def detach(name: str) -> None:
    """For the hub's owner, once the hub has closed."""
    if is_exiting():
        route.redirect()
    elif name in _chosen:
        was_current = _chosen[-1] == name
        _chosen.remove(name)
        if was_current:
            route.redirect()
    _changed()


def forget(name: str) -> None:
    """For another process's hub that has ended, and that a later choice has replaced."""
    for names in _chosen, _exported:
        if name in names[:-1]:
            names.remove(name)


def export(name: str) -> None:
    global _inherited
    if not _exported:
        _inherited = os.environ.get(_control.ENVIRONMENT_VARIABLE)
    _exported.append(name)
    os.environ[_control.ENVIRONMENT_VARIABLE] = name
    _changed()


def unexport(name: str) -> None:
    """For the hub's owner, just before the hub closes. Undoes any `export`, in whichever order hubs close."""
    if not is_exiting():
        _route.note_closed_here(name)
    if name not in _exported:
        return
    _exported.remove(name)
    if os.environ.get(_control.ENVIRONMENT_VARIABLE) == name:
        previous = _exported[-1] if _exported else _inherited
        if previous is None:
            del os.environ[_control.ENVIRONMENT_VARIABLE]
        else:
            os.environ[_control.ENVIRONMENT_VARIABLE] = previous
