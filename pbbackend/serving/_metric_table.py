"""The metrics that models define, in shared memory: every stub sees the same values, and they outlive it."""

import contextlib
import fcntl
import json
import struct
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pbbackend.errors import BadValue
from pbbackend.ipc import Arena

_TABLE_BYTES = 4 << 20
_WORD = 8
_ENTRY = struct.Struct("<II")  # The bytes of its JSON and the count of its values, which follow in that order.
_ENTRIES_LOCK, _VALUES_LOCK = 0, 1

Labels = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Series:
    """A counter or a gauge has one value. A histogram has a count for each bound, one for the rest, and the sum."""

    bounds: list[float]
    values: NDArray[np.float64]


@dataclass(frozen=True)
class Family:
    kind: str
    description: str
    series: dict[Labels, Series] = field(default_factory=dict)


class MetricTable:
    """Entries are only ever appended, and the first word says where they end. It is stored last, so a stub that is
    killed has added a whole entry or none. The locks are file locks, which the kernel releases when their
    holder dies.
    """

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._memory: NDArray[np.uint8] = arena.view()
        self._end = self._memory[:_WORD].view(np.uint64)
        self._read_to = _WORD
        self._families: dict[str, Family] = {}
        self._thread_lock = threading.RLock()  # A file lock does not exclude the threads of its own process.

    @classmethod
    def create(cls) -> Self:
        arena = Arena()
        arena.put(np.zeros(_TABLE_BYTES, np.uint8))
        return cls(arena)

    @contextlib.contextmanager
    def _locked(self, which: int) -> Iterator[None]:
        with self._thread_lock:
            fcntl.lockf(self.arena.fileno(), fcntl.LOCK_EX, 1, which)
            try:
                yield
            finally:
                fcntl.lockf(self.arena.fileno(), fcntl.LOCK_UN, 1, which)

    def values_lock(self) -> contextlib.AbstractContextManager[None]:
        """Hold this to change values. Reading them needs no lock."""
        return self._locked(_VALUES_LOCK)

    def families(self) -> dict[str, Family]:
        with self._locked(_ENTRIES_LOCK):
            self._read_new_entries()
            return {name: Family(it.kind, it.description, dict(it.series)) for name, it in self._families.items()}

    def add_family(self, name: str, kind: str, description: str) -> None:
        """If the name exists already, it keeps its description."""
        with self._locked(_ENTRIES_LOCK):
            self._read_new_entries()
            if name not in self._families:
                self._append([name, kind, description], 0)
            if (existing := self._families[name].kind) != kind:
                raise BadValue(f"metric family {name!r} is already a {existing}, so it cannot be a {kind}")

    def series(self, name: str, labels: Labels, bounds: Sequence[float]) -> Series:
        with self._locked(_ENTRIES_LOCK):
            self._read_new_entries()
            family = self._families[name]
            if labels not in family.series:
                self._append([name, labels, bounds], len(bounds) + 2 if family.kind == "histogram" else 1)
            return family.series[labels]

    def _append(self, description: Sequence[object], count: int) -> None:
        text = json.dumps(description).encode()
        text += b" " * (-len(text) % _WORD)
        entry = _ENTRY.pack(len(text), count) + text + bytes(count * _WORD)
        end = self._read_to + len(entry)
        if end > len(self._memory):
            raise BadValue(f"the {len(self._memory) >> 20} MiB for metrics are full: use fewer distinct labels")
        self._memory[self._read_to : end] = np.frombuffer(entry, np.uint8)
        self._end[0] = end
        self._read_new_entries()

    def _read_new_entries(self) -> None:
        while self._read_to < self._end[0]:
            text_bytes, count = _ENTRY.unpack_from(self._memory.data, self._read_to)
            values_at = self._read_to + _ENTRY.size + text_bytes
            name, *details = json.loads(self._memory[values_at - text_bytes : values_at].tobytes())
            self._read_to = values_at + count * _WORD
            if count:
                values = self._memory[values_at : self._read_to].view(np.float64)
                labels, bounds = details
                self._families[name].series[tuple(map(tuple, labels))] = Series(bounds, values)
            else:
                self._families[name] = Family(*details)
