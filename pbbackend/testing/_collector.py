"""The simplest sink."""

from collections.abc import Sequence

from pbbackend.log import Record


class Collector:
    """A sink that keeps what it gets. Flush its hub before you read it."""

    def __init__(self) -> None:
        self.records: list[Record] = []

    def emit(self, records: Sequence[Record], /) -> None:
        self.records += records

    @property
    def messages(self) -> list[str]:
        return [record.message for record in self.records]
