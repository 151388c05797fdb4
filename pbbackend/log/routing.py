"""How pools, runs and trackers choose the hub that their records go to."""

import logging
import time
import weakref

from pbbackend._util.deadline import Deadline
from pbbackend.log import _process
from pbbackend.log._hub import LogHub, current_hub, own_hub
from pbbackend.log._link import Link
from pbbackend.log._logger import make_logger
from pbbackend.log._outlets import Forward
from pbbackend.log._route import Route, name_this_worker, open_link
from pbbackend.log._sinks import ConsoleSink

__all__ = [
    "Forward",
    "LevelMirror",
    "Route",
    "current_hub",
    "has_hub",
    "join_hub",
    "make_logger",
    "process_route",
    "rename_worker",
    "route_to",
    "start_private_hub",
    "wait_until_written",
]

_POLL_S = 0.002

process_route = _process.route  # The one that `pb.get_logger` uses.
_named_routes: weakref.WeakValueDictionary[str, Route] = weakref.WeakValueDictionary()


def has_hub() -> bool:
    """Whether this process's records reach a hub."""
    return process_route.link() is not None


def join_hub(name: str, *, worker: str) -> None:
    """Attaches this process to the hub, and has the programs that it starts do the same."""
    _process.attach(name, worker=worker)
    _process.export(name)


def rename_worker(name: str) -> None:
    """Labels this process's later records with the name."""
    name_this_worker(name)
    process_route.redirect()


def route_to(hub: str) -> Route:
    """Callers that name the same hub share one ring. Raises HubError or IpcError if the hub is not open."""
    route = _named_routes.get(hub)
    if route is None or (link := route.link()) is None or link.control.native.is_closed():
        route = Route(lambda: [hub])
        route.redirect(open_link(hub))
        _named_routes[hub] = route
    return route


def start_private_hub() -> LogHub:
    """A hub for child processes. It passes their records on to where this process's own go, or else shows them."""
    link = process_route.link()
    if link is not None:
        hub = LogHub([Forward(process_route)], levels=link.control.levels(), export=False)
    else:
        sink = Forward(process_route) if logging.root.handlers else ConsoleSink()
        hub = LogHub([sink], level=min(logging.root.level, logging.INFO), export=False)
    return hub.start(attach=False)


def wait_until_written(route: Route, *, timeout_s: float | None) -> bool:
    """Blocks until the hub's files hold all that this process has sent by the route. False if time ran out."""
    link: Link | None = route.link()
    if link is None:
        return True
    if (hub := own_hub(link)) is not None:
        return not hub.flush(timeout_s=timeout_s).timed_out
    deadline, (_, published) = Deadline(timeout_s), link.positions()
    while link.positions()[0] < published:
        if deadline.passed or not link.control.has_owner():
            return link.positions()[0] >= published
        time.sleep(_POLL_S)
    return True


class LevelMirror:
    """Gives `logging`'s loggers the hub's levels, because `logging` filters a record before any handler sees it."""

    def __init__(self) -> None:
        self._packed_levels = b""
        self._levels: dict[str, int] = {}

    def update(self) -> None:
        link = process_route.link()
        if link is None or (packed := link.control.native.read_levels()) == self._packed_levels:
            return
        levels = link.control.levels()
        for name in levels.keys() | self._levels.keys():
            if levels.get(name) != self._levels.get(name):
                logging.getLogger(name).setLevel(levels.get(name, logging.NOTSET))
        self._packed_levels, self._levels = packed, levels
