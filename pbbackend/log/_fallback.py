"""Where a record goes when it cannot reach a hub."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pbbackend._util import console
from pbbackend.log import _levels
from pbbackend.log._line_text import text_line
from pbbackend.log._record import Record
from pbbackend.log._redaction import Redactor
from pbbackend.log.fields import plain_fields

_announced: dict[tuple[int, str], object] = {}  # By pid and hub.


class Outage(NamedTuple):
    """This process has a hub, but cannot reach it. Until it can, the hub's last levels and its `redact` apply."""

    hub: str
    cause: str
    levels: Mapping[str, int]
    redactor: Redactor | None

    def threshold(self, name: str) -> int:
        return _levels.threshold(self.levels, name)

    def redacted(self, record: Record) -> Record:
        if (redactor := self.redactor) is None:
            return record
        message, exception = redactor.text(record.message), record.exception and redactor.text(record.exception)
        return record._with(message=message, fields=redactor.fields(plain_fields(record.fields)), exception=exception)

    def announce(self) -> None:
        """Says why records miss the hub, once for each process and outage."""
        pid, first = os.getpid(), object()
        if _announced.setdefault((pid, self.hub), first) is first:
            console.warn(f"process {pid} cannot use the hub, and falls back on `logging` or this stream: {self.cause}")


def end_outage(hub: str) -> None:
    _announced.pop((os.getpid(), hub), None)


class WritesToHub:
    """Marks a handler that writes to the hub, and so is no place to fall back on."""


def handlers_of(logger: logging.Logger | None) -> Iterator[logging.Handler]:
    while logger is not None:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


def has_other_handler(logger: logging.Logger, level: int | None = None) -> bool:
    """Whether the logger's records, at this level if one is given, reach a handler that needs no hub."""
    others = (each for each in handlers_of(logger) if not isinstance(each, WritesToHub | logging.NullHandler))
    return any(level is None or level >= handler.level for handler in others)


def logging_takes(logger: logging.Logger, level: int) -> bool:
    return logger.isEnabledFor(level) and has_other_handler(logger, level)


def show(record: Record) -> None:
    """Writes the record to standard error, as a line of a text log."""
    console.write_error(text_line(record))


class _Nesting(threading.local):
    """Counts a thread's calls inside one another, as when a handler writes to a stream that logs what it is given."""

    depth = 0

    def __enter__(self) -> bool:
        """Whether the call is too deep to run any more of the host's code. A `__repr__` that logs is one level."""
        self.depth += 1
        return self.depth > 2

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


nesting = _Nesting()
