"""What a hub makes of its sinks. Each becomes outputs: a filter, a line format and a destination.

The destination is a regular file, which the hub writes itself, or a SinkAdapter.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from pbbackend._core import native
from pbbackend._util import console
from pbbackend._util.deadline import Deadline
from pbbackend.log._control import LOG_RECORDS, FileSettings, Filter

Chunk = tuple[int, Callable[[], object]]  # How many records it counts for, and the call that writes them.


class SinkAdapter:
    """Takes batches of rendered records to a destination that may block or fail. It runs on a thread of its own."""

    skipped_flags = 0  # It gets no record that has any of these.
    may_wait = False  # For room in a ring. A sink that waited for its own hub would be waiting for itself.

    def __init__(self, name: str, filter: Filter, line_format: bytes) -> None:
        self.name = name
        self.filter = filter
        self.line_format = line_format

    def chunks(self, batch: bytes, count: int) -> Iterator[Chunk]:
        """Splits a batch of `count` records. Small chunks show that a slow sink is not a hung one."""
        raise NotImplementedError

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


class FileFollowers(Protocol):
    """Threads that read a hub's file for as long as the hub is open. Each call comes once the file is written."""

    def flush(self, deadline: Deadline, *, closing: bool) -> None: ...
    def close(self, deadline: Deadline) -> None: ...


Warn = Callable[[str], None]


@dataclass
class Outputs:
    files: list[FileSettings] = field(default_factory=list)
    adapters: list[SinkAdapter] = field(default_factory=list)
    follower_starts: list[Callable[[Warn], FileFollowers | None]] = field(default_factory=list)  # Once files are open.
    consoles: list[str] = field(default_factory=list)
    console_sinks: list[tuple[str, int]] = field(default_factory=list)
    wants: int = 0
    hub_fields: tuple[str, ...] = ()  # Their names.
    has_local_files: bool = False  # Whether a file's lines are in local time.

    def want(self, bits: int) -> None:
        """Has the writers send that part of each record's origin."""
        self.wants |= bits

    def add_console(self, adapter: SinkAdapter, stream: object) -> None:
        """For a sink that writes lines to a stream or device, to which a `logging` handler may write too."""
        self.adapters.append(adapter)
        self.note_console(stream, adapter.filter.min_level)
        if (identity := console.identity(stream)) is not None and len(self.console_sinks) < native.MAX_SHOWN:
            adapter.skipped_flags = native.RECORD_SHOWN << len(self.console_sinks)
            self.console_sinks.append((identity, adapter.filter.min_level))

    def note_console(self, stream: object, min_level: int) -> None:
        """Python need not print an uncaught exception to a stream or device that shows its record."""
        if min_level <= logging.CRITICAL and (identity := console.identity(stream)) is not None:
            self.consoles.append(identity)

    def take(self, kind: int) -> bool:
        """Whether any output gets records of this kind."""
        filters = [file.filter for file in self.files] + [adapter.filter for adapter in self.adapters]
        return any(each.takes(kind) for each in filters)

    def journal(self) -> Filter | None:
        """The log records that some adapter gets and no file does. A copy of them is kept until they are delivered."""
        wanted = [Filter(min_level=each.filter.min_level) for each in self.adapters if each.filter.kinds & LOG_RECORDS]
        unsaved = [each for each in wanted if not any(file.filter.covers(each) for file in self.files)]
        return min(unsaved, key=lambda each: each.min_level, default=None)


class BuiltinSink:
    """A sink that says itself what its outputs are."""

    def _add_to(self, outputs: Outputs) -> None:
        """Called each time that a hub opens."""
        raise NotImplementedError
