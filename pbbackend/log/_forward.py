"""From one hub into another in the same process."""

from collections.abc import Iterator, Sequence
from functools import partial

from pbbackend.log import points
from pbbackend.log._adapters import RecordAdapter
from pbbackend.log._control import POINTS, Filter
from pbbackend.log._logging_sink import LoggingSink
from pbbackend.log._outputs import BuiltinSink, Chunk, Outputs, SinkAdapter
from pbbackend.log._raw_record import PACKED, RawRecord, unpack_raw_records
from pbbackend.log._record import Record
from pbbackend.log._route import Route


class Forward(BuiltinSink):
    """A sink that passes records and points on along a route. While that has no hub, records go to `logging`."""

    def __init__(self, route: Route) -> None:
        self._route = route

    def __repr__(self) -> str:
        return "the host's log"

    def emit(self, records: Sequence[Record]) -> None:
        connection = self._route.connection()
        for record in records:
            if connection is not None and record.level < connection.threshold(record.logger):
                continue
            if not self._route.send(RawRecord.of(record)):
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
