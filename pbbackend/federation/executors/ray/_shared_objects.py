"""What every node gets: the set-up, the data, the frozen tensors and the versions of the weights.

Each is put in Ray's object store when the first node needs it, unless it is small.
"""

import asyncio
import pickle
from typing import Any

import ray

from pbbackend.ipc import Arena, arena_bytes

_SMALL_BYTES = 2 << 20  # Sent in each node's message, which costs the driver a copy for each node.


class SharedObjects:
    def __init__(self, setup: bytes) -> None:
        self.initial: Arena | None = None  # The model as built, if some of its tensors do not travel.
        self._setup = setup
        self._data: asyncio.Future[Arena] = asyncio.Future()
        self._indexes: dict[Arena, int] = {}
        # For each arena, the version that was last shared and the reference to it. None stands for the set-up.
        self._references: dict[Arena | None, tuple[int, Any]] = {}

    def share(self, data: Arena) -> None:
        self._data.set_result(data)

    def setup(self) -> Any:
        return self._reference(None, 0)

    async def data(self) -> Any:
        return self._reference(await asyncio.shield(self._data), 0)

    def index_of(self, arena: Arena) -> int:
        """Numbers the parent's arenas that hold versions. A node has a copy of each, so its memory is bounded too."""
        return self._indexes.setdefault(arena, len(self._indexes))

    def version(self, number: int, arena: Arena) -> Any:
        return self._reference(arena, number)

    def drop_references(self) -> None:
        """For when a node is lost: until Ray notices that, other nodes could wait to fetch these objects from it."""
        self._references.clear()

    def _reference(self, arena: Arena | None, number: int) -> Any:
        if arena not in self._references or self._references[arena][0] != number:
            self._references[arena] = (
                number,
                ray.put(self._setup) if arena is None else _share(arena_bytes.whole(arena)),
            )
        return self._references[arena][1]


def _share(image: memoryview) -> Any:
    return bytes(image) if len(image) <= _SMALL_BYTES else ray.put(pickle.PickleBuffer(image))
