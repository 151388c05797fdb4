"""The stub that is Ray's driver. It answers the parent on its main thread, and runs the cluster on another."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from pbbackend.federation.executors.ray import joining, wire
from pbbackend.ipc import Arena
from pbbackend.log.routing import rename_worker


class Driver:
    def initialize(self, args: Mapping[str, Any]) -> None:
        rename_worker("ray")
        self._settings = wire.Settings(*args["settings"])
        self._setup = args["setup"]
        self._outcomes: dict[int, Future[wire.Outcome]] = {}
        self._arenas: set[Arena] = set()  # One that is kept arrives as the same object, with its pages mapped.
        joining.prepare(self._settings)
        import ray  # noqa: F401 (Here, so that it does not count against the time to connect.)

    def connect(self) -> None:
        from pbbackend.federation.executors.ray.cluster import Cluster

        joining.join(self._settings)
        self._loop = asyncio.new_event_loop()
        self._cluster = Cluster(self._settings, self._setup)
        threading.Thread(target=self._loop.run_forever, name="pbbackend-cluster", daemon=True).start()
        self._loop.call_soon_threadsafe(self._cluster.open)

    def share(self, data: Arena) -> None:
        self._loop.call_soon_threadsafe(self._cluster.share, data)

    def exchange(self, calls: list[Any], wanted: int | None, wait_s: float) -> tuple[int, dict[int, wire.Outcome]]:
        """Takes new calls, each after its ticket, and waits up to `wait_s` for the outcome of the ticket `wanted`.

        Returns how many stubs the nodes have, and every outcome that has come.
        """
        jobs = [wire.Job._make([*call, Future()]) for _, *call in calls]
        for (ticket, *_), job in zip(calls, jobs, strict=True):
            self._arenas.update(filter(None, (job.slot, job.version and job.version[1])))
            self._outcomes[ticket] = job.outcome
        if jobs:
            self._loop.call_soon_threadsafe(self._cluster.add, jobs)
        if wanted is not None:
            concurrent.futures.wait([self._outcomes[wanted]], wait_s)
        ended = [ticket for ticket, outcome in self._outcomes.items() if outcome.done()]
        return self._cluster.stubs, {ticket: self._outcomes.pop(ticket).result() for ticket in ended}

    def close(self) -> None:
        """Takes the nodes' last records, and leaves the cluster."""
        import ray

        asyncio.run_coroutine_threadsafe(self._cluster.close(), self._loop).result()
        if self._settings.address is not None:
            ray.shutdown()
