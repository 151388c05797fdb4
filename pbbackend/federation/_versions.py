"""The versions of the global model that tasks have downloaded, and the shared memory that carries them to stubs."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from pbbackend.federation._traffic import bytes_in
from pbbackend.federation.executors import Version
from pbbackend.ipc import Arena
from pbbackend.training.exchange import Download

_IDLE_ARENAS = 16  # Versions that may stay in shared memory while no stub is reading them.


class ArenaPool:
    """Reuses arenas, so that their pages are faulted in only once."""

    def __init__(self) -> None:
        self._all: list[Arena] = []
        self._free: list[Arena] = []

    def take(self) -> Arena:
        if self._free:
            return self._free.pop()
        self._all.append(Arena())
        return self._all[-1]

    def give_back(self, arena: Arena) -> None:
        self._free.append(arena)

    def close(self) -> None:
        for arena in self._all:
            arena.close()


class Versions:
    """An asynchronous run may hold a version for each client in flight, and an arena costs a descriptor.

    So all but a few of those that no stub is reading wait in this process's own memory.
    """

    def __init__(self, download: Callable[[], Download], *, spare: Arena | None) -> None:
        """`download` gives the current version. `spare` is an arena to use first, whose pages are there already."""
        self.current = 0
        self.readers: Counter[int] = Counter()  # Tasks in flight, by version.
        self.instruction_bytes = 0  # Of the current version's, once it is shared.
        self._download = download
        self._started: Counter[int] = Counter()  # The tasks among them that were sent to an executor.
        self._shared: dict[int, Arena] = {}
        self._private: dict[int, Any] = {}
        self._arenas = ArenaPool()
        if spare is not None:
            self._arenas.give_back(spare)

    def shared(self, number: int) -> Version:
        """Puts the version into shared memory, unless it is there. It must be the current one, or be held."""
        if number not in self._shared:
            assert number in self._private or number == self.current
            self._shared[number] = self._arenas.take()
            message = self._private.pop(number, None) or self._download().to_message()
            self._shared[number].put(message)
            if number == self.current:
                self.instruction_bytes = bytes_in(Download.from_message(message).instructions)
        return Version(number, self._shared[number])

    def hold(self) -> None:
        """For an asynchronous task that is handed out: keeps the current version until `release`."""
        self.shared(self.current)
        self.readers[self.current] += 1

    def start(self, number: int) -> None:
        """For such a task that goes to an executor: keeps its version in one arena until `release`."""
        self._started[number] += 1

    def release(self, number: int) -> None:
        for counts in self.readers, self._started:
            counts[number] -= 1
            if not counts[number]:
                del counts[number]
        self._free_arena_if_idle(number)

    def advance(self) -> None:
        self.current += 1
        self._free_arena_if_idle(self.current - 1)

    def _free_arena_if_idle(self, number: int) -> None:
        if number == self.current or number in self._started or number not in self._shared:
            return
        if number in self.readers:
            if len(self._shared) <= len(self._started) + _IDLE_ARENAS:
                return
            self._private[number] = self._shared[number].get()
        self._arenas.give_back(self._shared.pop(number))

    def parameters_of(self, number: int) -> Tensor:
        """A view of shared memory. It must be the current version, or that of a task which has been started."""
        return Download.from_message(self._shared[number].view()).weights.parameters

    def held(self, *, with_current: bool) -> dict[int, Any]:
        """For a checkpoint: those that tasks have. The current one counts only once the strategy was asked for it."""
        was_asked = self.current in self._shared or self.current in self._private
        numbers = (*self.readers, *([self.current] if with_current and was_asked else []))
        return {number: self._private.get(number) or self._shared[number].view() for number in numbers}

    def restore(self, current: int, readers: Mapping[int, int], held: Mapping[int, Any]) -> None:
        self.current, self.readers, self._private = current, Counter(readers), dict(held)

    def close(self) -> None:
        self._arenas.close()
