"""From `logging` into the hub."""

import logging
import os
from collections.abc import Callable, Mapping

from pbbackend._core import native
from pbbackend._util import console
from pbbackend._util.text import format_exception, format_message, safely
from pbbackend.log import _fallback, _levels, _origin, _process
from pbbackend.log._attributes import PLAIN_ATTRIBUTES, RESERVED, SENT_TO, is_from_hub
from pbbackend.log._raw_record import RawRecord
from pbbackend.log._record import Record
from pbbackend.log._tracebacks import traceback_text
from pbbackend.log.fields import current_fields, pack_fields, plain_fields

_Convert = Callable[[logging.LogRecord], Record]


def _extra(attributes: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in attributes.items() if name not in RESERVED}


def _pack(context: dict[str, object] | None, attributes: dict[str, object] | None = None, /) -> bytes:
    if attributes is None:
        return pack_fields(context)
    extra = plain_fields(_extra(attributes))
    return pack_fields(context | extra if context else extra)


native.set_record_class(logging.LogRecord, len(PLAIN_ATTRIBUTES), RESERVED, _pack)
_forward = _process.route.forward


class Handler(_fallback.WritesToHub, logging.Handler):
    """Sends `logging` records to this process's hub, with `extra` as fields. The hub's levels apply too.

    It takes no lock, so it is safe across fork and in signal handlers. A formatter makes the record's message, and
    sinks the rest of the line. With no hub, a record that no other handler would get is written to standard error.

    For a dictConfig, `hub` has LogHub's options as plain data, and `install` asks for `pb.install()`. That hub stays
    open until the process exits, or a later config gives other settings. With either, the hub's default level does not
    apply, since the config has levels of its own.
    """

    _unused_formatter: logging.Formatter | None = None
    _is_configured = False

    def __init__(
        self, level: int | str = logging.NOTSET, *, hub: Mapping[str, object] | None = None, install: bool = False
    ) -> None:
        if hub is not None or install is not False:
            from pbbackend.log._configured_hub import set_up  # It needs all of the hub, which a writer does not.

            set_up(hub, install=install)
            self._is_configured = True
        super().__init__(level)

    def createLock(self) -> None:
        self.lock = None

    def setFormatter(self, fmt: logging.Formatter | None) -> None:
        self._unused_formatter = fmt if is_default_formatter(fmt) else None
        super().setFormatter(fmt)

    def handle(self, record: logging.LogRecord) -> bool:
        if self.filters:
            if (passed := self._filtered(record)) is None:
                return False
            record = passed
        if type(self) is not Handler or self._is_configured:
            self.emit(record)
        elif self.formatter is not self._unused_formatter or not _forward(record):
            self._send(record)
        return True

    def emit(self, record: logging.LogRecord) -> None:
        if self._formats() or (self._is_configured and (record.levelno or 0) < logging.INFO) or not _forward(record):
            self._send(record)

    def handleError(self, record: logging.LogRecord) -> None:
        _report_loss(record)

    def _filtered(self, record: logging.LogRecord) -> logging.LogRecord | None:
        passed = self.filter(record)
        return passed if isinstance(passed, logging.LogRecord) else record if passed else None

    def _default_level(self) -> int:
        """For a logger that has no level in the hub."""
        return logging.NOTSET if self._is_configured else logging.INFO

    def _formats(self) -> bool:
        has_formatter = self.formatter is not None and self.formatter is not self._unused_formatter
        return has_formatter or type(self).format is not logging.Handler.format

    def _send(self, record: logging.LogRecord) -> None:
        try:
            connection, outage = _process.route.connection(), _process.route.outage
            levels = connection.control.levels.read() if connection is not None else outage and outage.levels
            default = self._default_level()
            is_wanted = levels is None or record.levelno >= _levels.threshold(levels, str(record.name), default=default)
            if is_wanted and not is_from_hub(record) and not is_in_hub(record):
                _send_or_show(record, self._convert, 0)
        except Exception:
            self.handleError(record)

    def _convert(self, record: logging.LogRecord) -> Record:
        with _fallback.nesting as is_too_deep:
            if is_too_deep or not self._formats():
                return as_record(record)
            try:
                text = self.format(record)
            except Exception as error:  # The formatter may be what hides a secret, so the arguments stay out.
                reason = f"{type(error).__name__}: {safely(str, error)}"
                return _record(record, f"{safely(str, record.msg)} (could not be formatted: {reason})", "", {})
        exception = _joined(record.exc_text, record.stack_info)
        message = text.removesuffix(f"\n{exception}") if exception else text
        # Attributes with an underscore are for the formatter alone, as structlog's are.
        extra = {name: value for name, value in _extra(vars(record)).items() if not str(name).startswith("_")}
        return _record(record, message, exception if message != text else "", extra)


def is_in_hub(record: logging.LogRecord) -> bool:
    """Whether the record was sent to this process's hub before a queue or a socket brought it here."""
    hub = vars(record).get(SENT_TO)
    return (
        hub is not None and (connection := _process.route.connection()) is not None and connection.control.name == hub
    )


def send(record: logging.LogRecord, convert: _Convert, flags: int) -> None:
    """Whatever the hub's levels. It raises no ordinary exception."""
    try:
        _send_or_show(record, convert, flags)
    except Exception:
        _report_loss(record)


def _send_or_show(record: logging.LogRecord, convert: _Convert, flags: int) -> None:
    route = _process.route
    if (connection := route.connection()) is not None:
        raw = RawRecord.of(convert(record), flags=flags | native.RECORD_VIA_LOGGING)
        if type(record.msecs) is float and 0 < record.created < 9e9:
            raw = raw._replace(time_ns=native.time_of_record(record.created, record.msecs))
        if route.send(raw._replace(origin=_origin.of_log_record(record)) if connection.wants else raw):
            return
    logger = logging.getLogger(record.name)
    if (outage := route.outage) is not None:
        outage.announce()
        if not _fallback.has_other_handler(logger, record.levelno):
            _fallback.show(outage.redacted(convert(record)))
    elif logging.lastResort is not None and not _fallback.has_other_handler(logger):
        converted = convert(record)
        console.write_error("\n".join(filter(None, [converted.message, converted.exception])) + "\n")


def _report_loss(record: logging.LogRecord) -> None:
    """Unlike `logging`'s handleError, it avoids a `sys.stderr` that may lead back here."""
    if logging.raiseExceptions:
        console.warn(f"the record from {record.pathname}:{record.lineno} is lost: {format_exception(True)}")


def is_default_formatter(formatter: logging.Formatter | None) -> bool:
    """Whether it is what `basicConfig` gives every handler that has none, or adds nothing to the message."""
    if type(formatter) is not logging.Formatter:
        return False
    probe = logging.LogRecord("name", logging.INFO, "", 0, "message", (), None)
    try:
        return formatter.format(probe) in (logging.BASIC_FORMAT % vars(probe), "message")
    except ValueError:  # It needs an attribute of the host's own.
        return False


def as_record(record: logging.LogRecord) -> Record:
    """As in a formatter, `exc_text` wins over `exc_info`: it is where a filter leaves a redacted traceback."""
    if type(record.msg) is dict and "event" in record.msg and "_logger" in vars(record):
        return _from_structlog(record, dict(record.msg))
    if type(record).getMessage is logging.LogRecord.getMessage and "getMessage" not in vars(record):
        message = format_message(record.msg, record.args)
    else:
        message = record.getMessage()
    traceback = record.exc_text or (traceback_text(record.exc_info) if record.exc_info else "")
    return _record(record, message, _joined(traceback, record.stack_info), _extra(vars(record)))


def _from_structlog(record: logging.LogRecord, event: dict[str, object]) -> Record:
    """For a record that structlog has wrapped for a formatter, of which the hub has none."""
    message, exc_info = safely(str, event.pop("event")), event.pop("exc_info", None) or record.exc_info
    traceback = record.exc_text or (traceback_text(exc_info) if exc_info else "")
    return _record(record, message, _joined(traceback, record.stack_info), event)


def _joined(traceback: str | None, stack: str | None) -> str:
    texts = [text for text in (traceback, stack) if text and not text.isspace()]
    return ("" if traceback and traceback.endswith("\n") else "\n").join(texts)


def _record(record: logging.LogRecord, message: str, exception: str, extra: dict[str, object]) -> Record:
    is_foreign = record.process not in (None, os.getpid())  # As from a QueueListener.
    return Record(
        str(record.pathname),
        record.lineno or 0,
        record.levelno or 0,
        message,
        time=record.created,
        pid=record.process or 0,
        worker=str(record.processName) if is_foreign else "",
        logger=str(record.name),
        function=record.funcName or "",
        fields=current_fields() | extra,
        exception=exception,
        # makeLogRecord leaves "Level None" where it is given only a number.
        own_level_name="" if record.levelname == "Level None" else str(record.levelname),
    )
