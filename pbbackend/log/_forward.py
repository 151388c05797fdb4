"""From one hub into another in the same process."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial

from pbbackend.log import _fallback, points
from pbbackend.log._adapters import RecordAdapter
from pbbackend.log._control import POINTS, Filter
from pbbackend.log._logging_sink import LoggingSink
from pbbackend.log._outputs import BuiltinSink, Chunk, Outputs, SinkAdapter
from pbbackend.log._packed import PACKED, unpack_raw_records
from pbbackend.log._raw_record import RawRecord
from pbbackend.log._record import Record
from pbbackend.log._route import Route


class Forward(BuiltinSink):
    """A sink that passes records and points on along a route. With no hub, records go to `logging` or stderr."""

    def __init__(self, route: Route) -> None:
        self._route = route

    def __repr__(self) -> str:
        return "the host's log"

    def emit(self, records: Sequence[Record]) -> None:
        levels = self._route.connection() or self._route.outage
        for record in records:
            if levels is not None and record.level < levels.threshold(record.logger):
                continue
            if not self._route.send(RawRecord.of(record)):
                self._fall_back(record)

    def _fall_back(self, record: Record) -> None:
        logger = logging.getLogger(record.logger)
        if (outage := self._route.outage) is not None:
            outage.announce()
            record = outage.redacted(record)
            would_be_lost = not _fallback.logging_takes(logger, record.level)
        else:  # A Handler ignores what comes from a LoggingSink.
            has_hub_handler = any(isinstance(each, _fallback.WritesToHub) for each in _fallback.handlers_of(logger))
            is_only_one = has_hub_handler and not _fallback.has_other_handler(logger)
            would_be_lost = is_only_one and logger.isEnabledFor(record.level)
        if would_be_lost:
            _fallback.show(record)
        else:
            LoggingSink().emit([record])

    def _add_to(self, outputs: Outputs) -> None:
        outputs.adapters.extend([RecordAdapter(repr(self), self, may_wait=True), _PointForwarder(self._route)])


class _PointForwarder(SinkAdapter):
    may_wait = True

    def __init__(self, route: Route) -> None:
        super().__init__("the host's metrics", Filter(POINTS), PACKED)
        self._route = route

    def chunks(self, batch: bytes, count: int) -> Iterator[Chunk]:
        for point in unpack_raw_records(batch):
            yield 1, partial(points.send_raw, self._route, point)
