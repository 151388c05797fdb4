"""The driver's end of one node: its actor, and the tasks that it has. It runs on the cluster's loop."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pbbackend._util.text import to_utf8
from pbbackend.federation.executors.ray import joining, wire
from pbbackend.federation.executors.ray.node import Node
from pbbackend.federation.executors.ray.store import Store
from pbbackend.ipc import arena_bytes
from pbbackend.log import outbox
from pbbackend.log.routing import process_route

_LEAST_PATIENCE_S = 30
_IDLE_S = 0.25
_AHEAD_S = 0.1  # The work that a stub has waiting for it, as far as it is between one task and MOST_TASKS_A_STUB.

_NodeActor: Any = ray.remote(Node)


class Place(NamedTuple):
    """A node of the cluster, and what the run takes of it."""

    id: str
    name: str
    stubs: int
    cpus: float
    gpus: float


class Refused(Exception):
    """The node cannot do this run's work, and would do no better on another try."""

    def __init__(self, failure: wire.Failure) -> None:
        self.failure = failure


class Silent(Exception):
    """The actor hangs on a live node, which Ray does not notice."""


class Member:
    def __init__(self, place: Place, settings: wire.Settings, store: Store) -> None:
        self.place = place
        self.jobs: dict[int, wire.Job] = {}  # By lane, which numbers the node's slots.
        self.complete_until_s = 0.0  # Every record from before then has been passed on.
        self._settings = settings
        self._store = store
        self._root = ""
        self._task_s = math.inf
        self._versions: dict[int, int] = {}
        self._orders: list[wire.Order] = []
        self._shipments: list[tuple[tuple[int, int], Any]] = []  # New versions, with their weights.
        self._is_busy = True  # With starting or stopping.
        self._wake: asyncio.Event | None = None  # While no exchange is under way.
        self._has_left = asyncio.Event()
        self._actor = _NodeActor.options(
            num_cpus=place.cpus,
            num_gpus=place.gpus,
            max_concurrency=4,
            # The run's own Ray has the driver's variables, and so can use a worker that it has started beforehand.
            runtime_env={"env_vars": joining.IN_MESSAGES} if settings.address else None,
            scheduling_strategy=NodeAffinitySchedulingStrategy(place.id, soft=False),
        ).remote(settings.level)

    async def greet(self) -> wire.Platform:
        """Returns once Ray has placed the actor."""
        platform, self._root = wire.loads(await self._actor.greet.remote())
        return wire.Platform(*platform)

    async def start(self) -> None:
        """Returns once its stubs have the data and the model. `serve` must be running, or they may wait to log."""
        await self._ask(self._actor.start.remote(self._store.setup(), self.place.stubs))
        await self._ask(self._actor.load.remote(await self._store.data()))
        self._is_busy = False

    async def _ask(self, call: Any) -> None:
        if (failure := wire.loads(await call)) is not None:
            raise Refused(wire.Failure(*failure).without(self._root))

    @property
    def load(self) -> float:
        return len(self.jobs) / self.place.stubs

    @property
    def has_room(self) -> bool:
        return self.load < min(2 + _AHEAD_S // self._task_s, wire.MOST_TASKS_A_STUB)

    def assign(self, job: wire.Job) -> None:
        """It leaves with the next `send`."""
        lane = next(lane for lane in itertools.count() if lane not in self.jobs)
        self.jobs[lane] = job
        version = None
        if job.version is not None:
            mirror, number = version = self._store.mirror_of(job.version[1]), job.version[0]
            if self._versions.get(mirror) != number:
                self._versions[mirror] = number
                self._shipments.append((version, self._store.version(*job.version)))
        outline = None if job.slot is None else arena_bytes.outline(job.slot)
        self._orders.append(wire.Order(lane, job.method, job.packed, version, outline, job.timeout_s))

    async def send(self) -> None:
        if self._wake is not None:
            self._wake.set()
        elif self._orders:
            await self._actor.give.remote(*self._batch())

    def _batch(self) -> list[Any]:
        orders, shipments, self._orders, self._shipments = self._orders, self._shipments, [], []
        batch = wire.Batch(orders, [version for version, _ in shipments])
        return [wire.dumps(batch), *(weights for _, weights in shipments)]

    async def serve(self, on_results: Callable[[], None], on_spent: Callable[[], None]) -> None:
        """Takes the node's results and records until it has stopped."""
        while not self._has_left.is_set():
            if not self.jobs and not self._is_busy:  # The next tasks will come soon, and can go with the call.
                self._wake = asyncio.Event()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_S):
                        await self._wake.wait()
                self._wake = None
            packed, images = await self._unless_silent(self._actor.exchange.remote(*self._batch()))
            reply = wire.Reply(*wire.loads(packed))
            outbox.deliver(reply.records, process_route, node=self.place.name, root=to_utf8(self._root))
            self.complete_until_s = reply.until_s
            for done, image in zip(reply.results, images, strict=True):
                self._finish(wire.Done(*done), image)
            del images
            if reply.is_last:
                self._has_left.set()
            elif reply.is_spent:
                on_spent()
            elif reply.results:
                on_results()

    async def _unless_silent(self, call: Any) -> Any:
        patience_s = math.ceil(max(self._settings.wait_s, _LEAST_PATIENCE_S))
        answer = asyncio.wrap_future(call.future())
        try:
            for _ in range(patience_s):  # By the second, so that a stall of this loop is not held against the node.
                if (await asyncio.wait([answer], timeout=1))[0]:
                    return answer.result()
            raise Silent(f"it has not answered for {patience_s} s")
        finally:
            answer.cancel()

    def _finish(self, done: wire.Done, image: Any) -> None:
        job = self.jobs[done.lane]
        if done.failure is None and not job.outcome.done():  # Otherwise the slot may be another attempt's by now.
            _save(done.files, self._settings.out)
            if job.slot is not None:
                arena_bytes.fill(job.slot, memoryview(image))
        if job.method == "train":
            self._task_s = done.seconds if math.isinf(self._task_s) else 0.8 * self._task_s + 0.2 * done.seconds
        del self.jobs[done.lane]
        job.end(done.result, done.failure and wire.Failure(*done.failure).without(self._root))

    async def stop(self) -> None:
        self._is_busy = True
        await self.send()
        await self._actor.stop.remote()
        await self._has_left.wait()

    def dismiss(self) -> None:
        ray.kill(self._actor)


def _save(files: dict[str, bytes], out: Path) -> None:
    for name, content in files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(content)
