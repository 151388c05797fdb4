"""From `logging` into the hub."""

import logging
import os

from pbbackend._core import native
from pbbackend._util.text import format_exception, format_message
from pbbackend.log import _process
from pbbackend.log._logging_sink import FROM_HUB, PLAIN_ATTRIBUTES, RESERVED
from pbbackend.log._raw_record import RawRecord
from pbbackend.log._record import Record
from pbbackend.log.fields import current_fields, pack_fields, plain_fields


def _extra(attributes: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in attributes.items() if name not in RESERVED}


def _pack(context: dict[str, object] | None, attributes: dict[str, object] | None = None, /) -> bytes:
    if attributes is None:
        return pack_fields(context)
    extra = plain_fields(_extra(attributes))
    return pack_fields(context | extra if context else extra)


native.set_record_class(logging.LogRecord, len(PLAIN_ATTRIBUTES), _pack)
_forward = _process.route.forward


class Handler(logging.Handler):
    """Sends `logging` records to this process's hub, with `extra` as fields. The hub's levels apply too.

    It takes no lock, so it is safe across fork and in signal handlers. A formatter has no effect: sinks decide how a
    line looks. With no hub, a record that no other handler would get is written to standard error.
    """

    def createLock(self) -> None:
        self.lock = None

    def handle(self, record: logging.LogRecord) -> bool:
        if self.filters:
            passed = self.filter(record)
            if not passed:
                return False
            if isinstance(passed, logging.LogRecord):
                record = passed
        if type(self) is not Handler:
            self.emit(record)
        elif not _forward(record):
            self._send(record)
        return True

    def emit(self, record: logging.LogRecord) -> None:
        if not _forward(record):
            self._send(record)

    def _send(self, record: logging.LogRecord) -> None:
        if FROM_HUB in vars(record):
            return
        try:
            connection = _process.route.connection()
            if connection is not None and record.levelno < connection.threshold(str(record.name)):
                return
            if connection is None or not _process.route.send(_raw_record(record)):
                self._last_resort(record)
        except Exception:
            self.handleError(record)

    def _last_resort(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            if any(not isinstance(handler, Handler | logging.NullHandler) for handler in logger.handlers):
                return
            logger = logger.parent if logger.propagate else None
        if logging.lastResort is not None:
            logging.lastResort.handle(record)


def _message(record: logging.LogRecord) -> str:
    if type(record).getMessage is logging.LogRecord.getMessage:
        return format_message(record.msg, record.args)
    return record.getMessage()


def _raw_record(record: logging.LogRecord) -> RawRecord:
    exception = (record.exc_info and format_exception(record.exc_info)) or record.exc_text
    is_foreign = record.process not in (None, os.getpid())  # As from a QueueListener.
    converted = Record(
        str(record.pathname),
        record.lineno or 0,
        record.levelno or 0,
        _message(record),
        time=record.created,
        pid=record.process or 0,
        worker=str(record.processName) if is_foreign else "",
        logger=str(record.name),
        function=record.funcName or "",
        fields=current_fields() | _extra(vars(record)),
        exception="\n".join(filter(None, [exception, record.stack_info])),
    )
    return RawRecord.of(converted, flags=native.RECORD_VIA_LOGGING)
