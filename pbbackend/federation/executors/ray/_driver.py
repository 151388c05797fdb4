"""The stub that is Ray's driver. It answers the parent on its main thread, and runs the cluster on another."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from pbbackend.federation.executors.ray import _connection, _messages
from pbbackend.ipc import Arena
from pbbackend.log.routing import rename_worker


class Driver:
    def initialize(self, args: Mapping[str, Any]) -> None:
        rename_worker("ray")
        self._settings = _messages.Settings(*args["settings"])
        self._setup = args["setup"]
        self._outcomes: dict[int, Future[_messages.Outcome]] = {}
        self._arenas: set[Arena] = set()  # While one is kept, it arrives as the same object, already mapped.
        _connection.prepare(self._settings)
        import ray  # noqa: F401 (Here, so that it does not count against the time to connect.)

    def connect(self) -> None:
        from pbbackend.federation.executors.ray._cluster import Cluster

        _connection.connect(self._settings)
        self._loop = asyncio.new_event_loop()
        self._cluster = Cluster(self._settings, self._setup)
        threading.Thread(target=self._loop.run_forever, name="pbbackend-cluster", daemon=True).start()
        self._loop.call_soon_threadsafe(self._cluster.open)

    def share(self, data: Arena) -> None:
        self._loop.call_soon_threadsafe(self._cluster.share, data)

    def share_initial(self, initial: Arena) -> None:
        self._loop.call_soon_threadsafe(self._cluster.share_initial, initial)

    def exchange(
        self, submitted: list[Any], wanted: int | None, wait_s: float
    ) -> tuple[int, dict[int, _messages.Outcome]]:
        """Takes new calls, each a list that starts with its id, and waits up to `wait_s` for the call `wanted`.

        Returns how many stubs the nodes have, and every outcome that has come.
        """
        calls = [_messages.Call._make([*fields, Future()]) for _, *fields in submitted]
        for (call_id, *_), call in zip(submitted, calls, strict=True):
            self._arenas.update(filter(None, (call.slot, call.version and call.version[1])))
            self._outcomes[call_id] = call.outcome
        if calls:
            self._loop.call_soon_threadsafe(self._cluster.add, calls)
        if wanted is not None:
            concurrent.futures.wait([self._outcomes[wanted]], wait_s)
        ended = [call_id for call_id, outcome in self._outcomes.items() if outcome.done()]
        return self._cluster.stubs, {call_id: self._outcomes.pop(call_id).result() for call_id in ended}

    def close(self) -> None:
        """Takes the nodes' last records, and leaves the cluster."""
        import ray

        asyncio.run_coroutine_threadsafe(self._cluster.close(), self._loop).result()
        if self._settings.address is not None:
            ray.shutdown()
