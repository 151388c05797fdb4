"""A record's origin: its thread, process, task and trace, packed as _core/log/origin.h says."""

import logging
import struct
import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

from pbbackend._core import native
from pbbackend._util.text import to_utf8
from pbbackend.log._control import WANTS_TASK, WANTS_TRACE
from pbbackend.log._watch import ABSENT, Reader

_HEAD = struct.Struct("<Qq")
_NO_SPAN = bytes(32)
_MAX_NAME_CHARACTERS = 256

_probe = logging.LogRecord("", 0, "", 0, "", (), None)
_STARTED_NS = round((_probe.created - _probe.relativeCreated / 1000) * 1e9)


def _name(name: object) -> bytes:
    encoded = to_utf8(str(name)[:_MAX_NAME_CHARACTERS])
    return len(encoded).to_bytes(4, "little") + encoded


_NO_TASK = _name("")


def _span(trace: Any) -> bytes:
    try:
        context = trace.get_current_span().get_span_context()
        return context.trace_id.to_bytes(16) + context.span_id.to_bytes(8) + context.trace_flags.to_bytes(8, "little")  # type: ignore[no-any-return]
    except Exception:  # It may be half imported, and a log call does not raise.
        return _NO_SPAN


def _task(asyncio: Any) -> bytes:
    try:
        return _name(asyncio.current_task().get_name())
    except Exception:  # No loop runs, or no task.
        return _NO_TASK


def _process_name(reader: Reader) -> object:
    module = reader.item(sys.modules, "multiprocessing.process")
    if module is ABSENT or reader.attribute(module, "current_process") is ABSENT:
        return "MainProcess"
    reader.all_items(vars(module))
    return _name_of(module.current_process(), reader)


def _name_of(owner: Any, reader: Reader) -> object:
    """Watches only the attribute behind the property, so as not to keep the owner's arguments alive."""
    for key, value in list(vars(owner).items()):
        if isinstance(value, str):
            reader.attribute(owner, key)
    return owner.name


def of_this_thread(wants: int) -> tuple[native.Watch, bytes | Callable[[], bytes]]:
    """The origin while the watch holds. It is a function where a task or a span may change it from call to call."""
    if type((reader := Reader()).attribute(threading, "get_ident")) is not BuiltinFunctionType:
        return reader.watch(), lambda: _read(wants, Reader())[0]()  # Green threads share the real one.
    current, is_constant = _read(wants, reader)
    return reader.watch(), current() if is_constant else current


def _read(wants: int, reader: Reader) -> tuple[Callable[[], bytes], bool]:
    head = _HEAD.pack(threading.get_ident(), _STARTED_NS)
    names = _name(_name_of(threading.current_thread(), reader)) + _name(_process_name(reader))
    trace = reader.item(sys.modules, "opentelemetry.trace") if wants & WANTS_TRACE else ABSENT
    asyncio = reader.item(sys.modules, "asyncio") if wants & WANTS_TASK else ABSENT

    def current() -> bytes:
        span = _NO_SPAN if trace is ABSENT else _span(trace)
        return head + span + names + (_NO_TASK if asyncio is ABSENT else _task(asyncio))

    return current, trace is ABSENT and asyncio is ABSENT


def of_log_record(record: logging.LogRecord) -> bytes:
    """What the record says, since it may have come through a queue. The span counts only on the record's own thread."""
    thread = record.thread if isinstance(record.thread, int) and 0 <= record.thread < 1 << 64 else 0
    trace = sys.modules.get("opentelemetry.trace") if thread in (0, threading.get_ident()) else None
    started_s = record.created - record.relativeCreated / 1000
    head = _HEAD.pack(thread, round(started_s * 1e9) if 0 < started_s < 9e9 else _STARTED_NS)
    task = _name(record.taskName or "") if hasattr(record, "taskName") else _task(sys.modules.get("asyncio"))
    return head + (_span(trace) if trace else _NO_SPAN) + _name(record.threadName) + _name(record.processName) + task


native.set_origin_source(of_this_thread)
