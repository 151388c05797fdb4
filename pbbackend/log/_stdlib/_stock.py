"""Whether `logging` is still as Python ships it. Only then can a call do without a LogRecord."""

import logging
import os
import time
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import NamedTuple

from pbbackend._core import native
from pbbackend.log._watch import Reader

REPLACED_FUNCTIONS = "debug", "info", "warning", "error", "critical", "log"
REPLACED_METHODS = *REPLACED_FUNCTIONS, "isEnabledFor", "callHandlers"

replacements: dict[object, object] = {}  # Each of ours, and what it replaced.
previous_call_handlers: Callable[[logging.Logger, logging.LogRecord], None] = logging.Logger.callHandlers

_kept: "State | None" = None
_level_names: object = None


def is_original(function: object, name: str) -> bool:
    return isinstance(function, FunctionType) and function.__globals__ is vars(logging) and function.__name__ == name


def is_ours(function: object) -> bool:
    return isinstance(function, MethodDescriptorType | BuiltinFunctionType) and function in replacements


def has_stock_methods(kind: type, names: Iterable[str]) -> bool:
    """Whether each is `logging`'s own, or our replacement for it."""
    if any("__getattribute__" in vars(base) for base in kind.__mro__[:-1]):
        return False
    found = ((name, getattr(kind, name, None)) for name in names)
    return all(is_original(method, name) or is_ours(method) for name, method in found)


class State(NamedTuple):
    watch: native.Watch
    disabled_up_to: int
    makes_stock_records: bool
    notes_origin: bool  # Records have their thread, process and task.
    calls_stock_handlers: bool  # Nobody has wrapped callHandlers from the inside.
    default_formatter: object
    zone: object  # Changes with the local time zone.


def state() -> State:
    """What all loggers have in common."""
    global _kept
    if (kept := _kept) is None or not kept.watch.holds():
        kept = _kept = _read_state()
    return kept


def _read_state() -> State:
    global _level_names
    reader, manager = Reader(), logging.Logger.manager
    module = reader.all_items(vars(logging))
    reader.all_items(vars(manager))
    level_names = reader.all_items(module["_levelToName"])
    if level_names != _level_names:
        _level_names = level_names
        native.forget_sites()
    reader.class_of(logging.LogRecord.__new__(logging.LogRecord))
    makes_stock_records = (
        logging.getLogRecordFactory() is logging.LogRecord
        and has_stock_methods(logging.LogRecord, ["__init__", "getMessage"])
        and is_original(module["getLevelName"], "getLevelName")
        and getattr(module["currentframe"], "__globals__", None) is vars(logging)
        and module["_srcfile"] == os.path.normcase(logging.getLevelName.__code__.co_filename)
        and module["time"] is time
        and not reader.is_blind
        and all(type(reader.attribute(time, name)) is BuiltinFunctionType for name in ("time", "time_ns", "strftime"))
    )
    switches = "logThreads", "logProcesses", "logMultiprocessing", "logAsyncioTasks"
    notes_origin = all(module.get(name, True) for name in switches)
    zone = reader.attribute(time, "tzname"), os.environ.get("TZ")
    calls_stock_handlers = is_original(reader.item(globals(), "previous_call_handlers"), "callHandlers")
    formatter = module["_defaultFormatter"]
    return State(
        reader.watch(), manager.disable, makes_stock_records, notes_origin, calls_stock_handlers, formatter, zone
    )
