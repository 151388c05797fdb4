"""From the hub into this process's `logging`."""

import logging
import os
from collections.abc import Mapping, Sequence

from pbbackend._core import native
from pbbackend.log import _levels
from pbbackend.log._adapters import RecordAdapter
from pbbackend.log._outputs import BuiltinSink, Outputs
from pbbackend.log._record import Record

PLAIN_ATTRIBUTES = frozenset(vars(logging.LogRecord("", 0, "", 0, "", (), None)))
RESERVED = PLAIN_ATTRIBUTES | {"message", "asctime", "getMessage"}
FROM_HUB = "_from_pbbackend_hub"  # Handler ignores such a LogRecord, or it would loop for ever.


def as_extra(fields: Mapping[str, object]) -> dict[str, object]:
    """Fields as LogRecord attributes. One whose name is taken gets a trailing underscore."""
    return {f"{name}_" if name in RESERVED else name: value for name, value in fields.items()}


class LoggingSink(BuiltinSink):
    """Hands each record to the `logging` logger of its name, whose level, filters and handlers then apply.

    The LogRecord has the writer's file, line, function, time, `process` and `processName`, the traceback as
    `exc_text`, and the fields as attributes.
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


def _came_through_our_logging(flags: int, record: Record) -> bool:
    return bool(flags & native.RECORD_VIA_LOGGING) and record.pid == os.getpid()


def _convert(logger: logging.Logger, record: Record) -> logging.LogRecord:
    made = logger.makeRecord(
        logger.name, record.level, record.file, record.line, record.message, (), None, record.function
    )
    vars(made).update(as_extra(record.fields), **{FROM_HUB: True})
    made.relativeCreated += (record.time - made.created) * 1000
    made.created, made.msecs = record.time, float(int(record.time % 1 * 1000))
    made.process, made.processName = record.pid, record.worker
    made.thread, made.threadName = 0, record.worker  # Not the sink's thread; a record does not carry the writer's.
    made.exc_text = record.exception
    return made
