"""What every node gets. Each thing is put in Ray's object store when the first node needs it, unless it is small."""

import asyncio
import pickle
from typing import Any

import ray

from pbbackend.ipc import Arena, arena_bytes

_SMALL_BYTES = 2 << 20  # It goes in each node's message. The driver holds a copy for each, and the store holds one.


class Store:
    def __init__(self, setup: bytes) -> None:
        self._setup = setup
        self._data: asyncio.Future[Arena] = asyncio.Future()
        self._mirrors: dict[Arena, int] = {}
        self._put: dict[Arena | None, tuple[int, Any]] = {}  # The number of what each held, and the reference to it.

    def share(self, data: Arena) -> None:
        self._data.set_result(data)

    def setup(self) -> Any:
        return self._reference(None, 0)

    async def data(self) -> Any:
        return self._reference(await asyncio.shield(self._data), 0)

    def mirror_of(self, arena: Arena) -> int:
        """Numbers the parent's arenas that hold versions. A node has a copy of each, so its memory is bounded too."""
        return self._mirrors.setdefault(arena, len(self._mirrors))

    def version(self, number: int, arena: Arena) -> Any:
        return self._reference(arena, number)

    def forget(self) -> None:
        """After a node is lost. Until Ray gives up on it, others may wait to fetch from the copies that it had."""
        self._put.clear()

    def _reference(self, arena: Arena | None, number: int) -> Any:
        if arena not in self._put or self._put[arena][0] != number:
            self._put[arena] = number, ray.put(self._setup) if arena is None else _share(arena_bytes.whole(arena))
        return self._put[arena][1]


def _share(image: memoryview) -> Any:
    return bytes(image) if len(image) <= _SMALL_BYTES else ray.put(pickle.PickleBuffer(image))
