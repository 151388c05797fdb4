"""How pools, runs and trackers choose the hub that their records go to."""

import contextlib
import logging
import re
import time
import weakref

from pbbackend._util.deadline import Deadline
from pbbackend.errors import HubError, IpcError
from pbbackend.ipc import shm
from pbbackend.log import _names, _process, _succession
from pbbackend.log._attached_hub import AttachedHub, PoolHub
from pbbackend.log._children import WITHOUT_HOOK
from pbbackend.log._connection import HubConnection, HubGone
from pbbackend.log._forward import Forward
from pbbackend.log._hub import LogHub, current_hub, own_hub
from pbbackend.log._line_text import text_line
from pbbackend.log._logger import make_logger
from pbbackend.log._redaction import URL_PASSWORDS
from pbbackend.log._remote_flush import POLL_S, flush_remotely
from pbbackend.log._results import Flushed
from pbbackend.log._route import Route, name_this_worker, open_connection
from pbbackend.log._sinks import ConsoleSink
from pbbackend.log._stdlib import install_in_stub, is_installed

__all__ = [
    "URL_PASSWORDS",
    "WITHOUT_HOOK",
    "Forward",
    "PoolHub",
    "Route",
    "current_hub",
    "flush_process_hub",
    "has_hub",
    "install_in_stub",
    "is_installed",
    "join_hub",
    "make_logger",
    "process_route",
    "rename_worker",
    "route_to",
    "start_private_hub",
    "text_line",
    "wait_until_written",
]

process_route = _process.route  # The one that `pb.get_logger` uses.
_named_routes: weakref.WeakValueDictionary[str, Route] = weakref.WeakValueDictionary()


def has_hub() -> bool:
    """Whether this process's records reach a hub."""
    return process_route.connection() is not None


def flush_process_hub(*, timeout_s: float | None) -> Flushed:
    """Flushes the hub that this process logs to, in whichever process it runs."""
    connection = process_route.connection()
    if (hub := own_hub(connection)) is not None:
        return hub.flush(timeout_s=timeout_s)
    return Flushed() if connection is None else flush_remotely(connection.control, Deadline(timeout_s))


def join_hub(name: str, *, worker: str) -> None:
    """Attaches this process to the hub, and has the programs that it starts do the same.

    A hub that has ended, or whose name is missing, is no error: records fall back until it can be reached.
    """
    try:
        _process.attach(name, worker=worker)
    except HubGone:
        _process.choose(name)
    _process.export(name)


def rename_worker(name: str) -> None:
    """Labels this process's later records with the name."""
    name_this_worker(name)
    process_route.redirect()


def route_to(hub: str) -> Route:
    """Callers that name the same hub share one ring. Raises HubError or IpcError if the hub is not open."""
    if not hub.startswith(shm.PREFIX):
        hub = _names.find(hub)[0].name
    route = _named_routes.get(hub)
    if route is None or (connection := route.connection()) is None or connection.control.native.is_closed():
        route = Route(lambda: _succession.with_successors(hub))
        route.redirect(open_connection(hub))
        _named_routes[hub] = route
    return route


def start_private_hub() -> PoolHub:
    """A hub for the programs that this process starts. The caller closes it.

    It is the hub that this process logs to, if they can join that. Otherwise it is a new one, which passes their
    records on to where this process's own go, or else shows them.
    """
    connection = process_route.connection()
    if connection is not None:
        with contextlib.suppress(HubError, IpcError):
            return AttachedHub(connection.control.name, route_to(connection.control.name))
        levels, redact = connection.control.levels.read(), connection.control.manifest.redact
        hub = LogHub(
            [Forward(process_route)], levels=levels, redact=[re.compile(*each) for each in redact], export=False
        )
    else:
        sink = Forward(process_route) if logging.root.handlers else ConsoleSink()
        hub = LogHub([sink], level=min(logging.root.level, logging.INFO), export=False)
    return hub.start(attach=False)


def wait_until_written(route: Route, *, timeout_s: float | None) -> bool:
    """Blocks until the hub's files hold all that this process has sent by the route. False if time ran out."""
    connection: HubConnection | None = route.connection()
    if connection is None:
        return True
    if (hub := own_hub(connection)) is not None:
        return not hub.flush(timeout_s=timeout_s).timed_out
    deadline, (_, published) = Deadline(timeout_s), connection.positions()
    while connection.positions()[0] < published:
        if deadline.passed or not connection.control.has_owner():
            return connection.positions()[0] >= published
        time.sleep(POLL_S)
    return True
