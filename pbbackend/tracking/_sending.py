"""Putting points into a ring, labelled with the round, client and task that the caller is working on."""

import struct
from collections.abc import Iterable, Mapping
from contextvars import ContextVar

from pbbackend.errors import BadType, HubError, IpcError
from pbbackend.log import points, routing
from pbbackend.log.fields import pack_fields
from pbbackend.log.routing import Route, process_route
from pbbackend.tracking import _checks
from pbbackend.tracking._items import Item
from pbbackend.tracking._lines import SUFFIXES

_MAX_CACHED_TAGS = 1024
_VALUE_AND_STEP = struct.Struct(">d6sq").pack
_STEP_KEY = b"\xa4step\xd3"


def scalar_fields(labels: Mapping[str, object], tag: str, value: object, step: int | None) -> dict[str, object]:
    """The value and the step come last, where `send_scalar` writes them."""
    return {**labels, "tag": tag, "type": "scalar", "value": value, "step": step}


class Scope:
    """The route and the labels of the points that the current context writes."""

    def __init__(self, route: Route, labels: Mapping[str, object]) -> None:
        self.route = route
        self.labels = labels
        self.scalar_prefixes: dict[str, bytes] = {}
        self._by_log_dir: dict[str, Scope] = {}

    def with_log_dir(self, log_dir: str) -> "Scope":
        if (scope := self._by_log_dir.get(log_dir)) is None:
            if len(self._by_log_dir) >= _MAX_CACHED_TAGS:
                self._by_log_dir.clear()
            scope = self._by_log_dir[log_dir] = Scope(self.route, {**self.labels, "log_dir": log_dir})
        return scope

    def scalar_prefix(self, tag: str) -> bytes:
        """The msgpack of a scalar with this tag, up to the eight bytes of its value."""
        if len(self.scalar_prefixes) >= _MAX_CACHED_TAGS:
            self.scalar_prefixes.clear()
        packed = pack_fields(scalar_fields(self.labels, tag, 0.0, -1 << 63))
        prefix = self.scalar_prefixes[tag] = packed[: -len(_VALUE_AND_STEP(0, _STEP_KEY, 0))]
        return prefix


current_scope = ContextVar("pbbackend.tracking.scope", default=Scope(process_route, {}))  # noqa: B039


def route_to(hub: str) -> Route:
    if not isinstance(hub, str):
        raise BadType(f"metrics_sender_id must be a hub's name, not {type(hub).__name__}")
    try:
        return routing.route_to(hub)
    except (HubError, IpcError) as error:
        raise HubError(f"the metrics sender {hub!r} cannot be used: {error}") from None


def send_scalar(route: Route | None, tag: str, value: object, step: object, log_dir: str | None = None) -> None:
    """The same point as `send` makes, for a fraction of the work: this is the call that is made on every batch."""
    scope = current_scope.get() if log_dir is None else current_scope.get().with_log_dir(log_dir)
    prefix = (type(tag) is str and scope.scalar_prefixes.get(tag)) or scope.scalar_prefix(_checks.tag(tag))
    if type(value) is not float:
        value = _checks.number(tag, value)
    if type(step) is not int or not 0 <= step <= _checks.MAX_STEP:
        step = _checks.step(tag, step)
    end = struct.pack(">d6s", value, b"\xa4step\xc0") if step is None else _VALUE_AND_STEP(value, _STEP_KEY, step)
    points.send(route or scope.route, prefix + end)


def send(
    route: Route | None,
    items: Iterable[Item],
    step: int | None,
    walltime: float | None = None,
    log_dir: str | None = None,
) -> None:
    scope = current_scope.get() if log_dir is None else current_scope.get().with_log_dir(log_dir)
    for tag, kind, value in items:
        file = points.attachment(SUFFIXES[kind], value) if kind in SUFFIXES else b""
        if kind == "scalar":
            fields = scalar_fields(scope.labels, tag, value, step)
        else:
            fields = {**scope.labels, "tag": tag, "type": kind, **({} if file else {"data": value}), "step": step}
        if walltime is not None:
            fields["walltime"] = walltime
        points.send(route or scope.route, pack_fields(fields), file)
