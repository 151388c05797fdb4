"""The stub that is Ray's driver. It answers the parent on its main thread, and runs the cluster on another."""

import asyncio
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from pbbackend.federation._ray import joining, wire
from pbbackend.ipc import Arena
from pbbackend.log import _process, _route


class Driver:
    def initialize(self, args: Mapping[str, Any]) -> None:
        _route.name_this_worker("ray")
        _process.route.redirect()
        self._settings = wire.Settings(*args["settings"])
        self._setup = args["setup"]
        self._outcomes: dict[int, Future[wire.Outcome]] = {}
        self._arenas: set[Arena] = set()  # One that is kept arrives as the same object, with its pages mapped.
        joining.prepare(self._settings)
        import ray  # noqa: F401 (Here, so that it does not count against the time to connect.)

    def connect(self) -> None:
        from pbbackend.federation._ray.cluster import Cluster

        joining.join(self._settings)
        self._loop = asyncio.new_event_loop()
        self._cluster = Cluster(self._settings, self._setup)
        threading.Thread(target=self._loop.run_forever, name="pbbackend-cluster", daemon=True).start()
        self._loop.call_soon_threadsafe(self._cluster.open)

    def share(self, data: Arena) -> None:
        self._loop.call_soon_threadsafe(self._cluster.share, data)

    def submit(
        self,
        ticket: int,
        method: str,
        packed: bytes,
        version: tuple[int, Arena] | None,
        slot: Arena | None,
        timeout_s: float | None,
    ) -> None:
        self._arenas.update(filter(None, (slot, version and version[1])))
        job = wire.Job(method, packed, version, slot, timeout_s, Future())
        self._outcomes[ticket] = job.outcome
        self._loop.call_soon_threadsafe(self._cluster.add, job)

    def result(self, ticket: int, wait_s: float) -> tuple[int, wire.Outcome | None]:
        """How many stubs the nodes have, and the outcome if it comes within `wait_s`."""
        try:
            outcome = self._outcomes[ticket].result(wait_s)
        except TimeoutError:
            return self._cluster.stubs, None
        del self._outcomes[ticket]
        return self._cluster.stubs, outcome

    def close(self) -> None:
        """Takes the nodes' last records, and leaves the cluster."""
        import ray

        asyncio.run_coroutine_threadsafe(self._cluster.close(), self._loop).result()
        if self._settings.address is not None:
            ray.shutdown()
