"""The hub's part in `logging`'s own path, where a record could otherwise show twice."""

import contextlib
import logging
import operator
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from pbbackend.log import _process
from pbbackend.log._attributes import SENT_TO, is_from_hub
from pbbackend.log._handler import as_record, is_in_hub, send
from pbbackend.log._record import Record
from pbbackend.log._stdlib import _stock
from pbbackend.log._stdlib._handlers import Met


class Console(NamedTuple):
    """A stream to which both a handler and a sink of the hub write. One of the two leaves each record out."""

    level: int  # The handler's.
    left_to_hub_from: int  # From this level up it is the handler.
    flags: int  # Otherwise these tell the sink.


def passes_records_on(handler: logging.Handler) -> bool:
    """Whether its records may come to a logger again, here or in another process."""
    module = sys.modules.get("logging.handlers")
    kinds = (getattr(module, name, ()) for name in ("QueueHandler", "SocketHandler", "MemoryHandler"))
    return isinstance(handler, tuple(kinds))


def deliver(record: logging.LogRecord, hub_from: int, flags: int = 0) -> None:
    """Sends a record of any shape in place of a handler."""
    if is_from_hub(record):
        last_resort = logging.lastResort
        if last_resort and record.levelno >= last_resort.level and not logging.getLogger(record.name).hasHandlers():
            last_resort.handle(record)
    elif record.levelno >= hub_from and not is_in_hub(record):
        send(record, as_record, flags)


class Relay(NamedTuple):
    hub: str
    hub_from: int
    stands_in: bool
    to_hub: Sequence[Met]  # The pb.Handlers on the way.
    met: Sequence[Met] | None  # All handlers. None if somebody's wrapper around callHandlers must call them.
    consoles: Mapping[int, Console]
    captured: Sequence[Any]  # Streams that make records of what they are given.
    passes_on: bool

    def __call__(self, logger: logging.Logger, record: logging.LogRecord) -> Generator[Callable[[], Any], Any, None]:
        """The caller makes the call that this yields, and sends the result. So no handler finds a frame of ours."""
        level = record.levelno
        is_wanted = level >= self.hub_from and not is_from_hub(record) and not is_in_hub(record)
        sends = is_wanted and self.stands_in
        handlers = None
        if is_wanted and self.consoles and self.met is not None:
            # A plain pb.Handler's record is sent last too, when it is known what the others have shown.
            sends |= [each.is_plain_hub for each in self.to_hub] == [True]
            handlers = [
                each.handler for each in self.met if level >= each.level and not self._waits(each, level, sends)
            ]
        if self.passes_on and sends:
            vars(record)[SENT_TO] = self.hub

        with contextlib.ExitStack() as stack:
            written = [stack.enter_context(stream.diverted()) for stream in dict.fromkeys(self.captured)]
            if handlers is None:
                yield partial(_stock.previous_call_handlers, logger, record)
                shown = [console for console in self.consoles.values() if level >= console.level]
            elif not any(handler.filters for handler in handlers if id(handler) in self.consoles):
                chosen = logging.Logger(logger.name)
                chosen.handlers = handlers or [logging.NullHandler()]
                yield partial(_stock.previous_call_handlers, chosen, record)
                shown = [self.consoles[each] for each in map(id, handlers) if each in self.consoles]
            else:  # Only a handler's result tells whether its filters let the record through.
                results = yield partial(list, map(operator.methodcaller("handle", record), handlers))
                took = (id(handler) for handler, result in zip(handlers, results, strict=True) if result)
                shown = [self.consoles[each] for each in took if each in self.consoles]

        text = "".join(part for parts in written for part in parts).removesuffix("\n")
        if sends or (is_wanted and text and not self.to_hub):
            self._send(record, text, reduce(operator.or_, (console.flags for console in shown), 0))

    def _waits(self, met: Met, level: int, sends: bool) -> bool:
        """Whether the hub does this handler's work."""
        console = self.consoles.get(id(met.handler))
        return sends and (met.is_plain_hub or (console is not None and level >= console.left_to_hub_from))

    def _send(self, record: logging.LogRecord, text: str, flags: int) -> None:
        marked = vars(record).pop(SENT_TO, None)
        if text and not _shows_all_of(text, record):  # A formatter has changed it, perhaps to hide a secret.
            send(record, lambda _: _with_message(record, text), flags)
        elif not _process.route.forward(record, self.hub_from, flags):
            send(record, as_record, flags)
        if marked is not None:
            vars(record)[SENT_TO] = marked


def _shows_all_of(text: str, record: logging.LogRecord) -> bool:
    converted = as_record(record)
    return converted.message in text and (converted.exception or "") in text


def _with_message(record: logging.LogRecord, text: str) -> Record:
    converted = as_record(record)
    converted.message, converted.exception, converted.fields = text, None, {}
    return converted
