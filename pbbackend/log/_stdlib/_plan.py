"""Working out what becomes of one logger's calls, at each level."""

import logging
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pbbackend._core import native
from pbbackend.log import _fallback, _levels, _process
from pbbackend.log._handler import Handler
from pbbackend.log._stdlib import _stock
from pbbackend.log._stdlib._handlers import ALWAYS, NEVER, Met, clamp, examine, is_captured
from pbbackend.log._stdlib._relay import Console, Relay, passes_records_on
from pbbackend.log._watch import Reader

_LEVEL_METHODS = "isEnabledFor", "getEffectiveLevel"
_RECORD_METHODS = "_log", "findCaller", "makeRecord", "handle", "filter", "callHandlers"
_ATTRIBUTES = "name", "level", "disabled", "parent", "propagate", "handlers", "filters"


class Line(NamedTuple):
    """A plain handler's line, which the caller writes for the levels from `lowest` up to just under `below`."""

    lowest: int
    below: int
    flags: int  # For the hub's record.
    wants: int
    format: native.LineFormat
    write: Callable[[str], None]


class Plan(NamedTuple):
    """In the order that _core/log/py_plan.c reads. It stands for as long as both watches hold."""

    shared_watch: native.Watch
    own_watch: native.Watch
    name: str
    knows_level: bool  # Otherwise only the logger can tell whether a level is enabled.
    enabled_from: int
    own_path_from: int  # From this level up, somebody needs a LogRecord.
    hub_from: int
    has_handlers: bool
    stands_in: bool  # The hub gets the records of the own path too, though no pb.Handler is there to send them.
    lines: tuple[Line, ...]
    relay: Relay | None  # What the own path does in place of calling the handlers and then the hub.


class _Path(NamedTuple):
    """A logger's way up through its parents."""

    effective_level: int | None  # None if a logger on the way is too unusual to be read.
    handlers: Sequence[logging.Handler]
    reaches_root: bool


def _follow(logger: logging.Logger | None, reader: Reader) -> _Path:
    handlers: list[logging.Handler] = []
    level, propagates, reaches_root, is_readable = logging.NOTSET, True, False, True
    while logger:
        if not hasattr(logger, "__dict__") or any(hasattr(type(logger), name) for name in _ATTRIBUTES):
            is_readable = False
        else:
            for name in "level", "parent", "propagate", "handlers":
                reader.attribute(logger, name)
        level = level or logger.level
        if propagates:
            is_readable &= type(logger.handlers) is list
            handlers += reader.members(logger.handlers) if type(logger.handlers) is list else logger.handlers
            reaches_root, propagates = logger is logging.root, logger.propagate
        logger = logger.parent
    return _Path(level if is_readable and isinstance(level, int) else None, handlers, reaches_root)


def _enabled_from(logger: logging.Logger, path: _Path, reader: Reader, state: _stock.State) -> int | None:
    reader.attribute(logger, "manager")
    if (
        path.effective_level is None
        or not native.type_version(logger)
        or reader.has_any(logger, _LEVEL_METHODS)
        or not _stock.has_stock_methods(type(logger), _LEVEL_METHODS)
        or logger.manager is not logging.Logger.manager
    ):
        return None
    return NEVER if reader.attribute(logger, "disabled") else clamp(max(path.effective_level, state.disabled_up_to + 1))


def _makes_stock_records(logger: logging.Logger, reader: Reader, state: _stock.State) -> bool:
    filters = reader.attribute(logger, "filters")
    return (
        type(filters) is list
        and not reader.members(filters)
        and not reader.has_any(logger, _RECORD_METHODS)
        and _stock.has_stock_methods(type(logger), _RECORD_METHODS)
        and type(reader.attribute(logger, "name")) is str
        and state.makes_stock_records
        and state.calls_stock_handlers
    )


def make_plan(logger: logging.Logger) -> Plan:
    state, reader = _stock.state(), Reader()
    path = _follow(logger, reader)
    enabled_from = _enabled_from(logger, path, reader, state)
    is_stock = _makes_stock_records(logger, reader, state) and enabled_from is not None
    name, connection = str(logger.name), _process.route.connection()
    handlers = path.handlers
    if not handlers and not state.calls_stock_handlers and logging.lastResort is not None:  # It cannot be left out.
        handlers = [logging.lastResort]
    met = [examine(handler, reader, state) for handler in handlers]
    heard = [each for each in met if not each.is_silent]
    to_hub = [each for each in heard if isinstance(each.handler, _fallback.WritesToHub)]
    others = [each for each in heard if not isinstance(each.handler, _fallback.WritesToHub)]

    outage = _process.route.outage
    levels = connection.control.levels.read() if connection is not None else outage and outage.levels
    captured = [stream for stream in (sys.stdout, sys.stderr, *(each.stream for each in others)) if is_captured(stream)]
    stands_in = levels is not None and path.reaches_root and not to_hub
    hub_from = NEVER if levels is None else _levels.threshold(levels, name, default=ALWAYS)
    if to_hub and levels is not None:  # A pb.Handler applies the hub's default level too.
        default = min(each.handler._default_level() for each in to_hub if isinstance(each.handler, Handler))
        hub_from = max(min(each.level for each in to_hub), _levels.threshold(levels, name, default=default))
    consoles = _consoles(others, connection.control.manifest.console_sinks, hub_from) if connection is not None else {}

    own_path_from = min([NEVER, *(each.level for each in heard if each.line is None and not each.is_plain_hub)])
    has_one_way_to_hub = connection is not None and len(to_hub) + stands_in == 1
    if reader.is_blind or not (is_stock and has_one_way_to_hub and (state.notes_origin or not connection.wants)):
        own_path_from = ALWAYS
    elif captured and not met and logging.lastResort is not None:  # The terminal shows what it would without the hub.
        own_path_from = logging.lastResort.level

    relay = None
    passes_on = any(passes_records_on(each.handler) for each in others)
    if connection is not None and (consoles or passes_on or (captured and (others or not met))):
        relay = Relay(
            hub=connection.control.name,
            hub_from=hub_from,
            stands_in=stands_in,
            to_hub=to_hub,
            met=met if state.calls_stock_handlers else None,
            consoles=consoles,
            captured=captured,
            passes_on=passes_on,
        )
    lines = tuple(line for each in others for line in _lines(each, consoles.get(id(each.handler))))
    knows_level = enabled_from is not None
    return Plan(
        state.watch,
        reader.watch(),
        name,
        knows_level,
        ALWAYS if enabled_from is None else enabled_from,
        own_path_from,
        hub_from,
        bool(heard) or not state.calls_stock_handlers,
        stands_in,
        lines,
        relay,
    )


def _consoles(handlers: Sequence[Met], console_sinks: Sequence[tuple[str, int]], hub_from: int) -> dict[int, Console]:
    """For each handler, by id, that writes to the same stream as a sink of the hub."""
    found = {}
    for each in handlers:
        sinks = [(number, level) for number, (identity, level) in enumerate(console_sinks) if identity == each.identity]
        if sinks and not is_captured(each.stream):
            shown_by_hub_from = max(hub_from, min(level for _, level in sinks))
            flags = sum(native.RECORD_SHOWN << number for number, _ in sinks)
            found[id(each.handler)] = Console(each.level, shown_by_hub_from if each.has_no_settings else NEVER, flags)
    return found


def _lines(met: Met, console: Console | None) -> list[Line]:
    _, below, flags = console or (0, NEVER, 0)
    if met.line is None or met.level >= below:
        return []
    return [Line(met.level, below, flags, met.line.wants, met.line.format, met.line.write)]
