"""From the hub into this process's `logging`."""

import logging
import os
from collections.abc import Sequence

from pbbackend._core import native
from pbbackend.log import _levels, _tracebacks
from pbbackend.log._adapters import RecordAdapter
from pbbackend.log._attributes import NO_THREAD, as_extra
from pbbackend.log._outputs import BuiltinSink, Outputs
from pbbackend.log._record import Record


class LoggingSink(BuiltinSink):
    """Hands each record to the `logging` logger of its name, whose level, filters and handlers then apply.

    The LogRecord has the writer's file, line, function, time, `process` and `processName`, the traceback as
    `exc_text`, a stand-in for the exception as `exc_info`, and the fields as attributes.
    """

    def __init__(self, *, level: int | str = logging.NOTSET) -> None:
        self.level = _levels.parse(level)

    def __repr__(self) -> str:
        return "LoggingSink()"

    def emit(self, records: Sequence[Record]) -> None:
        for record in records:
            logger = logging.getLogger(record.logger)
            if logger.isEnabledFor(record.level):
                logger.handle(_convert(logger, record))

    def _add_to(self, outputs: Outputs) -> None:
        outputs.adapters.append(RecordAdapter(repr(self), self, skips=_came_through_our_logging))
        for handler in logging.root.handlers:
            if isinstance(handler, logging.StreamHandler) and not handler.filters:
                outputs.note_console(handler.stream, max(self.level, handler.level, logging.root.level))


def _came_through_our_logging(flags: int, record: Record) -> bool:
    """After pb.install(), a record that met no handler there has not even been to `logging`'s last resort."""
    is_ours = bool(flags & native.RECORD_VIA_LOGGING) and record.pid == os.getpid()
    return is_ours and logging.getLogger(record.logger).hasHandlers()


def _convert(logger: logging.Logger, record: Record) -> logging.LogRecord:
    made = logger.makeRecord(
        logger.name, record.level, record.file, record.line, record.message, (), None, record.function
    )
    vars(made).update(as_extra(record.fields))
    made.levelname = record.level_name
    made.relativeCreated += (record.time - made.created) * 1000
    made.created, made.msecs = record.time, float(int(record.time % 1 * 1000))
    made.process, made.processName = record.pid, record.worker
    made.thread, made.threadName = NO_THREAD, record.worker  # A record does not carry the writer's thread.
    traceback, stack = _tracebacks.split_stack(record.exception or "")
    made.stack_info = stack or None
    if traceback:
        error = _tracebacks.stand_in(traceback)
        made.exc_info, made.exc_text = (type(error), error, None), traceback
    return made
